"""Exporting a policy, running the exports, and serving."""
