"""Why a policy holds the robot still."""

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


class Interlock(NamedTuple):
    reason: Reason  # for a program
    message: str  # for a person
