"""What a dimension's name says of it."""

import re

from objdream.core.config.schema import Kind

AXES = {"x", "y", "z"}
TURN_WORDS = {"roll", "pitch", "yaw", "theta", "heading", "euler", "rpy", "rx", "ry", "rz"}
ANGLE_WORDS = TURN_WORDS | {"angle"}
LENGTH_WORDS = AXES | {"dx", "dy", "dz"}
QUATERNION_WORDS = {"quat", "quaternion", "qx", "qy", "qz", "qw"}
ROTATION_VECTOR_WORDS = {"rx", "ry", "rz", "rotvec", "axis"}
POSITION_WORDS = {"pos", "position", "qpos", "joint"}
VELOCITY_WORDS = {"vel", "velocity", "velocities", "speed", "vx", "vy", "vz", "wx", "wy", "wz"}
TWIST_WORDS = {"linear", "angular"}
DELTA_WORDS = {"delta", "deltas", "dx", "dy", "dz", "drx", "dry", "drz", "droll", "dpitch", "dyaw"}
GRIPPER_WORDS = {"gripper", "grip", "jaw"}


def words_of(name: str) -> set[str]:
    """Returns {"left", "wrist", "roll"} for "leftWrist_roll"."""
    return {word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def named_kind(name: str) -> Kind | None:
    """Returns `velocity`, `delta` or `gripper` if the name says so. A `gripper_yaw` is a pose, and no gripper."""
    words = words_of(name)
    is_twist = words & TWIST_WORDS or ("twist" in words and words & AXES)
    if words & VELOCITY_WORDS or (is_twist and not words & (POSITION_WORDS | {"rail", "actuator", "axis"})):
        return "velocity"
    if words & DELTA_WORDS:
        return "delta"
    return "gripper" if words & GRIPPER_WORDS and not words & (AXES | TURN_WORDS | QUATERNION_WORDS) else None
