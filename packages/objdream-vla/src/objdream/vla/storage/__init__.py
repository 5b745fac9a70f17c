"""Loads and saves trained policies."""
