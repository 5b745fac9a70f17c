"""Tells how LIBERO's stored pictures lie, from how the hand moves in them.

Every scene's external camera faces the robot from above, so the hand goes right as its y grows, and down as it sinks
or comes nearer.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from objdream.core.config.schema import Orientation
from objdream.core.data.dataset import Episode
from objdream.core.errors import ObjDreamError

EPISODES = 4
MOMENTS = 12
FEWEST_MOMENTS = 16
CHANGED_LEVELS = 30
SMALLEST_SPREAD_M = 0.02
SURE_CORRELATION = 0.6
RIGHT_AND_DOWN = np.array([[0, 1, 0], [0.6, 0, -0.8]])
_BY_FLIPS: dict[tuple[bool, ...], Orientation] = {
    (False, False): "upright",
    (False, True): "upside_down",
    (True, False): "mirrored",
    (True, True): "rotated",
}


def shown_orientation(episodes: Sequence[Episode], camera: str) -> Orientation | None:
    """Returns None unless the pictures follow the hand clearly, both across and down."""
    chosen = np.unique(np.linspace(0, len(episodes) - 1, EPISODES, dtype=int))
    moments = np.concatenate([_moments(episodes[position], camera) for position in chosen])
    if len(moments) < FEWEST_MOMENTS:
        return None
    hand = moments[:, :2]
    change = moments[:, 2:]
    if hand.std(0).min() < SMALLEST_SPREAD_M or not change.std(0).all():
        return None
    correlations = (hand * change).mean(0) / (hand.std(0) * change.std(0))
    if np.abs(correlations).min() < SURE_CORRELATION:
        return None
    return _BY_FLIPS[tuple((correlations < 0).tolist())]


def orientation_doubt(path: Path, assumed: Orientation) -> str:
    return (
        f"{path} is LIBERO, whose copies are stored either {assumed} or mirrored, and its pictures do not show which: "
        f"see whether `objdream inspect` shows them upright, with labels that read forwards, then --set "
        f"data.orientation={assumed} if so and data.orientation=mirrored if not"
    )


def _moments(episode: Episode, camera: str) -> np.ndarray:
    """Returns [N, 4] about their means: how far right and down the hand is, and the same of what changes in view."""
    found = []
    if len(episode) >= 2 * MOMENTS and camera in episode.sources:
        starts = np.linspace(0, len(episode) - 2, MOMENTS, dtype=int).tolist()
        try:
            frames = list(episode.sources[camera].pick([row for start in starts for row in (start, start + 1)]))
        except ObjDreamError:
            return np.empty((0, 4))  # `checked` names the fault
        for row, before, after in zip(starts, frames[::2], frames[1::2], strict=True):
            ys, xs = np.nonzero(np.abs(after.astype(np.int16) - before).max(2) > CHANGED_LEVELS)
            if len(xs) > before[..., 0].size / 1000:
                found.append([*RIGHT_AND_DOWN @ episode.states[row, :3], xs.mean(), ys.mean()])
    return np.array(found) - np.mean(found, axis=0) if found else np.empty((0, 4))
