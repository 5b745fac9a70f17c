"""Pixel and colour comparisons for the tracker and the quality score. Every function takes uint8 pixels [..., 3]."""

import numpy as np

LEVELS = 8  # A colour histogram has this many bins along each of its three channels.
NOISE = 16  # A pixel has not changed unless a channel differs by more than this, out of 255.


def changed(current: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Returns a bool mask [...] of the pixels that differ by more than `NOISE` in any channel."""
    differs = np.maximum(current, earlier) - np.minimum(current, earlier) > NOISE
    return differs[..., 0] | differs[..., 1] | differs[..., 2]


def colour_bins(pixels: np.ndarray) -> np.ndarray:
    """Returns the index of each pixel's bin in the colour histogram."""
    return pixels // (256 // LEVELS) @ [LEVELS**2, LEVELS, 1]


def colour_histogram(pixels: np.ndarray) -> np.ndarray:
    """Returns the colour histogram [LEVELS ** 3], which holds the fraction of the pixels in each colour bin."""
    return np.bincount(colour_bins(pixels).ravel(), minlength=LEVELS**3) / (pixels.size // 3)
