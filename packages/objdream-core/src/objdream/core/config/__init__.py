"""The settings: their schema, the presets, and how a settings file or `--set` overrides them."""
