"""The readers of the dataset formats. `registry` chooses the reader for a path, and plug-ins can add more."""
