"""Resizes and normalises images. Training and inference both use these functions, so that they agree."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def resize(frames: Tensor, size: int) -> Tensor:
    """Resizes uint8 frames [B, H, W, C] to uint8 [B, C, size, size].

    The frames are stretched, and not cropped or padded. The whole view is kept, and a point stays at the same fraction
    of the height and the width.
    """
    frames = frames.permute(0, 3, 1, 2)
    if frames.shape[-2:] == (size, size):
        return frames
    if frames.is_cpu:  # resizing in uint8 is several times faster, and differs from the GPU's result by at most 1
        return F.interpolate(frames, (size, size), mode="bilinear", antialias=True)
    return F.interpolate(frames.float(), (size, size), mode="bilinear", antialias=True).round().to(torch.uint8)


def resize_frames(frames: Iterable[np.ndarray], size: int) -> Tensor:
    """Resizes frames [H, W, 3] one at a time as they are decoded, so that a full-size video is never in memory.

    Returns the resized frames, uint8 [T, 3, size, size].
    """
    return torch.cat([resize(torch.from_numpy(frame)[None], size) for frame in frames])


def imagenet_normalise(images: Tensor) -> Tensor:
    """Normalises images [B, 3, H, W] in 0..1 by ImageNet's mean and standard deviation, as SAM2 and DINOv2 expect."""
    channels = zip(images.unbind(1), IMAGENET_MEAN, IMAGENET_STD, strict=True)
    return torch.stack([(channel - mean) / std for channel, mean, std in channels], dim=1)
