"""Interprets the names of action and state dimensions, such as "left_wrist_roll"."""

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
    """Splits a name into lower-case words. For example, "leftWrist_roll" gives {"left", "wrist", "roll"}."""
    return {word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def named_kind(name: str) -> Kind | None:
    """Returns `velocity`, `delta` or `gripper` if a dimension's name implies that kind, and otherwise None.

    A name such as `gripper_yaw` is part of a pose, so it does not count as a gripper.
    """
    words = words_of(name)
    is_twist = words & TWIST_WORDS or ("twist" in words and words & AXES)
    if words & VELOCITY_WORDS or (is_twist and not words & (POSITION_WORDS | {"rail", "actuator", "axis"})):
        return "velocity"
    if words & DELTA_WORDS:
        return "delta"
    return "gripper" if words & GRIPPER_WORDS and not words & (AXES | TURN_WORDS | QUATERNION_WORDS) else None
