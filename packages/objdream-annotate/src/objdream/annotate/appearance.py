"""Tells which colours of a mask do not belong to its object, for the tracker and the quality score.

Colours are compared by ratio, so a grey forearm differs from a black hand more than a shadow does from a white plate.
"""

import numpy as np
from scipy import ndimage

from objdream.annotate.shape import bounding_slices

BLACK = 16  # This is added to each channel before its logarithm is taken, because the darkest pixels are mostly noise.
STEP = 0.2  # The width of a histogram bin, as a logarithm.
BINS = 15  # The number of bins along each axis: brightness, red over green, and blue over green.
TOLERANCE = (7, 3, 3)  # Colours within a block of this many bins are alike. Shade changes the brightness most.
ALLOWANCE = 1.3  # An object that turns may show this many times as much of a colour as it did at first.
MAX_PIXELS = 1024  # A larger mask is sampled.
LIGHT_GRID = 16  # The light is measured in about this many rows and columns of a frame.


class Appearance:
    """How much of each colour an object had in the frame of its box."""

    def __init__(self, frame: np.ndarray, mask: np.ndarray) -> None:
        """Takes the object's colours from `frame`, uint8 [H, W, 3], under `mask`, bool [H, W], which is not empty."""
        self.pixels = _inner_pixels(frame, mask)
        self.area = np.count_nonzero(mask)
        self.light = _light(frame)
        self.shares = _shares(_bins(self.pixels))

    def foreign_fraction(self, frame: np.ndarray, mask: np.ndarray) -> float:
        """Returns the fraction of `mask` that the object's colours do not explain."""
        excess, bins = self._excess(frame, mask)
        return float(excess[bins].mean())

    def foreign_pixels(self, frame: np.ndarray, mask: np.ndarray, window: tuple[slice, slice]) -> np.ndarray:
        """Returns a bool mask of the pixels in `window` that have one of the unexplained colours of `mask`."""
        excess, _ = self._excess(frame, mask)
        return excess[_bins(frame[window])] > 0.5

    def _excess(self, frame: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the unexplained fraction of each colour in `mask` [BINS ** 3], and the bins of its pixels [K]."""
        bins = _bins(_inner_pixels(frame, mask))
        # The light or the camera's exposure may have changed since the first frame.
        relit = (self.pixels * np.median(_light(frame) / self.light, axis=0)).clip(0, 255)
        # When an object is partly covered, the rest of it may have only one of its colours.
        allowed = ALLOWANCE * np.maximum(self.shares, _shares(_bins(relit))) * max(1, self.area / mask.sum())
        shares = _shares(bins)
        return (shares - allowed).clip(0) / np.maximum(shares, 1 / MAX_PIXELS), bins


def _inner_pixels(frame: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns a sample [K, 3] of the pixels under `mask`, without its outline, which is partly background."""
    box = bounding_slices(mask)
    inner = ndimage.binary_erosion(mask[box])
    is_thin = inner.sum() < 0.2 * mask[box].sum()
    pixels = frame[box][mask[box] if is_thin else inner]
    return pixels[:: 1 + len(pixels) // MAX_PIXELS]


def _light(frame: np.ndarray) -> np.ndarray:
    """Returns the colours [K, 3] of a grid of pixels, each plus one."""
    step = 1 + min(frame.shape[:2]) // LIGHT_GRID
    return frame[::step, ::step].reshape(-1, 3) + 1.0


def _bins(pixels: np.ndarray) -> np.ndarray:
    """Returns the histogram bin [...] of each pixel [..., 3]."""
    red, green, blue = np.moveaxis(np.log1p(pixels.astype(np.float32) / BLACK) / STEP, -1, 0)
    coordinates = np.stack([(red + green + blue) / 3, red - green + BINS / 2, blue - green + BINS / 2])
    return np.ravel_multi_index(tuple(coordinates.astype(int)), (BINS,) * 3, mode="clip")


def _shares(bins: np.ndarray) -> np.ndarray:
    """Returns for each bin [BINS ** 3] the fraction of the pixels, given by their `bins` [K], whose colour is alike."""
    histogram = np.bincount(bins, minlength=BINS**3).reshape((BINS,) * 3) / len(bins)
    return ndimage.uniform_filter(histogram, TOLERANCE, mode="constant").ravel() * np.prod(TOLERANCE)
