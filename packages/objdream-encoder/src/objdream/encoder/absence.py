"""Augmentations that make objects absent from stage 1's samples.

Demonstrations almost never lack an object that their instruction names, so the encoder could not otherwise learn to
report that an object is not there.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

EVERYDAY_THINGS = """
airplane anchor apple axe backpack banana battery bell belt bicycle bird book boot bottle bread broccoli broom brush
bucket burger butter cactus cake calculator camera candle car carrot cat chair charger cheese chess clock coin comb
cookie corn crayon cucumber cup diamond dinosaur dog doll donut drill drum duck egg elephant envelope eraser fan feather
fish flag flashlight flower fork frog giraffe glasses glove glue grapes guitar hammer hat headphones helmet horse
kettle key keyboard kite knife ladder lamp laptop leaf lemon lighter lipstick magnet marker mirror mouse mug mushroom
nail necklace newspaper onion padlock peach pear pen pencil pepper phone piano pillow pineapple pizza pliers potato
rabbit razor remote ring rope ruler sandwich saw scarf scissors screwdriver shampoo shirt shoe soap sock spatula sponge
spoon strawberry sword syringe tape teapot toaster tomato toothbrush towel tree truck trumpet umbrella vase violin
wallet watch whistle wrench zebra
""".split()  # noqa: SIM905
# This fraction of the list is used. The rest is most similar to the dataset's phrases, and might name the same objects.
UNLIKE_FRACTION = 0.8
FILL_SCALES = (2, 4, 8, 16)  # An erased region takes its colours from these distances, in pixels of a 128 px image.


def absent_phrases(embed: Callable[[Sequence[str]], Tensor], known: Sequence[str]) -> Tensor:
    """Returns embeddings [K, E] of the `EVERYDAY_THINGS`, without the fifth that is most like the `known` phrases.

    Each thing is embedded twice: alone, and with the modifiers of a known phrase. The second form teaches that a red
    cube is not a "red apple".

    `embed` turns phrases into unit vectors, and `known` lists the dataset's phrases.
    """
    known = known or ["object"]
    things = embed(EVERYDAY_THINGS)
    similarity = (things @ embed(known).T).amax(1)
    unlike = similarity.argsort()[: round(UNLIKE_FRACTION * len(things))].tolist()
    modifiers = itertools.cycle(phrase.rpartition(" ")[0] for phrase in known)
    with_modifiers = [f"{next(modifiers)} {EVERYDAY_THINGS[index]}" for index in unlike]
    return torch.cat([things[unlike], embed(with_modifiers)])


def mixed_phrase(absent: Tensor, rng: np.random.Generator) -> Tensor:
    """Returns a unit vector [E] that lies between two random rows of `absent` [K, E].

    Mixing the embeddings keeps the encoder from memorising the list.
    """
    first, second = absent[rng.integers(len(absent), size=2)]
    return F.normalize(torch.lerp(first, second, rng.uniform(0, 0.5)), dim=0)


def erase(images: Tensor, masks: Tensor, track: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Paints over the object with index `track` in `images` [T, 3, S, S].

    Returns the new images, and a copy of `masks` [T, N, S, S] from which the painted pixels are removed.
    """
    object_mask = masks[:, track, None]
    margin = max(2, images.shape[-1] // 64)  # A mask usually misses its object's outermost pixels.
    hole = F.max_pool2d(object_mask, 2 * margin + 1, 1, margin) > 0
    if rng.random() < 0.3:
        hole = hole.any(2, keepdim=True) & hole.any(3, keepdim=True)  # The hole becomes its bounding box.
    others = masks.amax(1, keepdim=True) > object_mask
    hole = hole & ~others
    if rng.random() < 0.3:
        fill = torch.from_numpy(rng.random((1, 1, 1, 1))).to(images)
    else:
        fill = _surroundings(images, ~hole & ~others)
    masks = masks.clone()
    masks[:, track] = 0
    return torch.where(hole, fill, images), masks * ~hole


def _surroundings(images: Tensor, usable: Tensor) -> Tensor:
    """Returns for each pixel a mean colour of the `usable` [T, 1, S, S] pixels, in which near ones weigh most."""
    size = images.shape[-1]
    weighted = torch.cat([images * usable, usable], dim=1)
    total = weighted.mean((2, 3), keepdim=True)
    for scale in reversed(FILL_SCALES):
        coarse = F.adaptive_avg_pool2d(weighted, 128 // scale)
        total = total / 16 + F.interpolate(coarse, size, mode="bilinear")
    return total[:, :3] / total[:, 3:].clamp(min=1e-9)


def blank_like(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Returns images that are black or of one random colour, like those of a dead, covered or dazzled camera."""
    colour = rng.random((1, rng.choice([1, 3]), 1, 1)) * (rng.random() < 0.5)
    return torch.from_numpy(colour).to(images).expand_as(images)
