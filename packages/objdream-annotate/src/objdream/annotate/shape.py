"""Measures how far a gripper's mask has stretched, which shows that it has spread up an arm of any colour."""

from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

GRID = 96  # A larger mask is sampled down to at most this many pixels on a side.


class Shape(NamedTuple):
    """The size of a mask in pixels, which does not change when the mask turns in the picture."""

    length: float
    """The extent along the mask's principal axis."""
    thickness: float
    """The radius of the largest circle that fits in the mask."""

    @classmethod
    def of(cls, mask: np.ndarray) -> Self:
        """Measures `mask`, bool [H, W], which must not be empty."""
        cropped = mask[bounding_slices(mask)]
        step = 1 + max(cropped.shape) // GRID
        sampled = np.pad(cropped[::step, ::step], 1)
        points = np.argwhere(sampled)
        if not len(points):  # The sampling has missed a very thin mask.
            return cls(max(cropped.shape), 1)
        axis = np.linalg.eigh(np.cov(points.T, bias=True)).eigenvectors[:, -1]
        return cls(step * (np.ptp(points @ axis) + 1), step * ndimage.distance_transform_edt(sampled).max())

    def expected_length(self, first: Self) -> float:
        """Returns the length that the `first` shape would have now.

        An object that nears the camera, or comes further into view, becomes thicker as well as longer.
        """
        return first.length * max(1, self.thickness / first.thickness)

    def stretch(self, first: Self) -> float:
        """Returns how many times as long as expected this shape is."""
        return self.length / self.expected_length(first)


def bounding_slices(mask: np.ndarray) -> tuple[slice, slice]:
    """Returns the rows and the columns that `mask`, bool [H, W], spans. They are empty if the mask is."""
    rows = np.flatnonzero(mask.any(1))
    columns = np.flatnonzero(mask.any(0))
    return (slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)) if len(rows) else (slice(0, 0),) * 2
