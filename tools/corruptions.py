"""Ways in which a track goes wrong, done on purpose, to test the quality score."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

KINDS = ("lost", "jumped", "swapped", "leaked", "crept", "stuck")


def corrupted(masks: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[str, int, np.ndarray]]:
    """Each kind for each track of bool [T, N, H, W], from some frame on: the kind, the track and the new masks.

    One that leaves a mean IoU of 0.75 with the original is no failure, and is left out.
    """
    length, count = masks.shape[:2]
    for kind in KINDS:
        for n in range(count):
            start, changed = int(rng.integers(length // 8, length // 2)), masks.copy()
            tail, side = changed[start:, n], np.sqrt(masks[0, n].sum())
            if kind == "lost":
                tail[:] = False
            elif kind == "jumped":
                angle, distance = rng.uniform(0, 2 * np.pi), rng.uniform(1.5, 3) * side
                tail[:] = np.roll(tail, (round(distance * np.sin(angle)), round(distance * np.cos(angle))), (1, 2))
            elif kind == "swapped":
                other = (n + rng.integers(1, count)) % count
                changed[start:, [n, other]] = masks[start:, [other, n]]
            elif kind == "stuck":  # the mask stays while its object moves on
                tail[:] = masks[start, n]
            else:  # into the surroundings, at once or over a quarter of the episode
                reach = rng.uniform(0.3, 0.8) * side
                for t, mask in enumerate(tail):
                    share = 1 if kind == "leaked" else min(1, 4 * (t + 1) / length)
                    mask[:] = mask.any() and ndimage.distance_transform_edt(~mask) <= share * reach
            if mean_iou(changed[:, n], masks[:, n]) < 0.75:
                yield kind, n, changed


def mean_iou(masks: np.ndarray, truth: np.ndarray) -> float:
    """Over those of bool [..., H, W] in which the object shows."""
    ious = (masks & truth).sum((-2, -1)) / np.maximum((masks | truth).sum((-2, -1)), 1)
    return float(ious[truth.any((-2, -1))].mean())
