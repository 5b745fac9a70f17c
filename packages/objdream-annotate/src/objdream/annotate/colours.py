"""Comparing pixels, for the tracker and for the quality score. All take uint8 [..., 3]."""

import numpy as np
from scipy import ndimage

LEVELS = 8  # steps in each channel of the colour cube
NOISE = 16  # of 255: a pixel that differs by no more has not changed


def changed(now: np.ndarray, then: np.ndarray) -> np.ndarray:
    over = np.maximum(now, then) - np.minimum(now, then) > NOISE
    return over[..., 0] | over[..., 1] | over[..., 2]


def cells(pixels: np.ndarray) -> np.ndarray:
    """The cell of the colour cube that each lies in."""
    return pixels // (256 // LEVELS) @ [LEVELS**2, LEVELS, 1]


def shares(pixels: np.ndarray) -> np.ndarray:
    """[LEVELS ** 3]: the share of the pixels in each cell."""
    return np.bincount(cells(pixels).ravel(), minlength=LEVELS**3) / (pixels.size // 3)


def palette(pixels: np.ndarray) -> np.ndarray:
    """bool [LEVELS ** 3]: an object's colours and their neighbours, less the background that its outline catches."""
    own = shares(pixels)
    return ndimage.maximum_filter((own >= min(0.02, own.max())).reshape(LEVELS, LEVELS, LEVELS), 3).ravel()
