"""The parts of core that need its `torch` extra."""
