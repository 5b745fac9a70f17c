"""What a policy stores beside its weights: its cameras, its robot, and how actions are normalised."""
