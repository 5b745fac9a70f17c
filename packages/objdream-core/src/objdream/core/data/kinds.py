"""Telling what each action dimension does, from its name and from how the state answers it."""

import numpy as np

from objdream.core.config.schema import Kind
from objdream.core.data.conventions import is_libero
from objdream.core.data.dataset import Dataset
from objdream.core.data.names import POSITION_WORDS, named_kind, words_of
from objdream.core.data.rows import Rows, correlations
from objdream.core.data.space import Space, select
from objdream.core.errors import ObjDreamError

FOLLOWING = 0.9  # the correlation from which a state dimension counts as following an action dimension
LAGS = (0, 1, 3)  # rows, by which a joint may be behind its target
MOVES = 0.6  # the correlation with a state's change from which an action counts as a movement
CARRIED_OUT = 0.8  # the correlation from which a movement counts as carried out within its own step
SCALES = 5  # the ratio of ranges from which a command and a state are in different units
COPY = 0.05  # a copy differs from the state of its own row by this much of how it differs from the next
SWITCHES = ([0, 1], [-1, 1], [0, 100], [0, 255])  # the values that a gripper's command usually has
RESTING = 0.1  # of the rows, in which a velocity is exactly zero
ABRUPT = 0.25  # of its range: no joint goes so far in one row, but a velocity does


def copied_states(rows: Rows) -> list[int]:
    """Returns the action dimensions that merely repeat a state dimension of their own row, in any units."""
    actions = rows.actions[rows.stepping]
    states = rows.states[rows.stepping]
    if len(actions) < 3:
        return []
    now = 1 - correlations(actions, states) ** 2
    later = 1 - correlations(actions, rows.states[rows.stepping + 1]) ** 2
    copies = []
    for at, joint in enumerate(now.argmin(1)):
        is_equal = np.ptp(actions[:, at]) > 0 and np.array_equal(actions[:, at], states[:, joint])
        if is_equal or max(now[at, joint], 1e-9) < COPY * later[at, joint]:
            copies.append(at)
    return copies


def followed_states(rows: Rows, actions: Space, states: Space) -> dict[int, int]:
    """Returns for each action dimension that a joint follows, in the same units, the state dimension of that joint."""
    spread = np.linspace(0, len(rows.actions) - 1, min(len(rows.actions), 20_000), dtype=int)
    lagged = np.stack([rows.states[rows.later(lag)[spread]] for lag in LAGS]).astype(np.float64)
    followed = {}
    for at, action in enumerate(rows.actions[spread].T.astype(np.float64)):
        if len(np.unique(action)) <= 2:
            continue
        gaps = lagged - action[:, None]
        for joint, period in states.angles:
            if dict(actions.angles).get(at) == period:
                gaps[..., joint] = (gaps[..., joint] + period / 2) % period - period / 2
        # A constant offset, as a leader arm has, does no harm.
        errors = gaps.var(1).min(0) / action.var()
        best = at if at < len(errors) and errors[at] < 2 * (1 - FOLLOWING) else int(errors.argmin())
        if errors[best] < 2 * (1 - FOLLOWING):
            followed[at] = best
    # Where actions and states list the same joints, those that hardly moved are targets as most of the others are.
    width = rows.actions.shape[1]
    paired = sum(at == joint for at, joint in followed.items())
    if width == rows.states.shape[1] and 2 * paired > np.count_nonzero(np.ptp(rows.actions, axis=0)):
        followed = {
            at: at for at in _alike(rows, np.median(np.ptp(rows.states, axis=0)[[*followed.values()]]))
        } | followed
    for own in actions.quaternions:
        for other in states.quaternions:
            pairs = dict(zip(own, other, strict=True))
            agreement = np.dot(np.take(actions.centre, own), np.take(states.centre, other))
            if agreement > 0.99 or any(followed.get(at) == joint for at, joint in pairs.items()):
                followed = pairs | followed
    return followed


def _alike(rows: Rows, typical: float) -> list[int]:
    """Returns the action dimensions whose values could be targets of the state dimension in the same place."""
    own, other = (np.ptp(values, axis=0) for values in (rows.actions, rows.states))
    is_near = np.abs(rows.actions - rows.states).mean(0) < 2 * np.maximum(typical, other)
    is_scaled = (
        (np.maximum(own, other) < 0.1 * typical) | ((own < SCALES * other) & (other < SCALES * own)) | (own == 0)
    )
    changes = rows.states[rows.stepping + 1] - rows.states[rows.stepping]
    moves = correlations(rows.actions[rows.stepping], changes).max(1)
    is_movement = (moves > CARRIED_OUT) & (moves > correlations(rows.actions, rows.states).diagonal())
    return np.flatnonzero(is_near & is_scaled & ~is_movement).tolist()


def carried_out(rows: Rows, movements: list[int]) -> list[tuple[int, int, float]]:
    """Returns each of `movements` that one state dimension follows within a step, that dimension, and its gain."""
    changes = rows.states[rows.stepping + 1] - rows.states[rows.stepping]
    found = []
    for at in movements:
        commands = rows.actions[rows.stepping, at]
        [agreement] = correlations(commands[:, None], changes, about_zero=True)
        if agreement.max() >= CARRIED_OUT:
            joint = int(agreement.argmax())
            moves = np.abs(commands) >= np.median(np.abs(commands[commands != 0]))
            found.append((at, joint, float(np.median(changes[moves, joint] / commands[moves]))))
    return found


def measure_kinds(dataset: Dataset, rows: Rows, space: Space, followed: dict[int, int]) -> list[Kind]:
    """Returns each action dimension's kind. The settings come first, then names and the format, then the motion."""
    settings = dataset.settings
    width = rows.actions.shape[1]
    if not all(0 <= at < width for at in settings.deltas or ()):
        raise ObjDreamError(f"data.deltas must count from 0 within an action, which has {width}")
    given = {
        at: own.kind for own in settings.dimensions if own.kind for at in select(own.action, space.names, "action")
    }
    gripper = dataset.conventions.gripper
    grippers = {at % width for at in (gripper.dimensions if gripper else ())}
    changes = rows.states[rows.stepping + 1] - rows.states[rows.stepping]
    moves = correlations(rows.actions[rows.stepping], changes).max(1)
    sets = correlations(rows.actions, rows.states[rows.later(1)]).max(1)
    ends = np.r_[rows.bounds[:-1], rows.bounds[1:] - 1]
    # A velocity is zero before and after a task. So are the joints of a simulated arm, but then most of them.
    is_parked = (rows.actions[ends] == 0).all(0) & ((rows.actions == 0).mean(0) >= RESTING) & rows.actions.any(0)
    is_parked &= width == 1 or 2 * (rows.actions[rows.bounds[:-1]] == 0).all(0).sum() <= width

    def kind(at: int, values: np.ndarray) -> Kind:
        named = named_kind(space.names[at])
        words = words_of(space.names[at])
        levels = np.unique(values).tolist()
        is_gripper = at in grippers or named == "gripper"
        is_switch = levels in SWITCHES or (
            len(levels) == 2 and (0 not in levels or (at == width - 1 and values[ends].any()))
        )
        is_signed = levels[0] < 0 < levels[-1]
        rests = np.mean(values == 0) >= RESTING
        if at in (settings.deltas or ()):
            return "delta"
        if named == "velocity":
            return named
        if settings.deltas is not None:
            return "gripper" if is_gripper or is_switch else "target"
        if named == "delta" or (is_libero(dataset.robot) and not is_gripper):
            return "delta"
        if is_gripper:
            return "delta" if is_signed and rests and moves[at] > max(MOVES, sets[at]) else "gripper"
        if at in followed and rests and not is_switch:  # the state may report the velocity that it was given
            joint = followed[at]
            if np.abs(changes[:, joint]).max(initial=0) > ABRUPT * np.ptp(rows.states[:, joint]) > 0:
                return "velocity" if is_signed else "unknown" if len(levels) <= 3 else "target"
        if at not in followed and moves[at] > max(MOVES, sets[at]) and levels[0] <= 0 <= levels[-1]:
            return "delta"
        if is_switch:
            return "gripper"
        if is_parked[at] and levels[-1] not in (1, 100, 255) and not words & POSITION_WORDS:
            return "unknown"
        if at in followed or at in space.rotations or len(levels) == 1:
            return "target"
        return "target" if sets[at] > FOLLOWING and len(levels) > 3 else "unknown"

    return [given.get(at) or kind(at, values) for at, values in enumerate(rows.actions.T)]
