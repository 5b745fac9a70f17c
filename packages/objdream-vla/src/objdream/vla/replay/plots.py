"""A joint's recorded and predicted actions over time, as SVG paths of a bounded size."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from objdream.vla.replay.findings import Trace

WIDTH = 999
HEIGHT = 299
MOST_POINTS = 240  # of one line in one plot
MOST_CHUNKS = 60
LEAST_SPAN = 0.1  # of a joint's range, so that the noise of one at rest does not fill its plot


class Plot(NamedTuple):
    """The `d` of two SVG paths, in a box of `WIDTH` by `HEIGHT`."""

    recorded: str
    predicted: str


class JointPlots(NamedTuple):
    """A plot for each trace. They share the vertical axis."""

    low: float
    high: float
    plots: list[Plot]


def plot_joint(traces: Sequence[Trace], joint: int, span: float) -> JointPlots:
    """`joint` is an action dimension, and `span` is its usual range."""
    lines = [trace.recorded for trace in traces] + [chunk.actions for trace in traces for chunk in trace.chunks]
    values = np.concatenate([line[:, joint] for line in lines]).astype(np.float64)
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    margin = max(0.0, (LEAST_SPAN * span or 1.0) - (high - low)) / 2
    limits = float(low - margin), float(high + margin)
    return JointPlots(*limits, [_plot(trace, joint, limits) for trace in traces])


def _plot(trace: Trace, joint: int, limits: tuple[float, float]) -> Plot:
    length = len(trace.recorded)
    chunks = trace.chunks[:: -(-len(trace.chunks) // MOST_CHUNKS)]
    predicted = [
        _path(chunk.frames, chunk.actions[:, joint], length, limits, MOST_POINTS // len(chunks)) for chunk in chunks
    ]
    return Plot(_path(np.arange(length), trace.recorded[:, joint], length, limits, MOST_POINTS), "".join(predicted))


def _path(frames: np.ndarray, values: np.ndarray, length: int, limits: tuple[float, float], most: int) -> str:
    """Returns a line through at most `most` of the `values` [K] at `frames` [K], in an episode of `length` frames."""
    is_finite = np.isfinite(values)
    if not is_finite.any():
        return ""
    low, high = limits
    xs = WIDTH * frames[is_finite] / max(1, length - 1)
    ys = HEIGHT * (high - values[is_finite]) / (high - low)
    points = [f"{xs[at]:.0f} {ys[at]:.0f}" for at in _extremes(ys, most)]
    return f"M{' '.join(points)}h0"  # the step of no length draws a lone point as a dot


def _extremes(values: np.ndarray, most: int) -> list[int]:
    """Returns the positions of both ends and of each stretch's lowest and highest value, so that no spike is lost."""
    if len(values) <= most:
        return list(range(len(values)))
    kept = {0, len(values) - 1}
    for stretch in np.array_split(np.arange(len(values)), most // 2 - 1):
        kept |= {stretch[values[stretch].argmin()], stretch[values[stretch].argmax()]}
    return sorted(kept)
