"""The commands that core adds to the command line."""
