"""Image augmentation. It never flips an image, because phrases can say left or right."""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from objdream.core.config.schema import AugmentConfig

PATTERN_CELLS = 12  # along one side of the overlaid pattern
BLUR_CELLS = 32  # along one side of the blurred copy


def draw_seeds(rng: np.random.Generator, count: int = 1) -> np.ndarray:
    """Draws seeds for other random generators."""
    return rng.integers(2**63, size=count)


class Augmentation(NamedTuple):
    """The parameters of B random augmentations.

    With B = 1, the same one is applied to every image, at any resolution.
    """

    crop: Tensor  # [B, 2, 3]: from output to input coordinates, both -1..1
    colour: Tensor  # [B, 3]: factors of brightness, contrast and saturation
    noise: Tensor  # [B]: standard deviation
    tint: Tensor  # [B, 3]: factors of red, green and blue
    blur: Tensor  # [B]: the weight of a blurred copy
    overlay: Tensor  # [B]: the weight of `pattern`
    pattern: Tensor  # [B, 3, cells, cells]

    @classmethod
    def draw(cls, config: AugmentConfig, rng: np.random.Generator, count: int = 1) -> Self:
        removed = rng.uniform(0, config.crop, (count, 1, 1))
        crop = np.concatenate([(1 - removed) * np.eye(2), removed * rng.uniform(-1, 1, (count, 2, 1))], axis=2)
        colour = 1 + config.colour * rng.uniform(-1, 1, (count, 3))
        noise = rng.uniform(0, config.noise, count)
        crop[..., :2] *= 1 + rng.uniform(0, config.camera, (count, 1, 1))
        crop[..., 2] += config.camera * rng.uniform(-1, 1, (count, 2))
        tint = 1 + config.tint * rng.uniform(-1, 1, (count, 3))
        blur, overlay = rng.uniform(-1, 1, (2, count)).clip(0) * [[config.blur], [config.overlay]]
        pattern = (rng.random((count, 3, 1, 1)) + rng.random((count, 1, PATTERN_CELLS, PATTERN_CELLS)) - 0.5).clip(0, 1)
        return cls(
            *(torch.from_numpy(values).float() for values in (crop, colour, noise, tint, blur, overlay, pattern))
        )

    def warp(self, pictures: Tensor) -> Tensor:
        """Applies only the crop, zoom and shift to float [B, C, H, W], so that masks stay aligned with images."""
        crop = self.crop.to(pictures.device).expand(len(pictures), 2, 3)
        grid = F.affine_grid(crop, list(pictures.shape), align_corners=False)
        return F.grid_sample(pictures, grid, padding_mode="border", align_corners=False)

    def apply(self, images: Tensor, seeds: np.ndarray) -> Tensor:
        """Returns augmented copies of float `images` [B, 3, H, W] in 0..1.

        The images are divided into equal groups, one for each of the `seeds`. A seed determines its group's pixel
        noise.
        """
        brightness, contrast, saturation = self.colour.to(images.device).T[..., None, None, None]
        images = self.warp(images) * (brightness * self.tint.to(images.device)[..., None, None])
        if self.blur.any():
            images = _blended(images, F.adaptive_avg_pool2d(images, BLUR_CELLS), self.blur)
        if self.overlay.any():
            images = _blended(images, self.pattern.to(images.device), self.overlay)
        grey = images.mean(1, keepdim=True)
        images = torch.lerp(grey.mean((2, 3), keepdim=True), torch.lerp(grey, images, saturation), contrast)
        noise = torch.empty(images.shape, device=images.device)
        generator = torch.Generator(images.device)
        for chunk, seed in zip(noise.chunk(len(seeds)), seeds, strict=True):
            chunk.normal_(generator=generator.manual_seed(int(seed)))
        return images.addcmul(noise, self.noise.to(images.device)[:, None, None, None]).clamp(0, 1)


def _blended(images: Tensor, coarse: Tensor, weight: Tensor) -> Tensor:
    enlarged = F.interpolate(coarse, images.shape[2:], mode="bilinear")
    return torch.lerp(images, enlarged, weight.to(images.device)[:, None, None, None])
