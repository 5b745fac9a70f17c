"""Exporting the encoder and the action expert, and running the exports."""
