"""Corrupts mask tracks on purpose, in the ways that a tracker fails, to test the quality score."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

KINDS = ("lost", "jumped", "swapped", "leaked", "crept", "stuck")


def corrupted(masks: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[str, int, np.ndarray]]:
    """Applies every kind of corruption to every track of `masks`, bool [T, N, H, W], from a random frame on.

    Yields the kind, the track's index and the corrupted masks. A corruption that leaves a mean IoU of at least 0.75
    with the original is not a failure, and is skipped.
    """
    length, count = masks.shape[:2]
    for kind in KINDS:
        for track in range(count):
            start = int(rng.integers(length // 8, length // 2))
            changed = masks.copy()
            tail = changed[start:, track]
            side = np.sqrt(masks[0, track].sum())
            if kind == "lost":
                tail[:] = False
            elif kind == "jumped":
                angle = rng.uniform(0, 2 * np.pi)
                distance = rng.uniform(1.5, 3) * side
                tail[:] = np.roll(tail, (round(distance * np.sin(angle)), round(distance * np.cos(angle))), (1, 2))
            elif kind == "swapped":
                other = (track + rng.integers(1, count)) % count
                changed[start:, [track, other]] = masks[start:, [other, track]]
            elif kind == "stuck":  # the mask stays while its object moves on
                tail[:] = masks[start, track]
            else:  # the mask grows into its surroundings, at once or over a quarter of the episode
                reach = rng.uniform(0.3, 0.8) * side
                for t, mask in enumerate(tail):
                    progress = 1 if kind == "leaked" else min(1, 4 * (t + 1) / length)
                    mask[:] = mask.any() and ndimage.distance_transform_edt(~mask) <= progress * reach
            if mean_iou(changed[:, track], masks[:, track]) < 0.75:
                yield kind, track, changed


def mean_iou(masks: np.ndarray, truth: np.ndarray) -> float:
    """Returns the mean IoU of masks, bool [..., H, W], over the frames in which the object is visible."""
    ious = (masks & truth).sum((-2, -1)) / np.maximum((masks | truth).sum((-2, -1)), 1)
    return float(ious[truth.any((-2, -1))].mean())
