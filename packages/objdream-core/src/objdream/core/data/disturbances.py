"""Finding the steps in which a robot did not do as it was told: it slipped, was pushed, or was taken over."""

from collections.abc import Sequence

import numpy as np

from objdream.core.data.rows import Rows, correlations

PREDICTABLE = 5  # a state dimension counts if a disturbance is so many times the usual error of a linear model
DISTURBANCE = 0.5  # of the largest usual change in one step
SMALLEST_DISTURBANCE = 0.05  # of the range of a state dimension. Less may be a sensor that updates late
MOST_EPISODES = 2 / 3  # what happens in more of them than this, such as a contact, is part of the task
WHITE = 0.2  # the most that noise may correlate from one step to the next. Lag and contact correlate far more


def actuation_noise(rows: Rows, gains: Sequence[tuple[int, int, float]], usable: np.ndarray) -> np.ndarray:
    """Returns float32 [frames, A]: by how much each movement in `gains` was overshot, where `usable`, bool [frames].

    It is zero but in dimensions whose errors are mere noise, as when that is injected to show how to correct errors.
    """
    noise = np.zeros_like(rows.actions)
    own = rows.stepping[usable[rows.stepping]]
    for at, joint, gain in gains:
        errors = (rows.states[own + 1, joint] - rows.states[own, joint]) / gain - rows.actions[own, at]
        if correlations(errors[1:, None], errors[:-1, None], about_zero=True).item() < WHITE:
            noise[own, at] = errors
    return noise


def disturbed_steps(rows: Rows, moving: np.ndarray) -> np.ndarray:
    """Returns bool [frames]: the rows after which the state changed in a way that their action does not explain.

    Only the rows that are `moving`, bool [frames], are looked at.
    """
    states = rows.states.astype(np.float64)
    disturbed = np.zeros(len(states), bool)
    own = rows.stepping[moving[rows.stepping]]
    earlier = np.maximum(own - 1, rows.bounds[rows.episodes[own]])
    causes = np.column_stack([rows.actions[own], states[own], states[earlier], np.ones(len(own))])
    if len(own) < 4 * causes.shape[1]:
        return disturbed
    changes = states[own + 1] - states[own]
    errors = np.abs(changes - causes @ np.linalg.lstsq(causes, changes, rcond=None)[0])
    limits = DISTURBANCE * np.quantile(np.abs(changes), 0.99, axis=0)
    limits = np.maximum(limits, SMALLEST_DISTURBANCE * np.ptp(states, axis=0))
    predictable = PREDICTABLE * np.median(errors, axis=0) < limits
    for wrong in (errors > limits).T[predictable]:
        if len(np.unique(rows.episodes[own[wrong]])) <= MOST_EPISODES * (len(rows.bounds) - 1):
            disturbed[own[wrong]] = True
    return disturbed
