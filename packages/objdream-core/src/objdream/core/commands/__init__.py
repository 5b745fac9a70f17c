"""The subcommands of `objdream` that the core package provides."""
