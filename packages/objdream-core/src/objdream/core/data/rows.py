"""A dataset's actions and states as training takes them: without glitches, and with the idle rows marked."""

import numpy as np

from objdream.core.data.dataset import Dataset, Episode

MOVEMENT = 0.01  # of a dimension's range: less is jitter
JITTER_STEPS = 6  # how far jitter reaches, in its mean change from row to row
SHORTEST_IDLE_S, FEWEST_IDLE_ROWS = 0.3, 3
FOLLOWING = 0.9  # the correlation from which a state dimension counts as following an action dimension
GLITCH_SPREADS = 10  # how far outside a dimension's usual values a glitch lies, in widths of those
GLITCH_ROWS, GLITCH_SHARE = 2, 0.001  # it is also brief, and rare: a gripper's one pulse an episode is none


def typical_ranges(ranges: np.ndarray) -> np.ndarray:
    """The range of a joint that is never used is that of its jitter, so a typical joint's stands in."""
    return np.maximum(ranges, np.median(ranges[ranges > 0]) if ranges.any() else 0)


def _jitter(values: np.ndarray) -> np.ndarray:
    """[D]: the change that is no movement. A gripper's small range is not jitter, since it seldom changes."""
    ranges, restless = (
        np.ptp(values, axis=0),
        JITTER_STEPS * np.abs(np.diff(values, axis=0, append=values[-1:])).mean(0),
    )
    return restless.clip(MOVEMENT * ranges, MOVEMENT * typical_ranges(ranges))


def idle_frames(dataset: Dataset, pause_s: float) -> list[np.ndarray]:
    """bool [T] for each episode: the wait before the robot first moves, and later ones of over `pause_s`.

    A policy that learnt those would wait too, and with no clock it could not tell for how long.
    """
    for_actions, for_states = map(_jitter, all_rows(dataset))

    def stillness(episode: Episode, start: int) -> int:
        """For how many rows from `start` nothing moves. The window doubles, so that a long episode costs no more."""
        length = 4
        while True:
            actions, states = (each[start : start + length + 1] for each in (episode.actions, episode.states))
            moving = (np.abs(actions - actions[0]) > for_actions).any(1)
            moving[:-1] |= (np.abs(states[1:] - states[0]) > for_states).any(1)
            if moving[:-1].any() or len(moving) <= length:
                return int(moving.argmax()) if moving.any() else len(moving)
            length *= 2

    idle, pause = [], max(FEWEST_IDLE_ROWS, pause_s * dataset.fps + 1)
    for episode in dataset:
        own, end = np.zeros(len(episode), bool), stillness(episode, 0)
        own[:end] = end >= max(FEWEST_IDLE_ROWS, SHORTEST_IDLE_S * dataset.fps)
        if pause < len(episode):
            span = int(pause) - 1  # only a row that is like the one so much later can start a pause
            alike = (np.abs(episode.states[span:] - episode.states[:-span]) <= for_states).all(1)
            for start in np.flatnonzero(alike).tolist():
                if start >= end and (length := stillness(episode, start)) >= pause:
                    end = start + length
                    own[start:end] = end < len(episode)  # at its end, standing still is what a robot should do
        idle.append(own)
    return idle


def all_rows(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Actions [frames, A] and states [frames, S], episode after episode, to train on and to take statistics from.

    A glitch takes the nearest usual value. It would otherwise set the scale, and the limits that a robot is held to.
    """
    actions, states = (
        np.where(glitches(values), values.clip(*_usual(values)), values) for values in stored_rows(dataset)
    )
    return actions, states


def stored_rows(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate([each.actions for each in dataset]), np.concatenate([each.states for each in dataset])


def _usual(values: np.ndarray) -> np.ndarray:
    """[2, D]: the 1st and 99th percentiles, and in a short dataset further in."""
    tail = min(0.1, max(0.01, (GLITCH_ROWS + 1) / len(values)))
    return np.quantile(values, [tail, 1 - tail], axis=0).astype(values.dtype)


def glitches(values: np.ndarray) -> np.ndarray:
    """bool [frames, D]."""
    low, high = _usual(values)
    wild = (np.maximum(values - high, low - values) > GLITCH_SPREADS * (high - low)) & (high > low)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(wild, ((0, GLITCH_ROWS), (0, 0))), GLITCH_ROWS + 1, 0)
    return wild & ~windows.all(-1).any(0) & (wild.sum(0) <= max(GLITCH_ROWS, GLITCH_SHARE * len(values)))


def gripper_dimensions(dataset: Dataset) -> set[int]:
    """Of the action, as far as the format, the settings or the names say."""
    gripper, width = dataset.conventions.gripper, dataset[0].actions.shape[1]
    named = {at for at, name in enumerate(dataset.action_names) if "gripper" in name.casefold()}
    return named | {each % width for each in (gripper.dimensions if gripper else ())}


def followed_states(dataset: Dataset) -> dict[int, int]:
    """For each action dimension that is the target of a joint, the state dimension of that joint. Not for grippers."""
    actions, states = (values.astype(np.float64) for values in all_rows(dataset))
    grippers = gripper_dimensions(dataset)
    followed = {}
    for at, action in enumerate(actions.T):
        if at in grippers or len(np.unique(action)) <= 2:
            continue
        # The same units and motion. A constant offset, as a leader arm has, does no harm.
        spreads = (states - action[:, None]).var(0) / action.var()
        best = at if at < len(spreads) and spreads[at] < 2 * (1 - FOLLOWING) else int(spreads.argmin())
        if spreads[best] < 2 * (1 - FOLLOWING):
            followed[at] = best
    return followed
