"""LIBERO and LIBERO-Plus. Both are imported as `libero`, so they need separate virtual environments."""
