"""Meta-World MT50, by the protocol of LeRobot."""
