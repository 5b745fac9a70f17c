"""Noticing a state that is in other units, or that does not follow the commands.

A caller may run any number of a chunk's actions, so a state is judged against every point of the chunk.
Axes: K steps, A action width, S state width.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from objdream.vla.inference.interlocks.reasons import Interlock
from objdream.vla.spec.interlock_limits import StateLimits
from objdream.vla.spec.policy_spec import PolicySpec

RANGE_MARGIN = 2.0  # how far outside its training range a state may be, in widths of that range
SMALL_STATE = 0.1  # of the smallest training state's length
UNITS = {180 / np.pi: "radians where training had degrees", 1000: "metres where training had millimetres"}
MARGIN = 1.5  # over the most that the demonstrations had
LEAST_PICTURE_CHANGE = 8.0  # levels of 255
LEAST_REST_S = 2.0
# These are in the demonstrations' largest steps.
LEAST_COMMAND = 0.25
LEAST_PUSH = 3.0
MOST_UNASKED = 0.6
FADING = 0.7  # of the unasked movement is still counted at the next call


class Step(NamedTuple):
    """What happened between two calls."""

    moved: np.ndarray  # [S]
    now: np.ndarray  # [S]
    actions: np.ndarray  # [K, A], of which the robot ran the first few
    steps: int  # the fewest that it can have run
    stride: int  # how many it probably ran
    changes: np.ndarray  # [1 + K, S]: where the action before them, and each of them, should have brought the state


@dataclass(frozen=True)
class Following:
    """How the state has answered the commands of an episode so far."""

    rested_at: np.ndarray  # [S]: each dimension's value when it last moved
    push: np.ndarray  # [S]: the movement that it has been sent since
    unasked: float = 0  # how far it has lately gone where no movement sent it
    resting_steps: int = 0  # in which nothing moved, since the robot was sent on
    identical_steps: int = 0
    command: float = 0  # what was asked of the robot in those resting steps


def beyond(changes: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """Returns how far the state has `moved` past the commanded `changes`, or against them."""
    return np.maximum(changes.clip(max=0) - moved, moved - changes.clip(min=0)).clip(0)


class StateChecks:
    def __init__(self, spec: PolicySpec, limits: StateLimits | None) -> None:
        """Without `limits`, only the range and an exactly frozen state are checked."""
        self.spec = spec
        self.limits = limits
        self.low = np.array(spec.states.minimum)
        self.high = np.array(spec.states.maximum)
        ranges = spec.motion.states.typical_ranges(self.high - self.low)
        self.ranges = np.where(ranges > 0, ranges, np.inf)
        self.is_movement = spec.motion.is_movement
        self.jitter = np.array(limits.jitter if limits else 0)
        self.most_unasked = max(MOST_UNASKED, 1.1 * limits.sustained / (1 - FADING) if limits else 0)
        self.slack = np.array(limits.slack if limits else np.inf)

        self.gains = np.zeros((len(spec.actions), len(spec.states)))
        for at, joint, gain in spec.motion.gains:
            self.gains[at, joint] = gain
        self.targets = np.zeros_like(self.gains)
        self.lead = np.zeros(len(spec.states))  # between a joint and its target, where the demonstrations had no 0
        for at, joint, least, most in spec.motion.leads:
            if spec.motion.kinds[at] == "target" and not self.targets[:, joint].any():
                self.targets[at, joint] = 1
                self.lead[joint] = np.clip(0, least, most)
        self.is_joint = self.targets.any(0)
        self.is_commanded = self.is_joint | self.gains.any(0)
        largest = spec.largest_steps()
        self.action_steps = np.where(largest > 0, largest, np.inf)
        steps = largest @ (np.abs(self.gains) + self.targets)
        self.steps = np.where(steps > 0, steps, np.inf)
        self.has_movements = bool(self.gains.any())
        self.usual_travel = np.array(limits.travel if limits else np.inf)
        self.most_push = np.maximum(LEAST_PUSH * self.steps, MARGIN * np.array(limits.push if limits else np.inf))

    def travel(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns [...]: the furthest that a dimension moved between states [..., S], as a fraction of its range."""
        return (np.abs(self.spec.motion.states.nearest(second, first) - first) / self.ranges).max(-1)

    def steps_taken(self, before: np.ndarray, now: np.ndarray) -> int:
        """Returns the fewest steps in which the robot can have come so far."""
        speed = self.limits.speed if self.limits else 0
        return min(max(round(float(self.travel(before, now)) / speed), 1), self.spec.horizon) if speed else 1

    def changes(self, earlier: np.ndarray, actions: np.ndarray, start: np.ndarray) -> np.ndarray:
        """Returns [1 + K, S]: where `earlier` [A] and each of `actions` [K, A] should bring the state from `start`."""
        actions = np.concatenate([earlier[None] * ~self.is_movement, actions])
        motion = self.spec.motion
        reached = motion.near(actions, start) @ self.targets - self.lead
        return actions.cumsum(0) @ self.gains + (reached - start) * self.is_joint

    def out_of_range(self, state: np.ndarray) -> Interlock | None:
        excess = np.maximum(self.low - state, state - self.high) / self.ranges
        at = int(excess.argmax())
        if excess[at] > RANGE_MARGIN:
            return Interlock(
                "state_out_of_range",
                f"state dimension {self.spec.motion.states.label(at)} is {state[at]:.4g}, and was {self.low[at]:.4g} "
                f"to {self.high[at]:.4g} in training: send the state in the dataset's units and order",
            )
        size = float(state @ state) ** 0.5
        least, most = self.limits.sizes if self.limits else (0, 0)
        for factor, units in UNITS.items() if size < SMALL_STATE * least else ():
            if least / 2 < factor * size < 2 * most:
                return Interlock("state_out_of_range", f"the state seems to be in other units, such as {units}")
        return None

    def begin(self, state: np.ndarray) -> Following:
        return Following(state, np.zeros_like(state))

    def has_moved(self, before: np.ndarray, now: np.ndarray) -> np.ndarray:
        """Returns bool [S]."""
        return np.abs(self.spec.motion.states.nearest(now, before) - before) > self.jitter

    def unasked(self, excess: np.ndarray, slack: np.ndarray) -> np.ndarray:
        """Returns [...] in steps, from `beyond`'s [..., S]. Only movements count: a target keeps its joint near."""
        return ((excess - slack).clip(0) / self.steps * ~self.is_joint).sum(-1)

    def advance(self, following: Following, step: Step, may_jump: bool) -> Following:
        """Takes a call in. If the robot `may_jump` to a new episode's start, no one unasked move is a fault."""
        moved, now, actions, steps, stride, changes = step
        has_moved = self.has_moved(following.rested_at, now)
        unasked = self.unasked(beyond(changes[1:], moved), self.slack).min() if self.has_movements else 0
        # A joint that sags below a steady target is not being sent anywhere.
        near = changes[: 1 + max(steps, self.spec.replan)]
        aims = (near.max(0) - near.min(0)) / self.steps
        movement = actions[:stride].sum(0) * self.is_movement
        movements = np.abs(movement) / self.action_steps
        command = max(following.command + movements.max(), aims.max())
        waited = steps if command > LEAST_COMMAND and (movements.any() or aims.any()) else 0
        return Following(
            rested_at=np.where(has_moved, now, following.rested_at),
            push=(following.push + movement @ self.gains) * ~has_moved,
            unasked=FADING * following.unasked + min(unasked, 0.7 * MOST_UNASKED if may_jump else np.inf),
            resting_steps=0 if has_moved.any() else following.resting_steps + waited,
            identical_steps=0 if moved.any() else following.identical_steps + waited,
            command=0 if has_moved.any() else command,
        )

    def strayed(self, moved: np.ndarray, changes: np.ndarray) -> Interlock | None:
        """Returns a fault if the state is further from all of `changes` [K, S] than the robot goes between calls."""
        if self.limits is None:
            return None
        gaps = np.maximum(changes.min(0, initial=0) - moved, moved - changes.max(0, initial=0))
        slack = self.usual_travel * max(1, len(changes) / self.spec.horizon) + 0.05 * self.ranges
        is_astray = self.is_commanded & (gaps > slack)
        return self._fault(is_astray, "has jumped to where no command led") if is_astray.any() else None

    def reversed(self, following: Following) -> Interlock | None:
        if following.unasked <= self.most_unasked:
            return None
        return Interlock("state_not_following", "the state moves against its commands")

    def stalled(self, following: Following, picture_change: float) -> Interlock | None:
        """`picture_change` is the most that a cell has changed since the state did."""
        limits = self.limits
        if following.identical_steps > 1:
            is_long = following.identical_steps > MARGIN * (limits.longest_identical if limits else self.spec.fps)
            is_seen = picture_change > MARGIN * (limits.identical_change if limits else 0) + LEAST_PICTURE_CHANGE
            if is_long or is_seen or not picture_change:  # a live camera has noise, even if nothing moves
                return Interlock("state_frozen", "the state stays exactly the same while the robot is sent on")
        if limits is None:
            return None
        is_blocked = np.abs(following.push) > self.most_push
        if is_blocked.any():
            return self._fault(is_blocked, "does not move as it is told to")
        if following.resting_steps > max(LEAST_REST_S * self.spec.fps, 2 * limits.longest_rest):
            return Interlock("state_not_following", "the robot does not move as it is told to")
        return None

    def _fault(self, dimensions: np.ndarray, words: str) -> Interlock:
        label = self.spec.motion.states.label(int(dimensions.argmax()))
        return Interlock("state_not_following", f"state dimension {label} {words}")
