"""Annotations as training targets, and the windows of frames that the encoder is trained on."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from objdream.core.config.schema import EncoderConfig
from objdream.core.data.masks import mask_geometry
from objdream.core.data.phrases import slot_indices
from objdream.core.models.images import resize
from objdream.core.storage.annotations import Annotation
from objdream.core.train.augmentation import Augmentation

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
    slots = slot_indices(annotation.objects, config.slots)
    return mask_targets(augmentation.warp(masks), annotation.trusted[frames], slots, config.slots, mask_size)


def mask_targets(masks: Tensor, labelled: np.ndarray, slots: list[int], count: int, mask_size: int) -> Targets:
    """Returns targets for `count` slots, of which those listed take `masks` [T, K, S, S] and `labelled` [T, K]."""
    # Cut at half of each mask's own peak, so that an object thinner than a pixel stays visible.
    geometry = torch.from_numpy(
        mask_geometry((masks > masks.amax((2, 3), keepdim=True).clamp(min=0.1) / 2).cpu().numpy())
    )
    parts = F.adaptive_avg_pool2d(masks, mask_size).cpu(), geometry, torch.from_numpy(labelled)
    targets = Targets(*(part.new_zeros(len(masks), count, *part.shape[2:]) for part in parts))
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
