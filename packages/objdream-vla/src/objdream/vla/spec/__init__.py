"""The description that a policy stores beside its weights: its cameras, its robot, and how actions are processed."""
