"""Pasting other episodes' objects into stage 1's samples.

An episode labels only the objects that it names, so a few dozen episodes show each object in few places, and seldom
beside the one that it is most easily taken for.
"""

import numpy as np
import torch
from torch import Tensor

from objdream.core.data.phrases import canonical, split_side


def are_distinct(first: str, second: str) -> bool:
    """Returns whether two phrases surely name different things. "Left cup", "red cup" and "cup" may not."""
    words, others = (set(split_side(canonical(phrase))[1].split()) for phrase in (first, second))
    return not (words <= others or others <= words)


def paste(
    images: Tensor, masks: Tensor, donor: Tensor, mask: Tensor, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Puts what `mask` [S, S] covers of `donor` [3, S, S] at a random place in `images` [T, 3, S, S].

    It goes behind the objects that have `masks` [T, N, S, S]. Returns the images, and the masks with its own last.
    """
    shifts = []
    for axis in (1, 0):
        filled = (mask.amax(axis) >= mask.max() / 10).nonzero()
        shifts.append(int(rng.integers(-int(filled[0]), len(mask) - int(filled[-1]))))
    own = mask.roll(shifts, (0, 1)) * (1 - masks.amax(1, keepdim=True))
    return torch.lerp(images, donor.roll(shifts, (1, 2)), own), torch.cat([masks, own], dim=1)
