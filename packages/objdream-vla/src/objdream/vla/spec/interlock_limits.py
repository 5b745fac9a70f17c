"""What the interlocks compare a rollout with. It is measured from the demonstrations, and stored with the policy."""

from pydantic import Field

from objdream.core.config.schema import Strict


class CameraLimits(Strict):
    """Statistics of one camera over all the demonstrations. No picture can be rebuilt from them."""

    mean: list[float]
    """Of each colour of each cell, relative to its picture's brightness."""
    spread: list[float]
    """The standard deviation of the same."""
    change: list[float]
    """The mean change of the same between two calls."""
    palette: list[int]
    """The colours that it showed."""
    darkest: float
    flattest: float
    """The least contrast between its cells."""
    odd_ratios: list[float]
    """For each fault of wiring, the most that undoing it made a sound picture look more usual."""
    sudden_ratios: list[float]
    """The same, for looking more like the last call's picture."""
    frozen_travel: float = 0
    """The furthest that the robot moved while the picture stayed the same, as a fraction of a joint's range."""


class StateLimits(Strict):
    """Lists have a number for each state dimension."""

    sizes: tuple[float, float]
    """The least and the greatest length of the state."""
    jitter: list[float]
    travel: list[float]
    """The furthest that it moved between two calls."""
    slack: list[float]
    """How far it may go past its movements between two calls, as lag and noise make it."""
    push: list[float]
    """The largest sum of movements that it was sent without moving."""
    speed: float
    """A fast step, as a fraction of a joint's range."""
    longest_rest: int
    """The most steps in which nothing moved."""
    longest_identical: int
    """The most steps in which the state stayed exactly the same."""
    identical_change: float
    """The most that a cell of a picture changed meanwhile, in levels of 255."""
    sustained: float
    """The most that the state went where no movement sent it in three calls running, as a turning base's does."""
    grippers: list[tuple[int, int, list[float], list[float]]]
    """Each gripper that the state shows: its action and state dimensions, some states, and the command at each."""


class InterlockLimits(Strict):
    cameras: list[CameraLimits] = Field(default_factory=list)
    state: StateLimits | None = None
    gripper_place: list[list[float]] | None = None
    """[S + 1, 2]: the first gripper's place in the external view from the state and a 1, if that is nearly linear."""
    longest_hidden: list[int] = Field(default_factory=list)
    """For each object slot, the most steps for which the encoder did not see its object."""
