"""Finds the rows in which the robot waits, or has finished its task."""

import numpy as np

from objdream.core.data.dataset import Dataset
from objdream.core.data.kinds import RESTING_FRACTION
from objdream.core.data.motion import Motion
from objdream.core.data.rows import Rows
from objdream.core.data.space import Space

MOVEMENT = 0.01  # A change below this fraction of a dimension's range is jitter.
JITTER_STEPS = 6  # Jitter reaches up to this many times a dimension's mean change from row to row.
DRIFT = 0.05  # A joystick at rest may give this fraction of the largest delta or velocity.
SHORTEST_IDLE_S = 0.3
MIN_IDLE_ROWS = 3


def jitter(values: np.ndarray, space: Space) -> np.ndarray:
    """Returns the largest change [D] in each dimension of `values` [T, D] that counts as noise and not as motion.

    A gripper's small range is not mistaken for noise, because a gripper seldom changes.
    """
    ranges = np.ptp(values, axis=0)
    reach = JITTER_STEPS * np.abs(np.diff(values, axis=0, append=values[-1:])).mean(0)
    return reach.clip(MOVEMENT * ranges, MOVEMENT * space.typical_ranges(ranges))


def idle_frames(dataset: Dataset, pause_s: float, motion: Motion | None = None) -> list[np.ndarray]:
    """Returns a bool mask [T] for each episode of the initial wait, and of later pauses longer than `pause_s`.

    The initial wait counts if it lasts at least 0.3 s and 3 rows. A standstill after the last motion does not count.
    Training skips these rows, because a policy that learnt them would wait too, with no clock to end the wait.
    """
    motion = motion or Motion.measure(dataset)
    rows = motion.rows(dataset)
    action_jitter = jitter(rows.actions, motion.actions)
    state_jitter = jitter(rows.states, motion.states)
    driving = _driving(rows, motion)

    def still_rows(start: int, end: int) -> int:
        """Counts the rows from `start` in which nothing moves.

        The search window doubles, to keep long episodes fast.
        """
        length = 4
        while True:
            window = slice(start, min(start + length + 1, end))
            actions = rows.actions[window]
            states = rows.states[window]
            moving = (np.abs(actions - actions[0]) > action_jitter).any(1) | driving[window]
            moving[:-1] |= (np.abs(states[1:] - states[0]) > state_jitter).any(1)
            if moving[:-1].any() or len(moving) <= length:
                return int(moving.argmax()) if moving.any() else len(moving)
            length *= 2

    idle = np.zeros(len(driving), bool)
    pause = max(MIN_IDLE_ROWS, pause_s * dataset.fps + 1)
    span = int(pause) - 1  # A pause can start only at a row whose state is the same this many rows later.
    for first, last in zip(rows.bounds[:-1].tolist(), rows.bounds[1:].tolist(), strict=True):
        end = first + still_rows(first, last)
        idle[first:end] = end - first >= max(MIN_IDLE_ROWS, SHORTEST_IDLE_S * dataset.fps)
        if pause < last - first:
            states = rows.states[first:last]
            alike = (np.abs(states[span:] - states[:-span]) <= state_jitter).all(1)
            for start in (first + np.flatnonzero(alike)).tolist():
                if start >= end and (length := still_rows(start, last)) >= pause:
                    end = start + length
                    idle[start:end] = end < last  # Standing still at the end of an episode is correct.
    return rows.split(idle)


def finished_rows(rows: Rows, motion: Motion, min_rows: int) -> np.ndarray:
    """Returns a bool mask [frames] of each episode's final standstill, and at least its last `min_rows` rows."""
    lasts = rows.bounds[rows.episodes + 1] - 1
    moving = _driving(rows, motion)
    for values, space in (rows.actions, motion.actions), (rows.states, motion.states):
        moving |= (np.abs(values - values[lasts]) > jitter(values, space)).any(1)
    moves_left = np.concatenate([np.flip(np.flip(flags).cumsum()) for flags in rows.split(moving)])
    return (moves_left == 0) | (lasts - np.arange(len(lasts)) < min_rows)


def _driving(rows: Rows, motion: Motion) -> np.ndarray:
    """Returns a bool mask [frames] of the rows that command a delta or a velocity.

    A mobile base at a steady speed changes neither its command nor its reported speed, but it is not idle.
    """
    may_drive = (np.array(motion.kinds) == "unknown") & ((rows.actions == 0).mean(0) >= RESTING_FRACTION)
    speeds = np.abs(rows.actions) * (motion.is_movement | may_drive)
    return (speeds > np.maximum(DRIFT * speeds.max(0), jitter(rows.actions, motion.actions))).any(1)
