# The defaults in schema.py are this preset.
