"""Checking what a robot sends against what the policy was trained on."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from objdream.core.data.checks import has_proportions
from objdream.core.errors import ObjDreamError
from objdream.vla.spec.policy_spec import PolicySpec

MAX_IMAGE_SIDE = 8192


def validate_images(spec: PolicySpec, images: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """uint8 [H, W, 3] for each of the policy's cameras. Any resolution will do, in the trained proportions."""
    if not isinstance(images, Mapping):
        raise ObjDreamError(f"images must map camera names to frames: {', '.join(spec.cameras)}")
    checked = {}
    for camera, (height, width) in spec.cameras.items():
        if camera not in images:
            raise ObjDreamError(f"camera {camera!r} is missing: got {', '.join(map(repr, images)) or 'none'}")
        try:
            frame = np.asarray(images[camera])
        except ValueError:
            raise ObjDreamError(f"{camera} must be uint8 [H, W, 3] in RGB, and has rows of unequal length") from None
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
            raise ObjDreamError(f"{camera} must be uint8 [H, W, 3] in RGB, and is {frame.dtype} {list(frame.shape)}")
        if max(frame.shape) > MAX_IMAGE_SIDE:
            raise ObjDreamError(
                f"{camera} is {frame.shape[1]} x {frame.shape[0]}: the limit is {MAX_IMAGE_SIDE} a side"
            )
        if not has_proportions(frame.shape, (height, width)):
            raise ObjDreamError(
                f"{camera} is {frame.shape[1]} x {frame.shape[0]}, and was {width} x {height} in training: "
                "send the same view, neither cropped nor padded"
            )
        checked[camera] = frame
    return checked


def count_rows(values: Any) -> int:
    """1 for what has none, so that `validate_numbers` says what is wrong with it."""
    return len(values) if isinstance(values, Sized) and getattr(values, "ndim", 1) > 0 else 1


def validate_numbers(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    try:
        array = np.asarray(values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise ObjDreamError(f"{name} must be an array of numbers") from None
    if array.shape != shape:
        raise ObjDreamError(f"{name} must have shape {list(shape)}, and has {list(array.shape)}")
    if not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise ObjDreamError(f"{name} holds NaN or infinity")
    return array
