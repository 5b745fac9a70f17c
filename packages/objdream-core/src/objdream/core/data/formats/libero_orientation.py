"""Infers the orientation of LIBERO's stored images from how the hand moves in them.

In every scene, the external camera faces the robot from above. In an upright image, the hand therefore moves right as
its y grows, and moves down as it descends or comes nearer.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from objdream.core.config.schema import Orientation
from objdream.core.data.dataset import Episode
from objdream.core.errors import ObjDreamError

EPISODES = 4  # This many episodes are sampled.
MOMENTS = 12  # This many pairs of consecutive frames are sampled from each episode.
MIN_MOMENTS = 16
CHANGED_LEVELS = 30  # A pixel has changed if a colour channel differs by more than this.
MIN_CHANGED_FRACTION = 0.001
SMALLEST_SPREAD_M = 0.02
SURE_CORRELATION = 0.6
# The image's right and down directions, in the robot's x, y and z.
RIGHT_AND_DOWN = np.array([[0, 1, 0], [0.6, 0, -0.8]])
_BY_FLIPS: dict[tuple[bool, ...], Orientation] = {
    (False, False): "upright",
    (False, True): "upside_down",
    (True, False): "mirrored",
    (True, True): "rotated",
}


def infer_orientation(episodes: Sequence[Episode], camera: str) -> Orientation | None:
    """Returns the orientation of the stored images, or None if that is unclear.

    It is clear only if the position of the changing pixels correlates strongly with the hand's on both image axes.
    """
    chosen = np.unique(np.linspace(0, len(episodes) - 1, EPISODES, dtype=int))
    moments = np.concatenate([_moments(episodes[position], camera) for position in chosen])
    if len(moments) < MIN_MOMENTS:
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
    """Returns the message that asks the user to set `data.orientation`."""
    return (
        f"{path} is LIBERO, whose copies are stored either {assumed} or mirrored, and its pictures do not show which: "
        f"see whether `objdream inspect` shows them upright, with labels that read forwards, then add --set "
        f"data.orientation={assumed} if so, or --set data.orientation=mirrored if not"
    )


def _moments(episode: Episode, camera: str) -> np.ndarray:
    """Returns the hand's and the changed pixels' positions at N sampled times, as [N, 4] with zero-mean columns.

    The columns are the hand's position to the right and downwards, then the mean x and y of the pixels that changed.
    """
    found = []
    if len(episode) >= 2 * MOMENTS and camera in episode.sources:
        starts = np.linspace(0, len(episode) - 2, MOMENTS, dtype=int).tolist()
        try:
            frames = list(episode.sources[camera].pick([row for start in starts for row in (start, start + 1)]))
        except ObjDreamError:
            return np.empty((0, 4))  # `check_dataset` reports the fault later.
        for row, before, after in zip(starts, frames[::2], frames[1::2], strict=True):
            ys, xs = np.nonzero(np.abs(after.astype(np.int16) - before).max(2) > CHANGED_LEVELS)
            if len(xs) > MIN_CHANGED_FRACTION * before[..., 0].size:
                found.append([*RIGHT_AND_DOWN @ episode.states[row, :3], xs.mean(), ys.mean()])
    return np.array(found) - np.mean(found, axis=0) if found else np.empty((0, 4))
