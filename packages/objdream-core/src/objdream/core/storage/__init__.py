"""The run folder: its results, what each was made from, and how a new one replaces an old one."""
