"""Simulated worlds, which make demonstrations and score policies."""
