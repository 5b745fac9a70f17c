"""One reader for each format in which demonstrations are stored."""
