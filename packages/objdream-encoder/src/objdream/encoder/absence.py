"""Making things absent from stage 1's samples. Demonstrations hardly ever show a named object missing."""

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
UNLIKE_FRACTION = 0.8  # the rest are the most like the dataset's own phrases, and might be other names for its objects
FILL_SCALES = (2, 4, 8, 16)  # in pixels of a 128 px picture, from which an erased region takes its colours


def absent_phrases(embed: Callable[[Sequence[str]], Tensor], known: Sequence[str]) -> Tensor:
    """Returns embeddings [K, E] of everyday things that are unlike all the `known` phrases.

    Each thing comes alone, and with the modifiers of a known phrase: being red does not make a cube a "red apple".
    """
    known = known or ["object"]
    things = embed(EVERYDAY_THINGS)
    likeness = (things @ embed(known).T).amax(1)
    unlike = likeness.argsort()[: round(UNLIKE_FRACTION * len(things))].tolist()
    modifiers = itertools.cycle(phrase.rpartition(" ")[0] for phrase in known)
    return torch.cat([things[unlike], embed([f"{next(modifiers)} {EVERYDAY_THINGS[at]}" for at in unlike])])


def mixed_phrase(absent: Tensor, rng: np.random.Generator) -> Tensor:
    """Returns a unit vector [E] between two of `absent` [K, E], so that the encoder cannot learn the list by heart."""
    first, second = absent[rng.integers(len(absent), size=2)]
    return F.normalize(torch.lerp(first, second, rng.uniform(0, 0.5)), dim=0)


def erase(images: Tensor, masks: Tensor, track: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Paints one object out of `images` [T, 3, S, S], and returns them with what is left of `masks` [T, N, S, S]."""
    own = masks[:, track, None]
    margin = max(2, images.shape[-1] // 64)  # a mask misses its object's outermost pixels
    hole = F.max_pool2d(own, 2 * margin + 1, 1, margin) > 0
    if rng.random() < 0.3:
        hole = hole.any(2, keepdim=True) & hole.any(3, keepdim=True)
    others = masks.amax(1, keepdim=True) > own
    hole = hole & ~others
    if rng.random() < 0.3:
        fill = torch.from_numpy(rng.random((1, 1, 1, 1))).to(images)
    else:
        fill = _surroundings(images, ~hole & ~others)
    masks = masks.clone()
    masks[:, track] = 0
    return torch.where(hole, fill, images), masks * ~hole


def _surroundings(images: Tensor, usable: Tensor) -> Tensor:
    """Returns for each pixel the mean colour of the nearest pixels that are `usable` [T, 1, S, S]."""
    size = images.shape[-1]
    weighted = torch.cat([images * usable, usable], dim=1)
    total = weighted.mean((2, 3), keepdim=True)
    for scale in reversed(FILL_SCALES):
        coarse = F.adaptive_avg_pool2d(weighted, 128 // scale)
        total = total / 16 + F.interpolate(coarse, size, mode="bilinear")
    return total[:, :3] / total[:, 3:].clamp(min=1e-9)


def blank_like(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Returns what a dead, covered or dazzled camera gives: black, or one other colour."""
    colour = rng.random((1, rng.choice([1, 3]), 1, 1)) * (rng.random() < 0.5)
    return torch.from_numpy(colour).to(images).expand_as(images)
