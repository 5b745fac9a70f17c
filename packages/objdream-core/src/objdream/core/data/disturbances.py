"""Finding the steps in which a robot did not do as it was told: it slipped, was pushed, or was taken over."""

from collections.abc import Sequence

import numpy as np

from objdream.core.data.dataset import Dataset
from objdream.core.data.rows import all_rows

PREDICTABLE = 5  # a state dimension counts if a disturbance is so many times the usual error of a linear model
DISTURBANCE = 0.5  # of the largest usual change in one step
SMALLEST_DISTURBANCE = 0.05  # of the range of a state dimension. Less may be a sensor that updates late
MOST_EPISODES = 2 / 3  # what happens in more of them than this, such as a contact, is part of the task
CARRIED_OUT = 0.8  # the correlation from which a delta counts as carried out within its own step
WHITE = 0.2  # the most that noise may correlate from one step to the next. Lag and contact correlate far more


def carried_out(dataset: Dataset, deltas: Sequence[int]) -> dict[int, tuple[int, float]]:
    """Returns for each of `deltas` that one state dimension follows within a step: that dimension, and its gain."""
    actions, states = all_rows(dataset)
    rows = np.setdiff1d(np.arange(len(actions)), np.cumsum(list(map(len, dataset))) - 1)
    changes = states[rows + 1] - states[rows]
    found = {}
    for at in deltas:
        commands = actions[rows, at]
        correlations = _correlations(commands, changes)
        if correlations.max() >= CARRIED_OUT:
            joint = int(correlations.argmax())
            moves = np.abs(commands) >= np.median(np.abs(commands[commands != 0]))
            found[at] = joint, float(np.median(changes[moves, joint] / commands[moves]))
    return found


def actuation_noise(dataset: Dataset, deltas: Sequence[int], usable: np.ndarray) -> np.ndarray:
    """Returns float32 [frames, A]: by how much each of the `deltas` was overshot, in the `usable` rows, bool [frames].

    It is zero but in dimensions whose errors are mere noise, as when that is injected to show how to correct errors.
    """
    actions, states = all_rows(dataset)
    noise = np.zeros_like(actions)
    usable = usable.copy()
    usable[np.cumsum(list(map(len, dataset))) - 1] = False
    rows = np.flatnonzero(usable)
    for at, (joint, gain) in carried_out(dataset, deltas).items():
        errors = (states[rows + 1, joint] - states[rows, joint]) / gain - actions[rows, at]
        if _correlations(errors[1:], errors[:-1, None])[0] < WHITE:
            noise[rows, at] = errors
    return noise


def _correlations(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns the size [D] of the correlation about zero between `values` [T] and each of `others` [T, D]."""
    return np.abs(values @ others) / np.maximum(np.linalg.norm(values) * np.linalg.norm(others, axis=0), 1e-12)


def disturbed_steps(dataset: Dataset, moving: np.ndarray) -> np.ndarray:
    """Returns bool [frames]: the rows after which the state changed in a way that their action does not explain.

    Only the rows that are `moving`, bool [frames], are looked at.
    """
    actions, states = (values.astype(np.float64) for values in all_rows(dataset))
    episodes = np.repeat(np.arange(len(dataset)), list(map(len, dataset)))
    disturbed = np.zeros(len(states), bool)
    rows = np.flatnonzero((episodes[1:] == episodes[:-1]) & moving[:-1])
    earlier = np.where(episodes[rows - 1] == episodes[rows], np.maximum(rows - 1, 0), rows)
    causes = np.column_stack([actions[rows], states[rows], states[earlier], np.ones(len(rows))])
    if len(rows) < 4 * causes.shape[1]:
        return disturbed
    changes = states[rows + 1] - states[rows]
    errors = np.abs(changes - causes @ np.linalg.lstsq(causes, changes, rcond=None)[0])
    limits = DISTURBANCE * np.quantile(np.abs(changes), 0.99, axis=0)
    limits = np.maximum(limits, SMALLEST_DISTURBANCE * np.ptp(states, axis=0))
    predictable = PREDICTABLE * np.median(errors, axis=0) < limits
    for wrong in (errors > limits).T[predictable]:
        if len(np.unique(episodes[rows[wrong]])) <= MOST_EPISODES * len(dataset):
            disturbed[rows[wrong]] = True
    return disturbed
