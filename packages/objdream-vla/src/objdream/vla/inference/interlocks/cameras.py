"""Detecting a camera that is blank, frozen or wired wrongly, from a few thousand of its pixels.

A wiring fault is a camera that is in BGR, flipped, or swapped with another. It is reported only if undoing it makes
the frame far more like the training frames, or like the previous frame. A new table or different lighting is
therefore not a fault.

Axes: V camera views, F features (the 3 colour channels of 8 x 8 cells), W wiring faults (first those in
`WIRING_FAULTS`, and then a swap with each camera).
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from objdream.vla.inference.interlocks.reasons import InterlockFault, Reason
from objdream.vla.spec.interlock_limits import CameraLimits

GRID = 48  # the checks read GRID x GRID pixels of a frame
CELLS = 8  # and average those into CELLS x CELLS cells
COLOURS = 16**3  # the size of the colour histogram, which has 16 levels for each channel
BLANK_FRACTION = 0.2  # a frame is blank below this fraction of the lowest brightness or contrast in training
NOISE = 0.03  # how much a cell changes in a static scene, as a fraction of the frame's brightness
# The lowest ratios at which a wiring fault is reported: for `odd_ratios`, for BGR, and for `sudden_ratios`.
ODD_RATIO = 3.0
BGR_RATIO = 25.0
SUDDEN_RATIO = 1.5
MARGIN = 1.3  # a limit is this multiple of the largest value in the demonstrations
MIN_TRAVEL = 0.03  # a motion under this fraction of a joint's range might not show in a frame

# Maps each fault's description to its reason and to the axes of [H, W, 3] that it reverses.
WIRING_FAULTS: dict[str, tuple[Reason, tuple[int, ...]]] = {
    "is in BGR and not RGB": ("camera_bgr", (2,)),
    "is upside down": ("camera_flipped", (0,)),
    "is mirrored": ("camera_flipped", (1,)),
    "is turned by 180 degrees": ("camera_flipped", (0, 1)),
}
_FEATURES = np.arange(CELLS * CELLS * 3).reshape(CELLS, CELLS, 3)
_UNDOING = np.stack([np.flip(_FEATURES, axes).ravel() for _, axes in WIRING_FAULTS.values()])
_AVERAGING = np.full(_FEATURES.size, 1 / _FEATURES.size, np.float32)  # a matrix product is faster than `mean`
_FIRST_CELL = _FEATURES.ravel() % 3
_POOLING = np.eye(CELLS, dtype=np.float32).repeat(GRID // CELLS, axis=1) * CELLS / GRID
_POOLING_COLOURS = np.kron(_POOLING, np.eye(3, dtype=np.float32)).T
_AS_BGR = np.arange(COLOURS).reshape(16, 16, 16).T.ravel()


class FrameSummary(NamedTuple):
    """The reduced form of one call's frames, on which the camera checks work."""

    grids: np.ndarray  # uint8 [V, GRID, GRID, 3]: evenly spaced pixels
    cells: np.ndarray  # [V, F]: the mean colour of each cell, from 0 to 255


def summarise(frames: Sequence[np.ndarray]) -> FrameSummary:
    """Reduces one uint8 [H, W, 3] frame of each camera to the pixels and cells that the checks use."""
    grids = np.array([subsample_frames(frame) for frame in frames])
    return FrameSummary(grids, cell_colours(grids))


def subsample_frames(frames: np.ndarray) -> np.ndarray:
    """Returns evenly spaced pixels, uint8 [..., GRID, GRID, 3], of `frames` [..., H, W, 3]."""
    return frames.take(_centres(frames.shape[-3]), axis=-3).take(_centres(frames.shape[-2]), axis=-2)


@lru_cache(32)
def _centres(side: int) -> np.ndarray:
    return ((np.arange(GRID) + 0.5) * side / GRID).astype(int)


def cell_colours(grids: np.ndarray) -> np.ndarray:
    """Returns the mean colour of each cell [..., F], from `grids` [..., GRID, GRID, 3]."""
    rows = grids.reshape(*grids.shape[:-2], -1).astype(np.float32)
    return (_POOLING @ rows @ _POOLING_COLOURS).reshape(*grids.shape[:-3], -1)


def colour_bins(grids: np.ndarray) -> np.ndarray:
    """Returns the colour histogram bin [..., pixels] of every fifth pixel of `grids` [..., GRID, GRID, 3]."""
    levels = grids.reshape(*grids.shape[:-3], -1, 3)[..., ::5, :] >> 4
    return 256 * levels[..., 0].astype(np.uint16) + 16 * levels[..., 1] + levels[..., 2]


def normalise_brightness(cells: np.ndarray) -> np.ndarray:
    """Divides `cells` [..., F] by the mean brightness of their frame."""
    return cells / (cells @ _AVERAGING + 1)[..., None]


def contrast(cells: np.ndarray) -> np.ndarray:
    """Returns each frame's contrast: the largest colour difference of any of `cells` [..., F] from the first."""
    return np.abs(cells - cells.take(_FIRST_CELL, -1)).max(-1)


def odd_ratios(features: np.ndarray, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Returns the evidence [..., V, W] for each wiring fault, from comparing the frames with the training frames.

    The evidence is a ratio: a frame's squared distance from its camera's training mean, divided by that distance with
    the fault undone. A ratio far above 1 suggests the fault. `features` [..., V, F] are cell colours from
    `normalise_brightness`. `mean` and `spread` [V, F] are their mean and standard deviation in training.
    """
    scale = 1 / (spread + NOISE)
    undone = np.square((features.take(_UNDOING, -1) - mean[:, None]) * scale[:, None]) @ _AVERAGING
    to_cameras = np.square((features[..., None, :] - mean) * scale) @ _AVERAGING
    return _ratios(undone, to_cameras, 0)


def sudden_ratios(features: np.ndarray, before: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Returns the evidence [..., V, W] for each wiring fault, from comparing the frames with an earlier call's.

    The evidence is a ratio: a frame's distance from the earlier frame, divided by that distance with the fault undone.
    A ratio far above 1 suggests that the fault has just begun. `features` and `before` [..., V, F] are the present and
    the earlier cell colours, from `normalise_brightness`.

    `change` [V, F] is the usual change between two calls. Cells that seldom change have the most weight.
    """
    weights = 1 / (change[:, None] + NOISE)
    undone = (np.abs(features.take(_UNDOING, -1) - before[..., None, :]) * weights) @ _AVERAGING
    to_cameras = (np.abs(features[..., None, :] - before[..., None, :, :]) * weights) @ _AVERAGING
    # A change that is no larger than the usual one is never a fault.
    return _ratios(undone, to_cameras, (change[:, None] * weights) @ _AVERAGING)


def _ratios(undone: np.ndarray, to_cameras: np.ndarray, floor: np.ndarray | float) -> np.ndarray:
    """Returns ratios [..., V, W]: each frame's distance from its reference, over that distance with a fault undone.

    `undone` [..., V, len(WIRING_FAULTS)] has the distances with each fault undone. `to_cameras` [..., V, V] has the
    distances from every frame to every camera's reference. A distance under `floor` counts as `floor`.
    """
    as_given = to_cameras.diagonal(axis1=-2, axis2=-1)[..., None]
    return (as_given + NOISE) / (np.maximum(np.concatenate([undone, to_cameras], axis=-1), floor) + NOISE)


class CameraChecks:
    """The checks of a policy's cameras. They keep no history: `CameraTracker` does that for each episode."""

    def __init__(self, names: Sequence[str], limits: Sequence[CameraLimits]) -> None:
        """Sets up the checks of the cameras that are listed in `names`, each with its entry of `limits`.

        If `limits` is empty, the checks detect only a frame of one colour and a frozen frame.
        """
        self.names = names
        self.limits = limits
        self.darkest = BLANK_FRACTION * np.array([camera.darkest for camera in limits] or 0)
        self.flattest = BLANK_FRACTION * np.array([camera.flattest for camera in limits] or 1)
        self.frozen_travel = MIN_TRAVEL + MARGIN * np.array([camera.frozen_travel for camera in limits] or 0)
        if not limits:
            return
        self.mean = np.array([camera.mean for camera in limits], np.float32)
        self.spread = np.array([camera.spread for camera in limits], np.float32)
        self.change = np.array([camera.change for camera in limits], np.float32)
        self.max_odd_ratios = np.maximum(ODD_RATIO, MARGIN * np.array([camera.odd_ratios for camera in limits]))
        self.max_odd_ratios[:, 0] = BGR_RATIO
        # A ratio over 1 in training shows a nearly symmetric view. Such a view can reach far higher ratios by chance,
        # so the ratio is squared.
        largest_sudden = np.array([camera.sudden_ratios for camera in limits])
        self.max_sudden_ratios = SUDDEN_RATIO * largest_sudden.clip(min=1) ** 2
        is_new = np.array([~np.isin(np.arange(COLOURS), camera.palette) for camera in limits])
        # bool [2, V * COLOURS]: whether training lacked a colour, read as RGB and as BGR.
        self.is_new_colour = np.stack([is_new, is_new[:, _AS_BGR]]).reshape(2, -1)
        self.palette_offsets = COLOURS * np.arange(len(limits))[:, None]

    def check_blank(self, now: FrameSummary) -> InterlockFault | None:
        """Returns a fault if a frame has under `BLANK_FRACTION` of the lowest brightness or contrast in training."""
        is_blank = (now.cells @ _AVERAGING < self.darkest) | (contrast(now.cells) < self.flattest)
        if not is_blank.any():
            return None
        return InterlockFault("camera_blank", f"{self.names[is_blank.argmax()]} is black or shows nothing")

    def check_frozen(self, travel: np.ndarray) -> InterlockFault | None:
        """Returns a fault if the robot has moved during one unchanged frame clearly further than it did in training.

        `travel` [V] is the robot's motion since each camera's frame last changed, as a fraction of a joint's range.
        """
        is_frozen = travel > self.frozen_travel
        if not is_frozen.any():
            return None
        camera = self.names[is_frozen.argmax()]
        return InterlockFault("camera_frozen", f"{camera} keeps showing the same picture while the robot moves")

    def check_wiring(self, now: FrameSummary, before: FrameSummary | None) -> InterlockFault | None:
        """Returns a fault if a camera is in BGR, flipped or swapped. `before` is from the last call without a fault.

        Without limits, the result is always None.
        """
        if not self.limits:
            return None
        features = normalise_brightness(now.cells)
        odd = odd_ratios(features, self.mean, self.spread)
        # BGR is judged by counting unknown colours, because a new table could have the old one's colour with red and
        # blue swapped. Only in a real BGR frame does the swap make all the colours known.
        colours = colour_bins(now.grids) + self.palette_offsets
        as_given, as_bgr = self.is_new_colour.take(colours, 1).sum(2) + 0.002 * colours.shape[1]
        odd[:, 0] = as_given / as_bgr
        evidence = odd / self.max_odd_ratios
        if before:
            sudden = sudden_ratios(features, normalise_brightness(before.cells), self.change)
            evidence = np.maximum(evidence, sudden / self.max_sudden_ratios)
        view, fault = divmod(int(evidence.argmax()), evidence.shape[1])
        if evidence[view, fault] <= 1:
            return None
        if fault >= len(WIRING_FAULTS):
            other = self.names[fault - len(WIRING_FAULTS)]
            return InterlockFault(
                "camera_swapped", f"{self.names[view]} shows the view of {other}: cameras are swapped"
            )
        description, (reason, _) = list(WIRING_FAULTS.items())[fault]
        return InterlockFault(reason, f"{self.names[view]} {description}")
