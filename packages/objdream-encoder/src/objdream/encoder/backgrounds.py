"""Random backgrounds, which replace the real background in some of stage 1's samples."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def random_background(size: int, rng: np.random.Generator) -> Tensor:
    """Returns an image [1, 3, size, size] of random tiles, blotches or a repeated motif, in shades of one colour."""
    cells = round(2 ** rng.uniform(1, 6))
    repeats = 1
    if rng.random() < 0.5:
        cells = int(rng.integers(2, 6))
        repeats = round(2 ** rng.uniform(2, 5))
    spread = rng.standard_normal((1, rng.choice([1, 3]), cells, cells))
    if rng.random() < 0.5:  # This turns the spots into lines.
        spread = np.minimum(spread[..., :1], spread[..., :1, :])
    colours = torch.from_numpy(rng.random((1, 3, 1, 1)) + rng.uniform(0, 0.3) * spread).float().clamp(0, 1)
    if rng.random() < 0.5:  # Most real tables have muted colours.
        colours = torch.lerp(colours, colours.mean(1, keepdim=True), 0.7)
    return F.interpolate(colours.repeat(1, 1, repeats, repeats), size, mode=rng.choice(["nearest", "bilinear"]))
