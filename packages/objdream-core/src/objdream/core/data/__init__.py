"""Reading demonstrations."""
