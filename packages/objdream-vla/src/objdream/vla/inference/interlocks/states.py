"""Detecting a robot state that is in the wrong units, or that does not follow the commands.

A caller may run any number of a chunk's actions, so a state is compared with every point of the chunk. A "movement"
is a delta or velocity action, and a "target" is an action that gives a joint's position.
Axes: K steps, A action width, S state width.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from objdream.core.data.motion import Motion
from objdream.vla.inference.interlocks.reasons import InterlockFault
from objdream.vla.spec.interlock_limits import StateLimits
from objdream.vla.spec.policy_spec import PolicySpec

RANGE_MARGIN = 2.0  # how far outside its training range a state may be, in widths of that range
SMALL_STATE = 0.1  # a state whose norm is under this fraction of the smallest in training may be in other units
UNIT_FACTORS = {180 / np.pi: "radians where training had degrees", 1000: "metres where training had millimetres"}
MARGIN = 1.5  # a limit is this multiple of the largest value in the demonstrations
MIN_IMAGE_CHANGE = 8.0  # a smaller change of a cell's colour, out of 255, does not show that the robot moved
MIN_REST_S = 2.0  # a robot that does not move for up to this many seconds is not reported as resting
# The unit of the next three is the largest step in the demonstrations.
MIN_COMMAND = 0.25  # a smaller command need not move the robot
MIN_PUSH = 3.0  # a dimension that is sent up to this far without moving is not reported as blocked
MAX_UNCOMMANDED = 0.6  # an uncommanded motion of up to this size is not reported as opposing the commands
DECAY = 0.7  # the fraction of an unexplained motion that still counts in the next call


class Transition(NamedTuple):
    """What happened to the robot between two calls."""

    moved: np.ndarray  # [S]: the change of the state
    state: np.ndarray  # [S]: the state in the second call
    actions: np.ndarray  # [K, A]: the commands, of which the robot may have run only the first few
    min_steps: int  # the fewest actions that the robot can have run
    executed_steps: int  # how many actions the robot probably ran
    expected: np.ndarray  # [1 + K, S]: the result of `StateChecks.expected_changes`


@dataclass(frozen=True)
class CommandResponse:
    """Running sums that describe how the state has responded to the commands of an episode."""

    rest_position: np.ndarray  # [S]: each dimension's value when it last moved
    push: np.ndarray  # [S]: the sum of the movements that each dimension was sent since it last moved
    uncommanded: float = 0  # how far the state has recently moved without a movement that explains it
    resting_steps: int = 0  # the steps in which the robot was told to move and nothing moved
    identical_steps: int = 0  # the steps in which the robot was told to move and the state stayed exactly the same
    command: float = 0  # the size of the commands since the robot last moved


class TargetJoint(NamedTuple):
    """An action dimension that is the target position of a joint."""

    dimension: int  # in the action
    joint: int  # in the state
    lead: float  # the target minus the joint's position at rest: of all gaps in the demonstrations, the nearest to 0


def find_target_joints(motion: Motion) -> list[TargetJoint]:
    """Returns the targets in `motion.joints`, each with its lead (the target minus the joint's position at rest)."""
    leads = {dimension: np.clip(0, least, most) for dimension, _, least, most in motion.leads}
    return [TargetJoint(dimension, joint, leads[dimension]) for dimension, joint in motion.joints.items()]


def excess_motion(commanded: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """Returns how far the state has `moved` past the `commanded` change, or in the opposite direction."""
    return np.maximum(commanded.clip(max=0) - moved, moved - commanded.clip(min=0)).clip(0)


class StateChecks:
    """The checks of a robot's state. They keep no history: `StateTracker` does that for each episode."""

    def __init__(self, spec: PolicySpec, limits: StateLimits | None) -> None:
        """Without `limits`, the checks detect only a state that is out of range or exactly frozen."""
        self.spec = spec
        self.limits = limits
        self.low = np.array(spec.states.minimum)
        self.high = np.array(spec.states.maximum)
        ranges = spec.motion.states.typical_ranges(self.high - self.low)
        self.ranges = np.where(ranges > 0, ranges, np.inf)
        self.is_movement = spec.motion.is_movement
        self.jitter = np.array(limits.jitter if limits else 0)
        self.max_uncommanded = max(MAX_UNCOMMANDED, 1.1 * limits.sustained / (1 - DECAY) if limits else 0)
        self.slack = np.array(limits.slack if limits else np.inf)

        # Two matrices [A, S] map an action to the state: `gains` for movements, and `targets` for targets.
        self.gains = np.zeros((len(spec.actions), len(spec.states)))
        for dimension, joint, gain in spec.motion.gains:
            self.gains[dimension, joint] = gain
        self.target_joints = find_target_joints(spec.motion)
        self.targets = np.zeros_like(self.gains)
        self.leads = np.zeros(len(spec.states))
        for dimension, joint, lead in self.target_joints:
            if not self.targets[:, joint].any():  # a joint with several targets is compared with the first
                self.targets[dimension, joint] = 1
                self.leads[joint] = lead
        self.has_target = self.targets.any(0)
        self.is_commanded = self.has_target | self.gains.any(0)
        self.has_movements = bool(self.gains.any())

        action_steps = spec.largest_steps()
        state_steps = action_steps @ (np.abs(self.gains) + self.targets)
        self.largest_action_steps = np.where(action_steps > 0, action_steps, np.inf)
        self.largest_state_steps = np.where(state_steps > 0, state_steps, np.inf)
        self.usual_travel = np.array(limits.travel if limits else np.inf)
        largest_push = np.array(limits.push if limits else np.inf)
        self.max_push = np.maximum(MIN_PUSH * self.largest_state_steps, MARGIN * largest_push)

    def travel(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns the furthest that any dimension moved between two states [..., S], as a fraction of its range."""
        return (np.abs(self.spec.motion.states.nearest(second, first) - first) / self.ranges).max(-1)

    def steps_taken(self, before: np.ndarray, now: np.ndarray) -> int:
        """Returns the number of control steps that the move between two states takes at the demonstrations' fast speed.

        The result is between 1 and the horizon. It is 1 if that speed is not known.
        """
        speed = self.limits.speed if self.limits else 0
        return min(max(round(float(self.travel(before, now)) / speed), 1), self.spec.horizon) if speed else 1

    def has_moved(self, before: np.ndarray, now: np.ndarray) -> np.ndarray:
        """Returns a mask, bool [S], of the dimensions that have changed by more than their sensor noise."""
        return np.abs(self.spec.motion.states.nearest(now, before) - before) > self.jitter

    def expected_changes(self, previous_action: np.ndarray, actions: np.ndarray, start: np.ndarray) -> np.ndarray:
        """Returns the changes [1 + K, S] that the commands should make to the state `start` [S].

        Row k is the total change after the first k of `actions` [K, A]. Row 0 is the way that remains to the targets of
        `previous_action` [A].
        """
        actions = np.concatenate([previous_action[None] * ~self.is_movement, actions])
        reached = self.spec.motion.near(actions, start) @ self.targets - self.leads
        return actions.cumsum(0) @ self.gains + (reached - start) * self.has_target

    def uncommanded_motion(self, excess: np.ndarray, slack: np.ndarray) -> np.ndarray:
        """Returns the total motion that no command explains, in units of the demonstrations' largest step.

        `excess` [..., S] is from `excess_motion`. Only its part above the allowance `slack` [S] is summed over S.
        Joints with a target are left out, because `check_jump` already keeps them near that target.
        """
        return ((excess - slack).clip(0) / self.largest_state_steps * ~self.has_target).sum(-1)

    def update_response(self, response: CommandResponse, transition: Transition, may_jump: bool) -> CommandResponse:
        """Returns the running sums after one more transition.

        `may_jump` says that a new episode can begin unannounced. The uncommanded motion of one transition is then
        capped, so that it cannot cause a fault by itself.
        """
        moved, state, actions, min_steps, executed_steps, expected = transition
        has_moved = self.has_moved(response.rest_position, state)
        uncommanded = 0
        if self.has_movements:
            uncommanded = self.uncommanded_motion(excess_motion(expected[1:], moved), self.slack).min()
        # Only a change of the target counts as a command, because a joint may sag below a steady target.
        early = expected[: 1 + max(min_steps, self.spec.replan)]
        target_sizes = (early.max(0) - early.min(0)) / self.largest_state_steps
        movement = actions[:executed_steps].sum(0) * self.is_movement
        movement_sizes = np.abs(movement) / self.largest_action_steps
        command = max(response.command + movement_sizes.max(), target_sizes.max())
        waited = min_steps if command > MIN_COMMAND and (movement_sizes.any() or target_sizes.any()) else 0
        return CommandResponse(
            rest_position=np.where(has_moved, state, response.rest_position),
            push=(response.push + movement @ self.gains) * ~has_moved,
            uncommanded=DECAY * response.uncommanded + min(uncommanded, 0.7 * MAX_UNCOMMANDED if may_jump else np.inf),
            resting_steps=0 if has_moved.any() else response.resting_steps + waited,
            identical_steps=0 if moved.any() else response.identical_steps + waited,
            command=0 if has_moved.any() else command,
        )

    def check_range(self, state: np.ndarray) -> InterlockFault | None:
        """Returns a fault if a dimension is over `RANGE_MARGIN` range widths outside its training range.

        A state that is far too small is also a fault, if one of the `UNIT_FACTORS` would give it a usual norm.
        """
        excess = np.maximum(self.low - state, state - self.high) / self.ranges
        worst = int(excess.argmax())
        if excess[worst] > RANGE_MARGIN:
            return InterlockFault(
                "state_out_of_range",
                f"state dimension {self.spec.motion.states.label(worst)} is {state[worst]:.4g}, but it was "
                f"{self.low[worst]:.4g} to {self.high[worst]:.4g} in training: "
                "send the state in the dataset's units and order",
            )
        norm = float(state @ state) ** 0.5
        min_norm, max_norm = self.limits.sizes if self.limits else (0, 0)
        if norm < SMALL_STATE * min_norm:
            for factor, units in UNIT_FACTORS.items():
                if min_norm / 2 < factor * norm < 2 * max_norm:
                    message = f"the state seems to be in other units, such as {units}"
                    return InterlockFault("state_out_of_range", message)
        return None

    def check_jump(self, moved: np.ndarray, expected: np.ndarray) -> InterlockFault | None:
        """Returns a fault if the change `moved` [S] lies too far outside the span of the `expected` changes [K, S].

        A dimension is allowed about its furthest travel between two calls in the demonstrations. Only dimensions that
        an action commands are checked, and none is checked without limits.
        """
        if self.limits is None:
            return None
        gaps = np.maximum(expected.min(0, initial=0) - moved, moved - expected.max(0, initial=0))
        slack = self.usual_travel * max(1, len(expected) / self.spec.horizon) + 0.05 * self.ranges
        has_jumped = self.is_commanded & (gaps > slack)
        if not has_jumped.any():
            return None
        return self._not_following(has_jumped, "has jumped to a value that no command explains")

    def check_direction(self, response: CommandResponse) -> InterlockFault | None:
        """Returns a fault if the state has moved too far against its movement commands, or past them."""
        if response.uncommanded <= self.max_uncommanded:
            return None
        return InterlockFault("state_not_following", "the state moves against its commands")

    def check_stall(self, response: CommandResponse, image_change: float) -> InterlockFault | None:
        """Returns a fault if the state is frozen, or if the robot does not move when it is told to.

        `image_change` is the largest change of a cell's colour in any frame since the state last changed.
        """
        limits = self.limits
        if response.identical_steps > 1:
            is_too_long = response.identical_steps > MARGIN * (limits.longest_identical if limits else self.spec.fps)
            is_motion_seen = image_change > MARGIN * (limits.identical_change if limits else 0) + MIN_IMAGE_CHANGE
            if is_too_long or is_motion_seen or not image_change:  # a live camera has noise, even if nothing moves
                return InterlockFault(
                    "state_frozen", "the state stays exactly the same while the robot is told to move"
                )
        if limits is None:
            return None
        is_blocked = np.abs(response.push) > self.max_push
        if is_blocked.any():
            return self._not_following(is_blocked, "does not move as it is told to")
        if response.resting_steps > max(MIN_REST_S * self.spec.fps, 2 * limits.longest_rest):
            return InterlockFault("state_not_following", "the robot does not move as it is told to")
        return None

    def _not_following(self, is_faulty: np.ndarray, description: str) -> InterlockFault:
        label = self.spec.motion.states.label(int(is_faulty.argmax()))
        return InterlockFault("state_not_following", f"state dimension {label} {description}")
