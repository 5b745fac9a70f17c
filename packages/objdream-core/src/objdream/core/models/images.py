"""Resizing and normalising pictures, the same way in training and rollout."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def resize(frames: Tensor, size: int) -> Tensor:
    """uint8 [B, H, W, C] -> uint8 [B, C, size, size].

    It stretches rather than crops or pads, so that nothing is lost and a position keeps its share of each side.
    """
    frames = frames.permute(0, 3, 1, 2)
    if frames.shape[-2:] == (size, size):
        return frames
    if frames.is_cpu:  # several times faster, and within one level of the GPU's
        return F.interpolate(frames, (size, size), mode="bilinear", antialias=True)
    return F.interpolate(frames.float(), (size, size), mode="bilinear", antialias=True).round().to(torch.uint8)


def resize_each(frames: Iterable[np.ndarray], size: int) -> Tensor:
    """`resize` for frames [H, W, 3] as they are decoded, so that full-size video is never held."""
    return torch.cat([resize(torch.from_numpy(frame)[None], size) for frame in frames])


def imagenet_normalise(images: Tensor) -> Tensor:
    """[B, 3, H, W] in 0..1, as SAM2 and DINOv2 expect it."""
    channels = zip(images.unbind(1), IMAGENET_MEAN, IMAGENET_STD, strict=True)
    return torch.stack([(channel - mean) / std for channel, mean, std in channels], dim=1)
