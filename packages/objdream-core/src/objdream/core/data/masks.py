"""The geometry of masks, and their run-length form."""

from collections.abc import Sequence

import numpy as np

# A geometry vector, with every entry a share of the image's width, height or area.
CENTRE, BOX, AREA = slice(0, 2), slice(2, 6), slice(6, 7)  # (x, y), (x0, y0, x1, y1), area
GEOMETRY_WIDTH = 7
SLOT_COLOURS = [(255, 0, 90), (0, 200, 255), (255, 220, 0), (170, 90, 255), (255, 130, 0), (0, 90, 255), (0, 255, 120)]


def mask_geometry(masks: np.ndarray) -> np.ndarray:
    """bool [..., H, W] -> float32 [..., 7]. An empty mask gives zeros."""
    height, width = masks.shape[-2:]
    columns, rows = masks.sum(-2, dtype=np.int32), masks.sum(-1, dtype=np.int32)
    area = rows.sum(-1)
    (x, x0, x1), (y, y0, y1) = _extent(columns, area), _extent(rows, area)
    geometry = np.stack([x, y, x0, y0, x1, y1, area / (height * width)], axis=-1)
    return np.where(area[..., None] > 0, geometry, 0).astype(np.float32)


def _extent(counts: np.ndarray, area: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, first edge and last edge along one axis, from pixel counts [..., L]."""
    length = counts.shape[-1]
    mean = (counts * (np.arange(length) + 0.5)).sum(-1) / np.maximum(area, 1)
    filled = counts > 0
    return mean / length, filled.argmax(-1) / length, 1 - filled[..., ::-1].argmax(-1) / length


def encode_mask(mask: np.ndarray) -> np.ndarray:
    """bool [H, W] -> int32: the row-major positions at which the mask turns on or off."""
    return np.flatnonzero(np.diff(mask.ravel(), prepend=False)).astype(np.int32)


def decode_mask(edges: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """The inverse of `encode_mask`."""
    lengths = np.diff(edges, prepend=0, append=size[0] * size[1])
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(size)
