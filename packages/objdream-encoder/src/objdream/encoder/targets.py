"""Annotations as training targets, and the windows of frames that the encoder is trained on."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from objdream.core.annotations import Annotation
from objdream.core.config import EncoderConfig
from objdream.core.masks import mask_geometry
from objdream.core.nn.augment import Augmentation
from objdream.core.nn.images import resize
from objdream.core.phrases import slot_indices

SHORT_WINDOW_SHARE = 0.2


class Targets(NamedTuple):
    masks: Tensor  # [..., N, M, M]: the share of each cell that the object covers
    geometry: Tensor  # [..., N, 7]
    labelled: Tensor  # bool [..., N]

    @property
    def visible(self) -> Tensor:
        return self.geometry[..., -1] > 0


def resized_masks(annotation: Annotation, frames: np.ndarray, size: int, device: torch.device) -> Tensor:
    """[len(frames), objects, size, size] in 0..1, resized as the images are."""
    if not annotation.trusted[frames].any():
        return torch.zeros(len(frames), len(annotation.objects), size, size, device=device)
    masks = torch.from_numpy(annotation.masks_at(frames)).to(device, torch.uint8) * 255
    return resize(masks.permute(0, 2, 3, 1), size) / 255


def slot_targets(
    annotation: Annotation,
    frames: np.ndarray,
    masks: Tensor,
    augmentation: Augmentation,
    config: EncoderConfig,
    mask_size: int,
) -> Targets:
    """`resized_masks`, cropped like their image and put into their slots."""
    masks = augmentation.warp(masks)
    # Cut at half of each mask's own peak, so that an object thinner than a pixel stays visible.
    geometry = torch.from_numpy(
        mask_geometry((masks > masks.amax((2, 3), keepdim=True).clamp(min=0.1) / 2).cpu().numpy())
    )
    slots = slot_indices(annotation.objects, config.slots)
    parts = F.adaptive_avg_pool2d(masks, mask_size).cpu(), geometry, torch.from_numpy(annotation.trusted[frames])
    targets = Targets(*(part.new_zeros(len(frames), config.slots, *part.shape[2:]) for part in parts))
    for target, part in zip(targets, parts, strict=True):
        target[:, slots] = part
    return targets


def draw_windows(newest: np.ndarray, window: int, horizon: int, rng: np.random.Generator) -> np.ndarray:
    """Frame numbers [B, T] that end at `newest` [B], oldest first, and negative where the window is short.

    A policy sees a frame each time it replans, so strides run up to the horizon.
    """
    ages = np.arange(window)[::-1]
    frames = newest[:, None] - rng.integers(1, horizon + 1, (len(newest), 1)) * ages
    short = rng.random((len(newest), 1)) < SHORT_WINDOW_SHARE
    return np.where(short & (ages >= rng.integers(1, window, (len(newest), 1))), -1, frames)
