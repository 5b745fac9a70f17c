"""Infers the kind of each action dimension (target, delta, velocity or gripper) from its name and the state's response.

A "target" is a position that a joint should reach. A "movement" is a delta or a velocity.
"""

import numpy as np

from objdream.core.config.schema import Kind
from objdream.core.data.conventions import is_libero
from objdream.core.data.dataset import Dataset
from objdream.core.data.names import POSITION_WORDS, named_kind, words_of
from objdream.core.data.rows import Rows, correlations
from objdream.core.data.space import Space, select_dimensions
from objdream.core.errors import ErrorCode, ObjDreamError

FOLLOWING_CORRELATION = 0.9  # Above this correlation, a state dimension follows an action dimension.
# The same limit, as the variance of the tracking error divided by the variance of the action.
MAX_TRACKING_ERROR = 2 * (1 - FOLLOWING_CORRELATION)
LAGS = (0, 1, 3)  # A joint may be this many rows behind its target.
MAX_SAMPLED_ROWS = 20_000
SAME_ORIENTATION = 0.99  # Two mean quaternions with a larger dot product than this describe the same hand.
MOVEMENT_CORRELATION = 0.6  # Above this correlation with a state's change, an action is a movement.
IMMEDIATE_CORRELATION = 0.8  # Above this correlation, the movement is completed within one step.
MAX_RANGE_RATIO = 5  # An action and a state whose ranges differ by this factor are in different units.
MAX_OFFSET_RANGES = 2  # A target is on average less than this many ranges away from its joint.
IDLE_RANGE_FRACTION = 0.1  # A joint is idle if its range is below this fraction of a typical joint's range.
COPY_ERROR_RATIO = 0.05  # A copy's error against its row's state is below this fraction of that against the next.
MIN_COPY_ERROR = 1e-9  # Smaller errors are only rounding.
SWITCH_VALUES = ([0, 1], [-1, 1], [0, 100], [0, 255])  # The usual pairs of values of a gripper command.
GRIPPER_MAXIMA = (1, 100, 255)
MAX_DISCRETE_LEVELS = 3  # A dimension with at most this many distinct values is not a continuous command.
RESTING_FRACTION = 0.1  # A velocity is exactly zero in at least this fraction of the rows.
ABRUPT_FRACTION = 0.25  # A velocity can change by this fraction of its range in one row, and a position cannot.


def copied_states(rows: Rows) -> list[int]:
    """Returns the action dimensions that only repeat a state dimension of the same row, in any units."""
    actions = rows.actions[rows.transitions]
    states = rows.states[rows.transitions]
    if len(actions) < 3:  # Any two rows correlate perfectly.
        return []
    errors_now = 1 - correlations(actions, states) ** 2
    errors_next = 1 - correlations(actions, rows.states[rows.transitions + 1]) ** 2
    copies = []
    for index, joint in enumerate(errors_now.argmin(1)):
        is_equal = np.ptp(actions[:, index]) > 0 and np.array_equal(actions[:, index], states[:, joint])
        if is_equal or max(errors_now[index, joint], MIN_COPY_ERROR) < COPY_ERROR_RATIO * errors_next[index, joint]:
            copies.append(index)
    return copies


def followed_states(rows: Rows, actions: Space, states: Space) -> dict[int, int]:
    """Maps each action dimension that a joint follows, in the same units, to that joint's state dimension."""
    followed = _tracking_joints(rows, actions, states)
    # If most actions are targets of the state with the same index, so are those whose joints hardly moved.
    paired = sum(index == joint for index, joint in followed.items())
    varying = np.count_nonzero(np.ptp(rows.actions, axis=0))
    if rows.actions.shape[1] == rows.states.shape[1] and 2 * paired > varying:
        typical_range = np.median(np.ptp(rows.states, axis=0)[list(followed.values())])
        followed = {index: index for index in _plausible_targets(rows, typical_range)} | followed
    for action_group in actions.quaternions:
        for state_group in states.quaternions:
            pairs = dict(zip(action_group, state_group, strict=True))
            agreement = np.dot(np.take(actions.centre, action_group), np.take(states.centre, state_group))
            if agreement > SAME_ORIENTATION or any(followed.get(index) == joint for index, joint in pairs.items()):
                followed = pairs | followed
    return followed


def _tracking_joints(rows: Rows, actions: Space, states: Space) -> dict[int, int]:
    """Maps action dimensions to the state dimensions that track them closely, allowing for a short delay."""
    sampled = np.linspace(0, len(rows.actions) - 1, min(len(rows.actions), MAX_SAMPLED_ROWS), dtype=int)
    lagged = np.stack([rows.states[rows.later_indices(lag)[sampled]] for lag in LAGS]).astype(np.float64)
    followed = {}
    for index, action in enumerate(rows.actions[sampled].T.astype(np.float64)):
        if len(np.unique(action)) <= 2:
            continue
        gaps = lagged - action[:, None]
        for joint, period in states.angles:
            if dict(actions.angles).get(index) == period:
                gaps[..., joint] = (gaps[..., joint] + period / 2) % period - period / 2
        # The variance ignores a constant offset, such as the one between a leader arm and its follower.
        errors = gaps.var(1).min(0) / action.var()
        best = index if index < len(errors) and errors[index] < MAX_TRACKING_ERROR else int(errors.argmin())
        if errors[best] < MAX_TRACKING_ERROR:
            followed[index] = best
    return followed


def _plausible_targets(rows: Rows, typical_range: float) -> list[int]:
    """Returns the action dimensions whose values could be targets of the state dimension with the same index."""
    action_ranges = np.ptp(rows.actions, axis=0)
    state_ranges = np.ptp(rows.states, axis=0)
    is_near = np.abs(rows.actions - rows.states).mean(0) < MAX_OFFSET_RANGES * np.maximum(typical_range, state_ranges)
    is_idle = np.maximum(action_ranges, state_ranges) < IDLE_RANGE_FRACTION * typical_range
    is_same_scale = (action_ranges < MAX_RANGE_RATIO * state_ranges) & (state_ranges < MAX_RANGE_RATIO * action_ranges)
    with_change = _correlation_with_change(rows)
    with_state = correlations(rows.actions, rows.states).diagonal()
    is_movement = (with_change > IMMEDIATE_CORRELATION) & (with_change > with_state)
    return np.flatnonzero(is_near & (is_idle | is_same_scale | (action_ranges == 0)) & ~is_movement).tolist()


def _correlation_with_change(rows: Rows) -> np.ndarray:
    """Returns each action dimension's highest correlation [A] with the change of any state dimension."""
    return correlations(rows.actions[rows.transitions], rows.state_changes()).max(1)


def measure_gains(rows: Rows, movements: list[int]) -> list[tuple[int, int, float]]:
    """Returns (action index, state index, gain) for each of `movements` that a state follows within one step.

    `movements` lists action dimensions. The gain is the state's change in one step for each unit of the action.
    """
    changes = rows.state_changes()
    gains = []
    for index in movements:
        commands = rows.actions[rows.transitions, index]
        [agreement] = correlations(commands[:, None], changes, about_zero=True)
        if agreement.max() >= IMMEDIATE_CORRELATION:
            joint = int(agreement.argmax())
            is_large = np.abs(commands) >= np.median(np.abs(commands[commands != 0]))
            gains.append((index, joint, float(np.median(changes[is_large, joint] / commands[is_large]))))
    return gains


def measure_kinds(dataset: Dataset, rows: Rows, space: Space, followed: dict[int, int]) -> list[Kind]:
    """Returns each action dimension's kind. Settings decide first, then names and the format, then the motion.

    `space` describes the actions, and `followed` maps action dimensions to the state dimensions that follow them.
    """
    settings = dataset.settings
    width = rows.actions.shape[1]
    if not all(0 <= index < width for index in settings.deltas or ()):
        raise ObjDreamError(
            f"data.deltas must count from 0 within an action, which has {width} dimensions", ErrorCode.INVALID_SETTING
        )
    stated: dict[int, Kind] = {}
    for setting in settings.dimensions:
        if setting.kind:
            stated |= dict.fromkeys(select_dimensions(setting.action, space.names, "action"), setting.kind)
    gripper = dataset.conventions.gripper
    grippers = {index % width for index in (gripper.dimensions if gripper else ())}
    evidence = _MotionEvidence(rows, space, followed)

    def infer(index: int) -> Kind:
        named = named_kind(space.names[index])
        is_gripper = index in grippers or named == "gripper"
        if index in (settings.deltas or ()):
            return "delta"
        if named == "velocity":
            return "velocity"
        if settings.deltas is not None:
            return "gripper" if is_gripper or evidence.is_switch(index) else "target"
        if named == "delta" or (is_libero(dataset.robot) and not is_gripper):
            return "delta"
        return evidence.gripper_kind(index) if is_gripper else evidence.kind(index)

    return [stated.get(index) or infer(index) for index in range(width)]


class _MotionEvidence:
    """Statistics of the recorded motion, which decide an action dimension's kind if no setting or name does."""

    def __init__(self, rows: Rows, space: Space, followed: dict[int, int]) -> None:
        self.rows = rows
        self.space = space
        self.followed = followed
        self.width = rows.actions.shape[1]
        self.levels = [np.unique(values) for values in rows.actions.T]  # The sorted distinct values of each dimension.
        self.often_zero = (rows.actions == 0).mean(0) >= RESTING_FRACTION
        self.with_next_state = correlations(rows.actions, rows.states[rows.later_indices(1)]).max(1)
        self.moves_state = _correlation_with_change(rows) > np.maximum(MOVEMENT_CORRELATION, self.with_next_state)
        first_actions = rows.actions[rows.bounds[:-1]]
        last_actions = rows.actions[rows.bounds[1:] - 1]
        self.zero_at_ends = ~(first_actions.any(0) | last_actions.any(0))
        # A simulated arm often starts with most of its joints at zero. A zero start then does not suggest a velocity.
        self.starts_at_zero_pose = self.width > 1 and 2 * (first_actions == 0).all(0).sum() > self.width

    def gripper_kind(self, index: int) -> Kind:
        """Returns the kind of a dimension that is known to drive a gripper, which may be commanded by deltas."""
        is_delta = self._is_signed(index) and self.often_zero[index] and self.moves_state[index]
        return "delta" if is_delta else "gripper"

    def kind(self, index: int) -> Kind:
        """Infers a dimension's kind from the motion. The result is "unknown" if the motion does not show the kind."""
        levels = self.levels[index]
        is_discrete = len(levels) <= MAX_DISCRETE_LEVELS
        is_followed = index in self.followed
        # The state may report the velocity that was commanded, which then looks like a joint that follows a target.
        if is_followed and self.often_zero[index] and not self.is_switch(index) and self._state_jumps(index):
            if self._is_signed(index):
                return "velocity"
            return "unknown" if is_discrete else "target"
        if not is_followed and self.moves_state[index] and levels[0] <= 0 <= levels[-1]:
            return "delta"
        if self.is_switch(index):
            return "gripper"
        if self._may_be_velocity(index):
            return "unknown"
        if is_followed or index in self.space.rotations or len(levels) == 1:
            return "target"
        return "target" if self.with_next_state[index] > FOLLOWING_CORRELATION and not is_discrete else "unknown"

    def is_switch(self, index: int) -> bool:
        """Returns whether a dimension has exactly two values, which could be a gripper's open and closed commands.

        They could if they are one of `SWITCH_VALUES`, if neither is zero, or if this is the last dimension and some
        episode starts or ends with a value other than zero.
        """
        levels = self.levels[index]
        if len(levels) != 2:
            return False
        # Zero and one other value could also be a velocity, but a velocity is zero at both ends of an episode.
        is_last_and_held = index == self.width - 1 and not self.zero_at_ends[index]
        return levels.tolist() in SWITCH_VALUES or 0 not in levels or is_last_and_held

    def _is_signed(self, index: int) -> bool:
        return bool(self.levels[index][0] < 0 < self.levels[index][-1])

    def _state_jumps(self, index: int) -> bool:
        """Returns whether the state that follows this action ever moves over a quarter of its range in one step."""
        joint = self.followed[index]
        largest_change = np.abs(self.rows.state_changes()[:, joint]).max(initial=0)
        return bool(largest_change > ABRUPT_FRACTION * np.ptp(self.rows.states[:, joint]) > 0)

    def _may_be_velocity(self, index: int) -> bool:
        """Returns whether a dimension is zero before and after each task, and is not clearly a gripper or a joint."""
        levels = self.levels[index]
        is_parked = self.zero_at_ends[index] and self.often_zero[index] and levels.any()
        is_position = levels[-1] in GRIPPER_MAXIMA or words_of(self.space.names[index]) & POSITION_WORDS
        return bool(is_parked and not self.starts_at_zero_pose and not is_position)
