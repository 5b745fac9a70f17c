"""The faults for which a policy holds the robot still."""

from typing import Literal, NamedTuple

Reason = Literal[
    "camera_blank",
    "camera_frozen",
    "camera_swapped",
    "camera_flipped",
    "camera_bgr",
    "state_frozen",
    "state_not_following",
    "state_out_of_range",
    "object_out_of_sight",
    "object_unknown",
]


class InterlockFault(NamedTuple):
    """A fault that an interlock has found. A rollout reports it as `rollout.interlock`."""

    reason: Reason  # a fixed code, for a program to compare
    message: str  # an explanation, for a person to read
