"""Plots a joint's recorded and predicted actions over time, as SVG paths of a bounded size."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from objdream.vla.replay.findings import Trace

WIDTH = 999
HEIGHT = 299
MAX_POINTS = 240  # for one line in one plot
MAX_CHUNKS = 60
# The vertical axis spans at least this fraction of a joint's range, so that noise at rest does not fill the plot.
MIN_SPAN = 0.1


class Plot(NamedTuple):
    """The `d` attributes of two SVG paths, in a box of `WIDTH` by `HEIGHT`."""

    recorded: str
    predicted: str


class JointPlots(NamedTuple):
    """One joint's plots, one for each trace. All have the vertical axis from `low` to `high`."""

    low: float
    high: float
    plots: list[Plot]


def plot_joint(traces: Sequence[Trace], joint: int, span: float) -> JointPlots:
    """Plots the action dimension `joint` in every trace. `span` is that dimension's usual range."""
    lines = [trace.recorded for trace in traces] + [chunk.actions for trace in traces for chunk in trace.chunks]
    values = np.concatenate([line[:, joint] for line in lines]).astype(np.float64)
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    margin = max(0.0, (MIN_SPAN * span or 1.0) - (high - low)) / 2
    limits = float(low - margin), float(high + margin)
    return JointPlots(*limits, [_plot(trace, joint, limits) for trace in traces])


def _plot(trace: Trace, joint: int, limits: tuple[float, float]) -> Plot:
    length = len(trace.recorded)
    chunks = trace.chunks[:: -(-len(trace.chunks) // MAX_CHUNKS)]
    predicted = [
        _path(chunk.frames, chunk.actions[:, joint], length, limits, MAX_POINTS // len(chunks)) for chunk in chunks
    ]
    return Plot(_path(np.arange(length), trace.recorded[:, joint], length, limits, MAX_POINTS), "".join(predicted))


def _path(frames: np.ndarray, values: np.ndarray, length: int, limits: tuple[float, float], max_points: int) -> str:
    """Returns a line through up to `max_points` of the `values` [K] at `frames` [K], in `length` frames."""
    is_finite = np.isfinite(values)
    if not is_finite.any():
        return ""
    low, high = limits
    xs = WIDTH * frames[is_finite] / max(1, length - 1)
    ys = HEIGHT * (high - values[is_finite]) / (high - low)
    points = [f"{xs[index]:.0f} {ys[index]:.0f}" for index in _extremes(ys, max_points)]
    return f"M{' '.join(points)}h0"  # the step of no length draws a lone point as a dot


def _extremes(values: np.ndarray, max_points: int) -> list[int]:
    """Returns the positions of both ends and of each stretch's lowest and highest value, so that no spike is lost."""
    if len(values) <= max_points:
        return list(range(len(values)))
    kept = {0, len(values) - 1}
    for stretch in np.array_split(np.arange(len(values)), max_points // 2 - 1):
        kept |= {stretch[values[stretch].argmin()], stretch[values[stretch].argmax()]}
    return sorted(kept)
