"""What the interlocks remember from one call of an episode to the next.

A tracker replaces its arrays and never changes them in place, so a shallow copy is independent of the original.
Axes: V camera views, F image features, K steps, H horizon, A action width, S state width.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from objdream.core.config.schema import InterlocksConfig
from objdream.vla.inference.interlocks.cameras import WIRING_FAULTS, CameraChecks, FrameSummary
from objdream.vla.inference.interlocks.reasons import InterlockFault
from objdream.vla.inference.interlocks.states import DECAY, CommandResponse, StateChecks, Transition

# The distances below are fractions of the image's side.
# A view is flipped if the gripper is seen this far from its predicted position, and this near to it without the flip.
MISPLACED_DISTANCE = 0.25
IN_PLACE_DISTANCE = 0.1
MAX_OPPOSED_DISTANCE = 0.03  # how far the gripper may be seen to move one way while the state moves the other way


@dataclass
class CommandTracker:
    """A record of the actions that the robot was given, and an estimate of how many of them it ran."""

    executed_steps: int
    """How many actions of a chunk the caller was last seen to run before calling again."""
    chunk: np.ndarray | None = None
    """The chunk [H, A] that the last call returned."""
    last_action: np.ndarray | None = None
    """The last action [A] that the robot ran, as far as that is known."""

    def update_last_action(self, sent: np.ndarray | None) -> None:
        """Sets `last_action` from `sent` [k, A], unless that is empty. For None, estimates it from `executed_steps`."""
        if sent is not None and len(sent):
            self.last_action = sent[-1]
        elif sent is None and self.chunk is not None:
            self.last_action = self.chunk[self.executed_steps - 1]

    def estimate_executed_steps(self, errors: np.ndarray) -> None:
        """Sets `executed_steps` to the count that best explains the state, with a preference for its previous value.

        `errors` [K] has the distance between the state and the result of running 1 to K actions.
        """
        change_of_count = np.abs(np.arange(1, len(errors) + 1) - self.executed_steps)
        self.executed_steps = 1 + int((change_of_count + 10 * errors).argmin())


@dataclass
class StateTracker:
    """A record of how the robot's state has followed its commands during an episode."""

    checks: StateChecks
    state: np.ndarray | None = None
    """The state [S] in the last call, with its angles moved to the turn that training used."""
    reported_state: np.ndarray | None = None
    """The state [S] in the last call, with its angles as the robot reported them."""
    elapsed_steps: int = 0
    """The number of control steps between the last two calls."""
    response: CommandResponse | None = None
    """The running sums that compare the state with the commands. None means that the comparison starts again."""
    latched_fault: InterlockFault | None = None
    """A fault that lasts until the episode ends, because a robot that is held still cannot show that it is gone."""
    cells_at_last_change: np.ndarray | None = None
    """The frames' cell colours [V, F] when the state last changed."""

    def compare_with_commands(
        self, state: np.ndarray, commands: CommandTracker, sent: np.ndarray | None, spans_episodes: bool
    ) -> bool:
        """Compares the movement since the last call with the commands, and updates the estimates in `commands`.

        A jump, or a motion against the commands, is stored in `latched_fault`. Returns True if a new episode seems to
        have begun, which is possible only with `spans_episodes` (the client does not announce new episodes).
        `sent` has the actions [k, A] that the robot has run since the last call, or is None if they are not known.
        """
        checks = self.checks
        before = self.state
        if before is None or commands.chunk is None or self.response is None:
            commands.update_last_action(sent)
            return False
        now = checks.spec.motion.states.nearest(state, before)
        if sent is not None and not len(sent):
            if (now != before).any():  # nothing was sent, so a person may have moved the robot
                self.response = None
            return False

        actions = commands.chunk if sent is None else sent
        previous_action = actions[0] if commands.last_action is None else commands.last_action
        moved = now - before
        expected = checks.expected_changes(previous_action, actions, before)
        jump = checks.check_jump(moved, expected[1:])
        has_moved = checks.has_moved(before, now).any()
        if spans_episodes and (jump or (self.latched_fault and has_moved)):
            return True

        self.elapsed_steps = checks.steps_taken(before, now) if sent is None else len(sent)
        executed_steps = commands.executed_steps if sent is None else len(sent)
        transition = Transition(moved, now, actions, self.elapsed_steps, executed_steps, expected)
        self.response = checks.update_response(self.response, transition, spans_episodes)
        self.latched_fault = self.latched_fault or jump or checks.check_direction(self.response)
        if sent is None and has_moved and not self.latched_fault:
            commands.estimate_executed_steps((np.abs(expected[1:] - moved) / checks.largest_state_steps).max(1))
        commands.update_last_action(sent)
        return False

    def observe(self, state: np.ndarray, reported_state: np.ndarray, cells: np.ndarray) -> InterlockFault | None:
        """Records a call's state after `compare_with_commands`, and returns the fault that the state shows, if any.

        `state` has its angles moved to the turn that training used, and `reported_state` has them as the robot sent
        them. `cells` [V, F] has the mean colours of the frames' cells.
        """
        self.state = state
        self.reported_state = reported_state
        if self.response is None:
            self.response = CommandResponse(rest_position=state, push=np.zeros_like(state))
        if self.cells_at_last_change is None or not self.response.identical_steps:
            self.cells_at_last_change = cells
        return self.latched_fault or self.checks.check_stall(
            self.response, np.abs(cells - self.cells_at_last_change).max()
        )


@dataclass
class CameraTracker:
    """A record of an episode's recent frames, with which the next frames are compared."""

    checks: CameraChecks
    state_checks: StateChecks
    previous: FrameSummary | None = None
    """The frames of the last call."""
    last_good: FrameSummary | None = None
    """The frames of the last call that had no camera fault."""
    states_at_last_change: np.ndarray | None = None
    """The robot's state [V, S] when each camera's frame last changed."""

    def observe(self, summary: FrameSummary, state: np.ndarray, enabled: InterlocksConfig) -> InterlockFault | None:
        """Records a call's frames, and returns the fault that they show, if any."""
        at_last_change = state[None].repeat(len(summary.grids), 0)
        if self.previous and self.states_at_last_change is not None:
            is_same = (summary.grids == self.previous.grids).reshape(len(summary.grids), -1).all(1)
            at_last_change[is_same] = self.states_at_last_change[is_same]
        self.states_at_last_change = at_last_change
        self.previous = summary
        fault = None
        if enabled.cameras:
            travel = self.state_checks.travel(state, at_last_change)
            fault = self.checks.check_blank(summary) or self.checks.check_frozen(travel)
        if enabled.wiring and not fault:
            fault = self.checks.check_wiring(summary, self.last_good)
        if not fault:
            self.last_good = summary
        return fault


@dataclass
class GripperTracker:
    """A record of whether the gripper moves in the image in the direction that the state predicts."""

    positions: tuple[np.ndarray, np.ndarray] | None = None
    """The gripper's last position [2] in the image: as the encoder saw it, and as the state predicted it."""
    opposed_distance: float = 0.0
    """How far those two positions have recently moved in opposite directions."""

    def observe(self, seen: np.ndarray, predicted: np.ndarray) -> InterlockFault | None:
        """Records the gripper's two positions [2], and returns a fault if they move against each other."""
        if self.positions:
            seen_move = seen - self.positions[0]
            predicted_move = predicted - self.positions[1]
            longer = max(float(seen_move @ seen_move), float(predicted_move @ predicted_move), 1e-9) ** 0.5
            self.opposed_distance = DECAY * self.opposed_distance + max(0, -float(seen_move @ predicted_move) / longer)
            if self.opposed_distance > MAX_OPPOSED_DISTANCE:
                return InterlockFault(
                    "state_not_following", "the state moves in the opposite direction to the gripper in the image"
                )
        self.positions = seen, predicted
        return None


def find_flip(seen: np.ndarray, predicted: np.ndarray, camera: str) -> InterlockFault | None:
    """Returns a fault if only a flipped image puts the gripper's `seen` position [2] at the `predicted` one."""
    if np.abs(seen - predicted).max() > MISPLACED_DISTANCE:
        for description, (reason, axes) in WIRING_FAULTS.items():
            unflipped = np.where([1 in axes, 0 in axes], 1 - seen, seen)
            if np.abs(unflipped - predicted).max() < IN_PLACE_DISTANCE:
                return InterlockFault(reason, f"{camera} {description}")
    return None


@dataclass
class VisibilityTracker:
    """A record of how long each named object has been out of sight."""

    max_hidden_steps: np.ndarray
    """The number of control steps for which the object in each slot is allowed to be hidden."""
    hidden_steps: np.ndarray | float = 0
    """The number of control steps since the encoder last saw each object."""

    def observe(self, phrases: Sequence[str], is_visible: np.ndarray, elapsed_steps: int) -> InterlockFault | None:
        """Records which objects are visible now, and returns a fault if one has been hidden for too long.

        `elapsed_steps` is the number of control steps since the last call.
        """
        self.hidden_steps = np.where(is_visible, 0, self.hidden_steps + elapsed_steps)
        limits = self.max_hidden_steps[: len(phrases)]
        if not (limits.size and (self.hidden_steps > limits).any()):
            return None
        phrase = phrases[int(np.argmax(self.hidden_steps - limits))]
        return InterlockFault(
            "object_out_of_sight", f"{phrase!r} has been out of sight for longer than in any demonstration"
        )
