"""LIBERO and LIBERO-Plus. Both are imported as `libero`, so each needs a Python environment of its own."""
