"""Running a trained policy: `Policy`, its rollouts and their interlocks."""
