"""Computes the geometry of object masks, and converts masks to and from a run-length encoding."""

from collections.abc import Sequence

import numpy as np

# The parts of a geometry vector. Every entry is a fraction of the image's width, height or area.
CENTRE = slice(0, 2)  # (x, y)
BOX = slice(2, 6)  # (x0, y0, x1, y1)
AREA = slice(6, 7)
GEOMETRY_WIDTH = 7
SLOT_COLOURS = [(255, 0, 90), (0, 200, 255), (255, 220, 0), (170, 90, 255), (255, 130, 0), (0, 90, 255), (0, 255, 120)]


def mask_geometry(masks: np.ndarray) -> np.ndarray:
    """Returns the centre, box and area, float32 [..., 7], of bool masks [..., H, W]. An empty mask gives zeros."""
    height, width = masks.shape[-2:]
    columns = masks.sum(-2, dtype=np.int32)
    rows = masks.sum(-1, dtype=np.int32)
    area = rows.sum(-1)
    x, x0, x1 = _extent(columns, area)
    y, y0, y1 = _extent(rows, area)
    geometry = np.stack([x, y, x0, y0, x1, y1, area / (height * width)], axis=-1)
    return np.where(area[..., None] > 0, geometry, 0).astype(np.float32)


def _extent(counts: np.ndarray, area: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns a mask's mean, first edge and last edge as fractions of one axis, from pixel counts [..., L]."""
    length = counts.shape[-1]
    mean = (counts * (np.arange(length) + 0.5)).sum(-1) / np.maximum(area, 1)
    filled = counts > 0
    return mean / length, filled.argmax(-1) / length, 1 - filled[..., ::-1].argmax(-1) / length


def encode_mask(mask: np.ndarray) -> np.ndarray:
    """Encodes a bool mask [H, W] as the int32 row-major positions at which the mask turns on or off."""
    return np.flatnonzero(np.diff(mask.ravel(), prepend=False)).astype(np.int32)


def decode_mask(edges: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Returns the bool mask of `size` (height, width) that `encode_mask` encoded as `edges`."""
    lengths = np.diff(edges, prepend=0, append=size[0] * size[1])
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(size)
