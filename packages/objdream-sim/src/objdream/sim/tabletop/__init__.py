"""A table, a gripper and things to move, in MuJoCo."""
