"""Smooths an action chunk by penalising its second differences (Whittaker, 1923).

The weight of that penalty is called the stiffness. Axes: B batch, H action horizon, A action width.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

STIFFNESSES = (1, 4, 16, 64, 256, 1024)
# The most that smoothing may change a demonstrated action whose usual range is 2: in the mean, and the 99th percentile.
MEAN_CHANGE = 0.01
LARGE_CHANGE = 0.06


def measure_stiffness(chunks: np.ndarray, grippers: Sequence[int]) -> list[float]:
    """Returns for each dimension the strongest smoothing that hardly changes the normalised `chunks` [B, H, A].

    The mean change must be at most `MEAN_CHANGE`, and its 99th percentile at most `LARGE_CHANGE`. A dimension for which
    none of the `STIFFNESSES` passes gets 0, which means no smoothing, and so do the `grippers`.
    """
    stiffness = np.zeros(chunks.shape[2])
    for candidate in STIFFNESSES if len(chunks) else ():
        changes = np.abs(_smoother(chunks.shape[1], 0, candidate) @ chunks - chunks)
        harmless = (changes.mean((0, 1)) <= MEAN_CHANGE) & (np.quantile(changes, 0.99, axis=(0, 1)) <= LARGE_CHANGE)
        stiffness[harmless] = candidate
    stiffness[list(grippers)] = 0
    return stiffness.tolist()


def smooth(chunk: np.ndarray, stiffness: Sequence[float], fixed: int = 0) -> np.ndarray:
    """Returns `chunk` [..., H, A] smoothed. The first `fixed` actions are kept, and the rest continue them."""
    smoothed = chunk.astype(np.float64)
    for value in set(stiffness) - {0}:
        dimensions = np.equal(stiffness, value)
        smoothed[..., dimensions] = _smoother(chunk.shape[-2], fixed, value) @ smoothed[..., dimensions]
    return smoothed


@lru_cache(256)
def _smoother(horizon: int, fixed: int, stiffness: float) -> np.ndarray:
    """Returns the matrix [H, H] that minimises the squared change plus `stiffness` times the squared curvature."""
    curvature = np.diff(np.eye(horizon), 2, axis=0)
    penalty = stiffness * curvature.T @ curvature
    penalty[:fixed] = 0
    return np.linalg.inv(np.eye(horizon) + penalty)
