"""An augmentation that pastes objects from other episodes into stage 1's samples.

An episode labels only the objects that its instruction names. A few dozen episodes therefore show each object in few
places, and seldom beside the object that it is most easily confused with.
"""

import numpy as np
import torch
from torch import Tensor

from objdream.core.data.phrases import canonical, split_side


def are_distinct(first: str, second: str) -> bool:
    """Returns whether each phrase has a word that the other lacks, ignoring a side such as "left".

    "Red cup" and "blue cup" are distinct. "Red cup" and "cup" are not, since they might name the same object.
    """
    first_words = set(split_side(canonical(first))[1].split())
    second_words = set(split_side(canonical(second))[1].split())
    return not (first_words <= second_words or second_words <= first_words)


def paste(
    images: Tensor, masks: Tensor, donor: Tensor, mask: Tensor, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Pastes the pixels of `donor` [3, S, S] under `mask` [S, S] at a random place in `images` [T, 3, S, S].

    The pasted object goes behind the objects that have `masks` [T, N, S, S]. Returns the new images, and the masks
    [T, N + 1, S, S] with the pasted object's mask at the end.
    """
    shifts = []
    for axis in (1, 0):
        filled = (mask.amax(axis) >= mask.max() / 10).nonzero()
        shifts.append(int(rng.integers(-int(filled[0]), len(mask) - int(filled[-1]))))
    pasted_mask = mask.roll(shifts, (0, 1)) * (1 - masks.amax(1, keepdim=True))
    return torch.lerp(images, donor.roll(shifts, (1, 2)), pasted_mask), torch.cat([masks, pasted_mask], dim=1)
