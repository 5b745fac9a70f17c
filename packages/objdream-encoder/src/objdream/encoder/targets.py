"""Turns annotations into training targets, and draws the windows of frames that the encoder is trained on."""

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

SHORT_WINDOW_PROBABILITY = 0.2  # Windows are sometimes cut short, as they are at the start of a rollout.


class Targets(NamedTuple):
    """The annotated mask and geometry of each slot."""

    masks: Tensor  # [..., N, M, M]: the fraction of each cell that the object covers
    geometry: Tensor  # [..., N, 7]: the centre, box and area
    labelled: Tensor  # bool [..., N]: whether the slot has a trusted label, and so counts in the losses

    @property
    def visible(self) -> Tensor:
        return self.geometry[..., -1] > 0


def resized_masks(annotation: Annotation, frames: np.ndarray, size: int, device: torch.device) -> Tensor:
    """Returns the masks of `frames` as [len(frames), objects, size, size] in 0..1, resized like the images.

    If no track is trusted in any of these frames, the masks are all zero.
    """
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
    """Returns the targets for `masks` from `resized_masks`, warped like the augmented image and placed in slots.

    `frames` has the episode's frame index for each row of `masks`. The target masks have `mask_size` cells a side.
    """
    slots = slot_indices(annotation.objects, config.slots)
    return mask_targets(augmentation.warp(masks), annotation.trusted[frames], slots, config.slots, mask_size)


def mask_targets(masks: Tensor, labelled: np.ndarray, slots: list[int], count: int, mask_size: int) -> Targets:
    """Returns targets for `count` slots.

    The K slots listed in `slots` get `masks` [T, K, S, S] and `labelled` [T, K]. The other slots are unlabelled.
    The target masks are shrunk to `mask_size` cells a side.
    """
    # The threshold is half of each mask's peak, so that an object thinner than a pixel stays visible.
    thresholds = masks.amax((2, 3), keepdim=True).clamp(min=0.1) / 2
    geometry = torch.from_numpy(mask_geometry((masks > thresholds).cpu().numpy()))
    parts = F.adaptive_avg_pool2d(masks, mask_size).cpu(), geometry, torch.from_numpy(labelled)
    targets = Targets(*(part.new_zeros(len(masks), count, *part.shape[2:]) for part in parts))
    for target, part in zip(targets, parts, strict=True):
        target[:, slots] = part
    return targets


def draw_windows(newest: np.ndarray, window: int, horizon: int, rng: np.random.Generator) -> np.ndarray:
    """Draws windows of frame indices [B, T] that end at `newest` [B], oldest first.

    T is `window`. Each window's frames are evenly spaced, by a random number of steps from 1 to `horizon`, because at
    inference the encoder gets one frame for each policy call.

    With probability `SHORT_WINDOW_PROBABILITY`, a window loses a random number of its oldest frames, as at the start of
    a rollout. A negative index marks a frame that was removed, or that would come before frame 0.
    """
    ages = np.arange(window)[::-1]
    frames = newest[:, None] - rng.integers(1, horizon + 1, (len(newest), 1)) * ages
    short = rng.random((len(newest), 1)) < SHORT_WINDOW_PROBABILITY
    return np.where(short & (ages >= rng.integers(1, window, (len(newest), 1))), -1, frames)
