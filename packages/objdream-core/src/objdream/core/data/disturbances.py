"""Finds the steps in which the robot did not follow its command, because it slipped, was pushed or was taken over."""

from collections.abc import Sequence

import numpy as np

from objdream.core.data.rows import Rows, correlations

PREDICTABLE = 5  # A state dimension is checked only if its limit is this many times the linear model's median error.
DISTURBANCE = 0.5  # An error is a disturbance if it exceeds this fraction of the largest usual change in one step.
SMALLEST_DISTURBANCE = 0.05  # An error below this fraction of the dimension's range may only be a late sensor.
MIN_ROWS_PER_COEFFICIENT = 4  # With fewer rows, the linear model is not fitted.
MAX_EPISODE_FRACTION = 2 / 3  # An event in more of the episodes than this, such as a contact, is part of the task.
MAX_NOISE_CORRELATION = 0.2  # Errors from lag or contact correlate far more than this from step to step.


def actuation_noise(rows: Rows, gains: Sequence[tuple[int, int, float]], usable: np.ndarray) -> np.ndarray:
    """Returns the robot's overshoot of each commanded delta or velocity, as float32 [frames, A] in action units.

    `gains` is `Motion.gains`, which lists the action dimensions to measure and the state's response to each.
    An undershoot has the opposite sign, and every value that is not measured is zero.
    Only the rows marked in `usable`, bool [frames], are measured. A dimension stays zero unless its errors are white
    noise, as when noise was injected to demonstrate corrections.
    """
    noise = np.zeros_like(rows.actions)
    steps = rows.transitions[usable[rows.transitions]]
    for index, joint, gain in gains:
        errors = (rows.states[steps + 1, joint] - rows.states[steps, joint]) / gain - rows.actions[steps, index]
        if correlations(errors[1:, None], errors[:-1, None], about_zero=True).item() < MAX_NOISE_CORRELATION:
            noise[steps, index] = errors
    return noise


def disturbed_steps(rows: Rows, moving: np.ndarray) -> np.ndarray:
    """Returns a bool mask [frames] of the rows after which the state changed in a way the action does not explain.

    A linear model predicts each change from the action and the last two states. Only the rows marked in `moving`, bool
    [frames], are examined. Nothing is marked if there are too few rows to fit the model. A dimension is ignored if the
    model predicts it poorly, or if its large errors occur in over two thirds of the episodes.
    """
    states = rows.states.astype(np.float64)
    disturbed = np.zeros(len(states), bool)
    steps = rows.transitions[moving[rows.transitions]]
    earlier = np.maximum(steps - 1, rows.bounds[rows.episodes[steps]])
    inputs = np.column_stack([rows.actions[steps], states[steps], states[earlier], np.ones(len(steps))])
    if len(steps) < MIN_ROWS_PER_COEFFICIENT * inputs.shape[1]:
        return disturbed
    changes = states[steps + 1] - states[steps]
    errors = np.abs(changes - inputs @ np.linalg.lstsq(inputs, changes, rcond=None)[0])
    limits = DISTURBANCE * np.quantile(np.abs(changes), 0.99, axis=0)
    limits = np.maximum(limits, SMALLEST_DISTURBANCE * np.ptp(states, axis=0))
    predictable = PREDICTABLE * np.median(errors, axis=0) < limits
    for wrong in (errors > limits).T[predictable]:
        if len(np.unique(rows.episodes[steps[wrong]])) <= MAX_EPISODE_FRACTION * (len(rows.bounds) - 1):
            disturbed[steps[wrong]] = True
    return disturbed
