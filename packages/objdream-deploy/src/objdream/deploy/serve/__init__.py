"""The policy server and the robot protocols that it speaks."""
