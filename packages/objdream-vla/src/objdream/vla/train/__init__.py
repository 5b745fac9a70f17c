"""Stages 2 and 3, with their samples and caches."""
