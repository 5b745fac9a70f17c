"""Loading and saving a trained policy."""
