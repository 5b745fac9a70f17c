"""Measuring the limits of the interlocks from the demonstrations.

Axes: T frames, V camera views, F image features, S state width.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from objdream.core.data.pauses import jitter
from objdream.core.data.rows import Rows, correlations
from objdream.vla.inference.interlocks import cameras
from objdream.vla.inference.interlocks.states import StateChecks, excess_motion
from objdream.vla.spec.interlock_limits import CameraLimits, InterlockLimits, StateLimits
from objdream.vla.spec.policy_spec import PolicySpec

RARE_COLOUR = 2e-5  # a colour in a smaller fraction of the pixels is left out of a camera's palette
BLANK_CONTRAST = 4  # a frame with no more contrast than this, out of 255, is blank
USUAL_BLANK_FRACTION = 0.1  # blank frames are normal for a camera if they are over this fraction of its frames
MIN_GRIPPER_CORRELATION = 0.5  # a state dimension shows a gripper if it correlates this well with its command
GRIPPER_BINS = 16
COMPARED_FRAMES = 256  # how many frames are compared at a time, to bound the memory


def calibrate(
    spec: PolicySpec, rows: Rows, pictures: Iterable[tuple[int, np.ndarray]], hidden: Sequence[np.ndarray] = ()
) -> InterlockLimits:
    """Returns the interlock limits for the demonstrations whose actions and states are in `rows`.

    `pictures` covers some of the episodes. It yields an episode's position in `rows`, and its frames as
    `cameras.subsample_frames` reduces them, uint8 [T, V, GRID, GRID, 3]. `hidden` has an array bool [calls, object
    slots] for each episode, which is true where the encoder does not see an object in a call.
    """
    checks = StateChecks(spec, None)
    states = rows.split(rows.states)
    counts = np.zeros((len(spec.cameras), cameras.COLOURS))
    frozen_travel = np.zeros(len(spec.cameras))
    identical_change = 0.0
    cells = []
    for position, grids in pictures:
        episode_states = states[position]
        cells.append(cameras.cell_colours(grids))
        for view in range(grids.shape[1]):
            counts[view] += np.bincount(cameras.colour_bins(grids[:, view]).ravel(), minlength=cameras.COLOURS)
            starts = _run_starts(grids[:, view])
            frozen_travel[view] = max(frozen_travel[view], checks.travel(episode_states[starts], episode_states).max())
        change = np.abs(cells[-1] - cells[-1][_run_starts(episode_states)])
        identical_change = max(identical_change, float(change.max()))
    slots = hidden[0].shape[1] if hidden else 0
    longest = [max(_longest_run(episode[:, slot]) for episode in hidden) for slot in range(slots)]
    return InterlockLimits(
        cameras=camera_limits(cells, counts, frozen_travel, spec.replan, spec.horizon),
        state=_state_limits(spec, rows, checks, identical_change),
        longest_hidden=[calls * spec.replan for calls in longest],
    )


def calibrate_on_frames(frames: Sequence[Sequence[np.ndarray]]) -> InterlockLimits:
    """Returns camera limits alone, from a few unrelated observations. Each observation has one frame per camera.

    Without observations, the limits are empty.
    """
    if not frames:
        return InterlockLimits()
    grids = np.array([[cameras.subsample_frames(view) for view in views] for views in frames])
    colours = cameras.colour_bins(grids).swapaxes(0, 1)
    counts = np.array([np.bincount(bins.ravel(), minlength=cameras.COLOURS) for bins in colours])
    return InterlockLimits(cameras=camera_limits([cameras.cell_colours(grids)], counts, np.zeros(len(counts)), 1, 1))


def camera_limits(
    cells: Sequence[np.ndarray], counts: np.ndarray, frozen_travel: np.ndarray, interval: int, horizon: int
) -> list[CameraLimits]:
    """Returns each camera's limits, from every episode's `cells` [T, V, F] and the histogram `counts` [V, colours].

    `interval` is the usual number of frames between two calls, and `horizon` is the largest. `frozen_travel` [V] is
    the furthest that the robot moved while each camera's frame stayed the same, as a fraction of a joint's range.
    """
    all_cells = np.concatenate(cells)
    features = cameras.normalise_brightness(all_cells)
    mean = features.mean(0)
    spread = features.std(0)

    def earlier(steps: int) -> np.ndarray:
        shifted = [episode[(np.arange(len(episode)) - steps).clip(0)] for episode in cells]
        return cameras.normalise_brightness(np.concatenate(shifted))

    change = np.abs(features - earlier(interval)).mean(0)
    parts = [slice(start, start + COMPARED_FRAMES) for start in range(0, len(features), COMPARED_FRAMES)]
    odd = np.max([cameras.odd_ratios(features[part], mean, spread).max(0) for part in parts], axis=0)
    sudden = np.zeros_like(odd)
    for before in map(earlier, {interval, (interval + horizon) // 2, horizon}):  # a caller may run whole chunks
        for part in parts:
            sudden = np.maximum(sudden, cameras.sudden_ratios(features[part], before[part], change).max(0))
    # A camera's first frames may be black. Such frames must not lower the limits, unless the camera often has them.
    contrast = cameras.contrast(all_cells)
    counted = (contrast > BLANK_CONTRAST) | ((contrast <= BLANK_CONTRAST).mean(0) > USUAL_BLANK_FRACTION)
    return [
        CameraLimits(
            mean=_rounded(mean[view]),
            spread=_rounded(spread[view]),
            change=_rounded(change[view]),
            palette=np.flatnonzero(counts[view] > RARE_COLOUR * counts[view].sum()).tolist(),
            darkest=float(all_cells[counted[:, view], view].mean(1).min()),
            flattest=float(contrast[counted[:, view], view].min()),
            odd_ratios=_rounded(odd[view]),
            sudden_ratios=_rounded(sudden[view]),
            frozen_travel=float(frozen_travel[view]),
        )
        for view in range(len(counts))
    ]


def _state_limits(spec: PolicySpec, rows: Rows, checks: StateChecks, identical_change: float) -> StateLimits:
    sensor_noise = jitter(rows.states, spec.motion.states)
    pushes = rows.actions @ checks.gains
    largest_push = np.zeros(len(sensor_noise))
    longest_rest = 0
    for states, episode_pushes in zip(rows.split(rows.states), rows.split(pushes), strict=True):
        rest_position = states[0]
        push = np.zeros(len(sensor_noise))
        resting = 0
        for state, sent in zip(states[1:], episode_pushes, strict=False):
            has_moved = np.abs(state - rest_position) > sensor_noise
            rest_position = np.where(has_moved, state, rest_position)
            push = np.where(has_moved, 0, push + sent)
            resting = 0 if has_moved.any() else resting + 1
            largest_push = np.maximum(largest_push, np.abs(push))
            longest_rest = max(longest_rest, resting)
    sizes = np.linalg.norm(spec.motion.states.nearest(rows.states), axis=1)
    identical = [int((np.arange(len(states)) - _run_starts(states)).max()) for states in rows.split(rows.states)]
    later = rows.later_indices(spec.replan)
    moved = rows.states[later] - rows.states
    sent_before = pushes.cumsum(0) - pushes
    excess = excess_motion(sent_before[later] - sent_before, moved)
    slack = sensor_noise + 1.5 * np.quantile(excess, 0.9, axis=0)
    uncommanded = checks.uncommanded_motion(excess, slack)
    return StateLimits(
        sizes=(float(sizes.min()), float(sizes.max())),
        jitter=sensor_noise.tolist(),
        travel=np.abs(moved).max(0).tolist(),
        slack=slack.tolist(),
        push=largest_push.tolist(),
        speed=float(np.quantile(checks.travel(rows.states, rows.states[rows.later_indices(1)]), 0.95)),
        longest_rest=longest_rest,
        longest_identical=max(identical),
        identical_change=identical_change,
        sustained=float(np.min([uncommanded, uncommanded[later], uncommanded[later[later]]], axis=0).max()),
        grippers=_grippers(rows, spec.motion.grippers),
    )


def _grippers(rows: Rows, grippers: list[int]) -> list[tuple[int, int, list[float], list[float]]]:
    """Returns, for each gripper that the state shows, a table from its measured opening to the usual command.

    A hold needs this table. A gripper that grasps an object is commanded further than it can close, so sending its
    measured opening as the command would drop the object.
    """
    found = []
    states = rows.states[rows.later_indices(1)]
    for dimension, agreement in zip(grippers, correlations(rows.actions[:, grippers], states), strict=True):
        if agreement.max() > MIN_GRIPPER_CORRELATION:
            shown = states[:, agreement.argmax()]
            bins = np.digitize(shown, np.linspace(shown.min(), shown.max(), GRIPPER_BINS + 1)[1:-1])
            parts = [bins == number for number in np.unique(bins)]
            commands = [float(np.quantile(rows.actions[part, dimension], 0.5, method="nearest")) for part in parts]
            openings = [float(np.median(shown[part])) for part in parts]
            found.append((dimension, int(agreement.argmax()), openings, commands))
    return found


def _run_starts(values: np.ndarray) -> np.ndarray:
    """Returns for each row of `values` [T, ...] the index at which its run of equal rows begins."""
    changed = (values[1:] != values[:-1]).any(tuple(range(1, values.ndim)))
    return np.maximum.accumulate(np.r_[0, changed * np.arange(1, len(values))])


def _longest_run(flags: np.ndarray) -> int:
    """Returns the length of the longest run of true values in `flags` [T]."""
    return int((flags * (np.arange(len(flags)) - _run_starts(flags) + 1)).max())


def _rounded(values: np.ndarray) -> list[float]:
    return values.astype(np.float64).round(4).tolist()
