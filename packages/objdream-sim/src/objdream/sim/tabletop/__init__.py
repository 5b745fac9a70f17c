"""The tabletop environment: a table, a gripper and objects to move, simulated in MuJoCo."""
