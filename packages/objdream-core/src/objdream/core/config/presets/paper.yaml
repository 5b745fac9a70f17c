# The defaults in config.py are this preset.
