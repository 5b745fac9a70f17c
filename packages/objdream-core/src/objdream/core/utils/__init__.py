"""Plumbing that knows nothing of robots: files, downloads, pages, progress and threads."""
