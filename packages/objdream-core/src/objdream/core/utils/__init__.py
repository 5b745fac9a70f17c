"""General helpers that are not specific to robots: files, downloads, HTML pages, progress bars and threads."""
