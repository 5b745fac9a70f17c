"""The settings: their schema, the presets, and how a file or `--set` overrides them."""
