"""The limits with which the interlocks compare a rollout.

An interlock holds the robot still when a camera or the state looks faulty. The limits are measured from the
demonstrations, and are stored with the policy.
"""

from pydantic import Field

from objdream.core.config.schema import Strict


class CameraLimits(Strict):
    """Statistics of one camera over all the demonstrations. No image can be rebuilt from them.

    An image is summarised as a coarse grid of cells. A cell value is one colour channel of one cell, relative to the
    brightness of the whole image.
    """

    mean: list[float]
    """The mean of each cell value."""
    spread: list[float]
    """The standard deviation of each cell value."""
    change: list[float]
    """The mean absolute change of each cell value between two policy calls."""
    palette: list[int]
    """The indices of the quantised colours that the camera showed."""
    darkest: float
    """The lowest mean brightness of an image."""
    flattest: float
    """The lowest contrast between the cells of an image."""
    odd_ratios: list[float]
    """For each wiring fault, such as a flipped image, the largest factor by which undoing that fault made a correct
    image look more like the camera's usual images."""
    sudden_ratios: list[float]
    """For each wiring fault, the largest factor by which undoing that fault made a correct image look more like the
    image of the previous call."""
    frozen_travel: float = 0
    """The furthest that the robot moved while the image stayed the same, as a fraction of a joint's range."""


class StateLimits(Strict):
    """Statistics of the robot's state over all the demonstrations. A list of numbers has one for each state dimension.

    A movement is an action that is a delta or a velocity.
    """

    sizes: tuple[float, float]
    """The smallest and the largest Euclidean norm of the state."""
    jitter: list[float]
    """The largest change of each dimension that still counts as standing still."""
    travel: list[float]
    """The furthest that each dimension moved between two policy calls."""
    slack: list[float]
    """How far each dimension may go beyond the commanded movements between two calls, because of lag and noise."""
    push: list[float]
    """The largest sum of movements that each dimension was commanded to make while it did not move."""
    speed: float
    """The size of a fast step (the 95th percentile), as a fraction of a joint's range."""
    longest_rest: int
    """The most consecutive steps in which no dimension moved."""
    longest_identical: int
    """The most consecutive steps in which the state stayed exactly the same."""
    identical_change: float
    """The most that a cell of an image changed while the state stayed exactly the same, in levels from 0 to 255."""
    sustained: float
    """The largest motion that no action commanded and that lasted for three calls in a row, as when a base turns."""
    grippers: list[tuple[int, int, list[float], list[float]]]
    """An entry for each gripper whose opening is in the state. It has the gripper's action dimension, its state
    dimension, some values of that state, and the usual command at each of those values."""


class InterlockLimits(Strict):
    """All the limits of one policy's interlocks."""

    cameras: list[CameraLimits] = Field(default_factory=list)
    """The limits of each camera, in the order of the policy's views."""
    state: StateLimits | None = None
    """The limits of the robot's state, if they were measured."""
    gripper_place: list[list[float]] | None = None
    """A matrix [state width + 1, 2] that maps the state, followed by a 1, to the first gripper's position in the
    external view. It is None unless that position is nearly linear in the state."""
    longest_hidden: list[int] = Field(default_factory=list)
    """For each object slot, the most consecutive steps for which the encoder did not see the object."""
