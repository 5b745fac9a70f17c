"""The checks that make a policy hold the robot still when its input cannot be trusted."""
