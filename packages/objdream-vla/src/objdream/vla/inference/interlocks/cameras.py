"""Noticing a camera that is blank, frozen or wired wrongly, from a few thousand of its pixels.

A fault of wiring is named only if undoing it makes the picture far more like training's, or like the last one. So a
new table or another light is no fault. Axes: V views, F features (3 colours of 8 x 8 cells), W faults of wiring.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from objdream.vla.inference.interlocks.reasons import Interlock, Reason
from objdream.vla.spec.interlock_limits import CameraLimits

GRID = 48
CELLS = 8
COLOURS = 16**3
DIMMEST = 0.2  # of the least brightness or contrast in training. A picture with less is blank
NOISE = 0.03  # of a picture's brightness: a cell differs by so much with nothing changed
# The least ratios that name a fault, and the margin over the highest that sound training pictures had.
ODD_RATIO = 3.0
BGR_RATIO = 25.0
SUDDEN_RATIO = 1.5
MARGIN = 1.3
LEAST_TRAVEL = 0.03  # of a joint's range: a smaller movement may not show in a picture

FAULTS: dict[str, tuple[Reason, tuple[int, ...]]] = {
    "is in BGR and not RGB": ("camera_bgr", (2,)),
    "is upside down": ("camera_flipped", (0,)),
    "is mirrored": ("camera_flipped", (1,)),
    "is turned by 180 degrees": ("camera_flipped", (0, 1)),
}
_FEATURES = np.arange(CELLS * CELLS * 3).reshape(CELLS, CELLS, 3)
_UNDOING = np.stack([np.flip(_FEATURES, axes).ravel() for _, axes in FAULTS.values()])
_AVERAGING = np.full(_FEATURES.size, 1 / _FEATURES.size, np.float32)  # a product is far quicker than a mean
_FIRST_CELL = _FEATURES.ravel() % 3
_POOLING = np.eye(CELLS, dtype=np.float32).repeat(GRID // CELLS, axis=1) * CELLS / GRID
_POOLING_COLOURS = np.kron(_POOLING, np.eye(3, dtype=np.float32)).T
_AS_BGR = np.arange(COLOURS).reshape(16, 16, 16).T.ravel()


class Glance(NamedTuple):
    """What the checks keep of the pictures of one call."""

    grids: np.ndarray  # uint8 [V, GRID, GRID, 3]
    cells: np.ndarray  # [V, F], in levels of 255


def sample(frames: np.ndarray) -> np.ndarray:
    """Returns uint8 [..., GRID, GRID, 3] of `frames` [..., H, W, 3]."""
    return frames.take(_centres(frames.shape[-3]), axis=-3).take(_centres(frames.shape[-2]), axis=-2)


@lru_cache(32)
def _centres(side: int) -> np.ndarray:
    return ((np.arange(GRID) + 0.5) * side / GRID).astype(int)


def cells_of(grids: np.ndarray) -> np.ndarray:
    """Returns the mean colours [..., F] of `grids` [..., GRID, GRID, 3]."""
    rows = grids.reshape(*grids.shape[:-2], -1).astype(np.float32)
    return (_POOLING @ rows @ _POOLING_COLOURS).reshape(*grids.shape[:-3], -1)


def colours_of(grids: np.ndarray) -> np.ndarray:
    """Returns the number [..., pixels] of each pixel's colour, for a fifth of the pixels."""
    levels = grids.reshape(*grids.shape[:-3], -1, 3)[..., ::5, :] >> 4
    return 256 * levels[..., 0].astype(np.uint16) + 16 * levels[..., 1] + levels[..., 2]


def relative(cells: np.ndarray) -> np.ndarray:
    return cells / (cells @ _AVERAGING + 1)[..., None]


def contrast(cells: np.ndarray) -> np.ndarray:
    """Returns [...]: how far `cells` [..., F] are from all having one colour."""
    return np.abs(cells - cells.take(_FIRST_CELL, -1)).max(-1)


def odd_ratios(features: np.ndarray, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Returns [..., V, W]: how much nearer to training `features` [..., V, F] come with each fault undone."""
    scale = 1 / (spread + NOISE)
    own = np.square((features.take(_UNDOING, -1) - mean[:, None]) * scale[:, None]) @ _AVERAGING
    others = np.square((features[..., None, :] - mean) * scale) @ _AVERAGING
    return _ratios(own, others, 0)


def sudden_ratios(features: np.ndarray, before: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Returns the same for their distance from those `before`. Cells that seldom change count most."""
    weights = 1 / (change[:, None] + NOISE)
    own = (np.abs(features.take(_UNDOING, -1) - before[..., None, :]) * weights) @ _AVERAGING
    others = (np.abs(features[..., None, :] - before[..., None, :, :]) * weights) @ _AVERAGING
    # A change that is no larger than the usual one is no fault, whatever it looks like.
    return _ratios(own, others, (change[:, None] * weights) @ _AVERAGING)


def _ratios(own: np.ndarray, others: np.ndarray, least: np.ndarray | float) -> np.ndarray:
    """Takes distances [..., V, len(FAULTS)] with a fault undone, and [..., V, V] from each camera's pictures."""
    as_given = others.diagonal(axis1=-2, axis2=-1)[..., None]
    return (as_given + NOISE) / (np.maximum(np.concatenate([own, others], axis=-1), least) + NOISE)


class CameraChecks:
    def __init__(self, names: Sequence[str], limits: Sequence[CameraLimits]) -> None:
        """Without `limits`, only a picture of one colour and a frozen one are noticed."""
        self.names = names
        self.limits = limits
        self.darkest = DIMMEST * np.array([camera.darkest for camera in limits] or 0)
        self.flattest = DIMMEST * np.array([camera.flattest for camera in limits] or 1)
        self.frozen_travel = LEAST_TRAVEL + MARGIN * np.array([camera.frozen_travel for camera in limits] or 0)
        if not limits:
            return
        self.mean = np.array([camera.mean for camera in limits], np.float32)
        self.spread = np.array([camera.spread for camera in limits], np.float32)
        self.change = np.array([camera.change for camera in limits], np.float32)
        self.odd = np.maximum(ODD_RATIO, MARGIN * np.array([camera.odd_ratios for camera in limits]))
        self.odd[:, 0] = BGR_RATIO
        # A view that ever looked more like its own mirror image is nearly symmetric, and can look far more so.
        self.sudden = SUDDEN_RATIO * np.array([camera.sudden_ratios for camera in limits]).clip(min=1) ** 2
        is_new = np.array([~np.isin(np.arange(COLOURS), camera.palette) for camera in limits])
        self.is_new_colour = np.stack([is_new, is_new[:, _AS_BGR]]).reshape(2, -1)  # as given and as BGR, by camera
        self.first_colours = COLOURS * np.arange(len(limits))[:, None]

    def blank(self, now: Glance) -> Interlock | None:
        is_blank = (now.cells @ _AVERAGING < self.darkest) | (contrast(now.cells) < self.flattest)
        if not is_blank.any():
            return None
        return Interlock("camera_blank", f"{self.names[is_blank.argmax()]} is black or shows nothing")

    def frozen(self, travel: np.ndarray) -> Interlock | None:
        """`travel` [V] is how far the robot has moved since each picture last changed."""
        is_frozen = travel > self.frozen_travel
        if not is_frozen.any():
            return None
        return Interlock("camera_frozen", f"{self.names[is_frozen.argmax()]} shows one picture while the robot moves")

    def wiring(self, now: Glance, before: Glance | None) -> Interlock | None:
        """`before` is the last call that had no fault."""
        if not self.limits:
            return None
        features = relative(now.cells)
        odd = odd_ratios(features, self.mean, self.spread)
        # Another table can have the swapped colour of the old one. Only in BGR are all colours known once swapped.
        colours = colours_of(now.grids) + self.first_colours
        as_given, as_bgr = self.is_new_colour.take(colours, 1).sum(2) + 0.002 * colours.shape[1]
        odd[:, 0] = as_given / as_bgr
        evidence = odd / self.odd
        if before:
            evidence = np.maximum(evidence, sudden_ratios(features, relative(before.cells), self.change) / self.sudden)
        view, fault = divmod(int(evidence.argmax()), evidence.shape[1])
        if evidence[view, fault] <= 1:
            return None
        if fault >= len(FAULTS):
            other = self.names[fault - len(FAULTS)]
            return Interlock("camera_swapped", f"{self.names[view]} shows the view of {other}: cameras are swapped")
        words, (reason, _) = list(FAULTS.items())[fault]
        return Interlock(reason, f"{self.names[view]} {words}")
