"""Finding the rows in which a robot waits, or has finished."""

import numpy as np

from objdream.core.data.dataset import Dataset
from objdream.core.data.kinds import RESTING
from objdream.core.data.motion import Motion
from objdream.core.data.rows import Rows
from objdream.core.data.space import Space

MOVEMENT = 0.01  # of a dimension's range: less is jitter
JITTER_STEPS = 6  # how far jitter reaches, in its mean change from row to row
DRIFT = 0.05  # of the largest delta or velocity: a joystick at rest may give so much
SHORTEST_IDLE_S = 0.3
FEWEST_IDLE_ROWS = 3


def jitter(values: np.ndarray, space: Space) -> np.ndarray:
    """Returns [D]: the change that is no movement. A gripper's small range is not jitter, since it seldom changes."""
    ranges = np.ptp(values, axis=0)
    restless = JITTER_STEPS * np.abs(np.diff(values, axis=0, append=values[-1:])).mean(0)
    return restless.clip(MOVEMENT * ranges, MOVEMENT * space.typical_ranges(ranges))


def idle_frames(dataset: Dataset, pause_s: float, motion: Motion | None = None) -> list[np.ndarray]:
    """Returns bool [T] for each episode: the wait before the robot first moves, and later ones of over `pause_s`.

    A policy that learnt those would wait too, and with no clock it could not tell for how long.
    """
    motion = motion or Motion.measure(dataset)
    rows = motion.rows(dataset)
    for_actions = jitter(rows.actions, motion.actions)
    for_states = jitter(rows.states, motion.states)
    driving = _driving(rows, motion)

    def stillness(start: int, end: int) -> int:
        """For how many rows from `start` nothing moves. The window doubles, so that a long episode costs no more."""
        length = 4
        while True:
            window = slice(start, min(start + length + 1, end))
            actions = rows.actions[window]
            states = rows.states[window]
            moving = (np.abs(actions - actions[0]) > for_actions).any(1) | driving[window]
            moving[:-1] |= (np.abs(states[1:] - states[0]) > for_states).any(1)
            if moving[:-1].any() or len(moving) <= length:
                return int(moving.argmax()) if moving.any() else len(moving)
            length *= 2

    idle = np.zeros(len(driving), bool)
    pause = max(FEWEST_IDLE_ROWS, pause_s * dataset.fps + 1)
    span = int(pause) - 1  # only a row that is like the one so much later can start a pause
    for first, last in zip(rows.bounds[:-1].tolist(), rows.bounds[1:].tolist(), strict=True):
        end = first + stillness(first, last)
        idle[first:end] = end - first >= max(FEWEST_IDLE_ROWS, SHORTEST_IDLE_S * dataset.fps)
        if pause < last - first:
            states = rows.states[first:last]
            alike = (np.abs(states[span:] - states[:-span]) <= for_states).all(1)
            for start in (first + np.flatnonzero(alike)).tolist():
                if start >= end and (length := stillness(start, last)) >= pause:
                    end = start + length
                    idle[start:end] = end < last  # at its end, standing still is what a robot should do
    return rows.split(idle)


def finished_rows(rows: Rows, motion: Motion, least: int) -> np.ndarray:
    """Returns bool [frames]: each episode's last rows, at `least` so many, and all in which it stands still."""
    lasts = rows.bounds[rows.episodes + 1] - 1
    moving = _driving(rows, motion)
    for values, space in (rows.actions, motion.actions), (rows.states, motion.states):
        moving |= (np.abs(values - values[lasts]) > jitter(values, space)).any(1)
    moves_left = np.concatenate([np.flip(np.flip(own).cumsum()) for own in rows.split(moving)])
    return (moves_left == 0) | (lasts - np.arange(len(lasts)) < least)


def _driving(rows: Rows, motion: Motion) -> np.ndarray:
    """Returns bool [frames]. A base at a steady speed changes neither its command nor the speed that it reports."""
    may_drive = (np.array(motion.kinds) == "unknown") & ((rows.actions == 0).mean(0) >= RESTING)
    speeds = np.abs(rows.actions) * (motion.is_movement | may_drive)
    return (speeds > np.maximum(DRIFT * speeds.max(0), jitter(rows.actions, motion.actions))).any(1)
