"""The names of LIBERO's robot and of its dimensions, which are the same in every format."""

from objdream.core.data.conventions import is_libero

LIBERO = "LIBERO"
ACTION_NAMES = ("delta_x", "delta_y", "delta_z", "delta_rx", "delta_ry", "delta_rz", "gripper")
STATE_NAMES = ("x", "y", "z", "rx", "ry", "rz", "gripper_left_finger", "gripper_right_finger")


def robot_name(robot: str | None) -> str | None:
    """Returns "LIBERO" for a name that contains "libero" in any case, and any other name unchanged."""
    return LIBERO if is_libero(robot) else robot
