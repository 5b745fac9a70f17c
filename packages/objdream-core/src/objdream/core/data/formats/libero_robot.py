"""The names of LIBERO's robot and its dimensions, in whatever format it is stored."""

LIBERO = "LIBERO"
ACTION_NAMES = ("delta_x", "delta_y", "delta_z", "delta_rx", "delta_ry", "delta_rz", "gripper")
STATE_NAMES = ("x", "y", "z", "rx", "ry", "rz", "gripper_left_finger", "gripper_right_finger")


def is_libero_name(robot: str | None) -> bool:
    return "libero" in (robot or "").casefold()


def robot_name(robot: str | None) -> str | None:
    """Returns the one name by which the rest of ObjDream knows LIBERO, or any other robot's own."""
    return LIBERO if is_libero_name(robot) else robot
