"""Measuring from the demonstrations what the interlocks allow. Axes: T rows, V views, F features, S state width."""

from collections.abc import Iterable, Sequence

import numpy as np

from objdream.core.data.pauses import jitter
from objdream.core.data.rows import Rows, correlations
from objdream.vla.inference.interlocks import cameras
from objdream.vla.inference.interlocks.states import StateChecks, beyond
from objdream.vla.spec.interlock_limits import CameraLimits, InterlockLimits, StateLimits
from objdream.vla.spec.policy_spec import PolicySpec

RARE_COLOUR = 2e-5  # of the pixels
DEAD_CONTRAST = 4  # levels of 255
USUAL_SIGHT = 0.1  # of the frames
SHOWS_GRIPPER = 0.5  # the least correlation between a gripper's command and a state dimension
GRIPPER_BINS = 16
COMPARED_FRAMES = 256  # at a time


def calibrate(
    spec: PolicySpec, rows: Rows, pictures: Iterable[tuple[int, np.ndarray]], hidden: Sequence[np.ndarray] = ()
) -> InterlockLimits:
    """`pictures` has, for some of the episodes of `rows`, the position and the grids uint8 [T, V, GRID, GRID, 3].

    `hidden` has for each episode bool [calls, object slots]: where the encoder misses an object at each replanning.
    """
    checks = StateChecks(spec, None)
    states = rows.split(rows.states)
    counts = np.zeros((len(spec.cameras), cameras.COLOURS))
    frozen_travel = np.zeros(len(spec.cameras))
    identical_change = 0.0
    cells = []
    for position, grids in pictures:
        own = states[position]
        cells.append(cameras.cells_of(grids))
        for view in range(grids.shape[1]):
            counts[view] += np.bincount(cameras.colours_of(grids[:, view]).ravel(), minlength=cameras.COLOURS)
            starts = _run_starts(grids[:, view])
            frozen_travel[view] = max(frozen_travel[view], checks.travel(own[starts], own).max())
        identical_change = max(identical_change, float(np.abs(cells[-1] - cells[-1][_run_starts(own)]).max()))
    longest = [max(_longest_run(own[:, slot]) for own in hidden) for slot in range(hidden[0].shape[1] if hidden else 0)]
    return InterlockLimits(
        cameras=camera_limits(cells, counts, frozen_travel, spec.replan, spec.horizon),
        state=_state_limits(spec, rows, checks, identical_change),
        longest_hidden=[calls * spec.replan for calls in longest],
    )


def calibrate_on_frames(frames: Sequence[Sequence[np.ndarray]]) -> InterlockLimits:
    """Returns what single moments tell of the cameras, from each one's views."""
    if not frames:
        return InterlockLimits()
    grids = np.array([[cameras.sample(view) for view in views] for views in frames])
    colours = cameras.colours_of(grids).swapaxes(0, 1)
    counts = np.array([np.bincount(own.ravel(), minlength=cameras.COLOURS) for own in colours])
    return InterlockLimits(cameras=camera_limits([cameras.cells_of(grids)], counts, np.zeros(len(counts)), 1, 1))


def camera_limits(
    cells: Sequence[np.ndarray], counts: np.ndarray, frozen_travel: np.ndarray, interval: int, horizon: int
) -> list[CameraLimits]:
    """Takes each episode's `cells` [T, V, F], and the `counts` [V, colours] of pixels."""
    every = np.concatenate(cells)
    features = cameras.relative(every)
    mean = features.mean(0)
    spread = features.std(0)

    def earlier(steps: int) -> np.ndarray:
        return cameras.relative(np.concatenate([own[(np.arange(len(own)) - steps).clip(0)] for own in cells]))

    change = np.abs(features - earlier(interval)).mean(0)
    parts = [slice(start, start + COMPARED_FRAMES) for start in range(0, len(features), COMPARED_FRAMES)]
    odd = np.max([cameras.odd_ratios(features[part], mean, spread).max(0) for part in parts], axis=0)
    sudden = np.zeros_like(odd)
    for before in map(earlier, {interval, (interval + horizon) // 2, horizon}):  # a caller may run whole chunks
        for part in parts:
            sudden = np.maximum(sudden, cameras.sudden_ratios(features[part], before[part], change).max(0))
    # A camera's first frames may be black. That must not make black pass, unless it is a usual sight.
    contrast = cameras.contrast(every)
    counted = (contrast > DEAD_CONTRAST) | ((contrast <= DEAD_CONTRAST).mean(0) > USUAL_SIGHT)
    return [
        CameraLimits(
            mean=_rounded(mean[view]),
            spread=_rounded(spread[view]),
            change=_rounded(change[view]),
            palette=np.flatnonzero(counts[view] > RARE_COLOUR * counts[view].sum()).tolist(),
            darkest=float(every[counted[:, view], view].mean(1).min()),
            flattest=float(contrast[counted[:, view], view].min()),
            odd_ratios=_rounded(odd[view]),
            sudden_ratios=_rounded(sudden[view]),
            frozen_travel=float(frozen_travel[view]),
        )
        for view in range(len(counts))
    ]


def _state_limits(spec: PolicySpec, rows: Rows, checks: StateChecks, identical_change: float) -> StateLimits:
    still = jitter(rows.states, spec.motion.states)
    pushes = rows.actions @ checks.gains
    largest_push = np.zeros(len(still))
    longest_rest = 0
    for states, own in zip(rows.split(rows.states), rows.split(pushes), strict=True):
        rested_at = states[0]
        push = np.zeros(len(still))
        resting = 0
        for state, sent in zip(states[1:], own, strict=False):
            has_moved = np.abs(state - rested_at) > still
            rested_at = np.where(has_moved, state, rested_at)
            push = np.where(has_moved, 0, push + sent)
            resting = 0 if has_moved.any() else resting + 1
            largest_push = np.maximum(largest_push, np.abs(push))
            longest_rest = max(longest_rest, resting)
    sizes = np.linalg.norm(spec.motion.states.nearest(rows.states), axis=1)
    identical = [int((np.arange(len(own)) - _run_starts(own)).max()) for own in rows.split(rows.states)]
    later = rows.later(spec.replan)
    moved = rows.states[later] - rows.states
    sent_before = pushes.cumsum(0) - pushes
    excess = beyond(sent_before[later] - sent_before, moved)
    slack = still + 1.5 * np.quantile(excess, 0.9, axis=0)
    unasked = checks.unasked(excess, slack)
    return StateLimits(
        sizes=(float(sizes.min()), float(sizes.max())),
        jitter=still.tolist(),
        travel=np.abs(moved).max(0).tolist(),
        slack=slack.tolist(),
        push=largest_push.tolist(),
        speed=float(np.quantile(checks.travel(rows.states, rows.states[rows.later(1)]), 0.95)),
        longest_rest=longest_rest,
        longest_identical=max(identical),
        identical_change=identical_change,
        sustained=float(np.min([unasked, unasked[later], unasked[later[later]]], axis=0).max()),
        grippers=_grippers(rows, spec.motion.grippers),
    )


def _grippers(rows: Rows, grippers: list[int]) -> list[tuple[int, int, list[float], list[float]]]:
    """A gripper that holds something is commanded further than it has closed, so its state is no command to repeat."""
    found = []
    states = rows.states[rows.later(1)]
    for at, agreement in zip(grippers, correlations(rows.actions[:, grippers], states), strict=True):
        if agreement.max() > SHOWS_GRIPPER:
            shown = states[:, agreement.argmax()]
            bins = np.digitize(shown, np.linspace(shown.min(), shown.max(), GRIPPER_BINS + 1)[1:-1])
            parts = [bins == number for number in np.unique(bins)]
            commands = [float(np.quantile(rows.actions[part, at], 0.5, method="nearest")) for part in parts]
            found.append((at, int(agreement.argmax()), [float(np.median(shown[part])) for part in parts], commands))
    return found


def _run_starts(values: np.ndarray) -> np.ndarray:
    """Returns for each of `values` [T, ...] the first row of the run of equal ones that it is in."""
    changed = (values[1:] != values[:-1]).any(tuple(range(1, values.ndim)))
    return np.maximum.accumulate(np.r_[0, changed * np.arange(1, len(values))])


def _longest_run(flags: np.ndarray) -> int:
    return int((flags * (np.arange(len(flags)) - _run_starts(flags) + 1)).max())


def _rounded(values: np.ndarray) -> list[float]:
    return values.astype(np.float64).round(4).tolist()
