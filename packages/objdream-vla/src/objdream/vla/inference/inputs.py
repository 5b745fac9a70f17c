"""Validating the types and shapes of what a caller gives to a policy."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np

from objdream.core.data.checks import has_proportions
from objdream.core.data.phrases import MAX_PHRASE_CHARS
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.vla.spec.policy_spec import PolicySpec

MAX_IMAGE_SIDE = 8192


def validate_instruction(instruction: object) -> None:
    if not isinstance(instruction, str):
        raise ObjDreamError(
            f"the instruction must be text, but its type is {type(instruction).__name__}", ErrorCode.INVALID_INSTRUCTION
        )


def validate_phrases(phrases: Sequence[str]) -> None:
    """Raises an error unless `phrases` is a list of short object names, none of which is blank."""
    if isinstance(phrases, str) or not all(isinstance(phrase, str) and phrase.strip() for phrase in phrases):
        raise ObjDreamError(
            f"phrases must be a list of names, such as ['red cup', 'plate'], but it is {phrases!r:.80}",
            ErrorCode.INVALID_INSTRUCTION,
        )
    if any(len(phrase) > MAX_PHRASE_CHARS for phrase in phrases):
        raise ObjDreamError(
            f"a phrase is over {MAX_PHRASE_CHARS} characters: name the object in a few words",
            ErrorCode.INVALID_INSTRUCTION,
        )


def validate_images(spec: PolicySpec, images: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns a uint8 [H, W, 3] frame for each of the policy's cameras, in the policy's order.

    A frame may have any resolution, but must have the aspect ratio that its camera had in training.
    """
    if not isinstance(images, Mapping):
        raise _invalid(f"images must map camera names to frames: the cameras are {', '.join(spec.cameras)}")
    frames = {}
    for camera, (height, width) in spec.cameras.items():
        if camera not in images:
            given = ", ".join(map(repr, images)) or "none"
            raise _invalid(f"camera {camera!r} is missing: the cameras that were given are {given}")
        try:
            frame = np.asarray(images[camera])
        except ValueError:
            raise _invalid(f"{camera} must be uint8 [H, W, 3] in RGB, but it has rows of unequal length") from None
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
            raise _invalid(f"{camera} must be uint8 [H, W, 3] in RGB, but it is {frame.dtype} {list(frame.shape)}")
        if max(frame.shape) > MAX_IMAGE_SIDE:
            raise _invalid(
                f"{camera} is {frame.shape[1]} x {frame.shape[0]}: the limit is {MAX_IMAGE_SIDE} pixels for each side"
            )
        if not has_proportions(frame.shape, (height, width)):
            raise _invalid(
                f"{camera} is {frame.shape[1]} x {frame.shape[0]}, but it was {width} x {height} in training: "
                "send the same view, neither cropped nor padded"
            )
        frames[camera] = frame
    return frames


def validate_numbers(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Returns `values` as a float64 array. Raises an error unless they have this shape and are finite in float32.

    `name` is what the error calls the values.
    """
    try:
        array = np.asarray(values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise _invalid(f"{name} must be an array of numbers") from None
    if array.shape != shape:
        raise _invalid(f"{name} must have shape {list(shape)}, but it has shape {list(array.shape)}")
    if not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise _invalid(f"{name} holds NaN or infinity")
    return array


def validate_actions(spec: PolicySpec, name: str, actions: Any) -> np.ndarray:
    """Returns `actions` as a finite array [k, A], where k may be 0. `name` is what an error calls the actions."""
    shape = count_rows(actions), len(spec.actions)
    return validate_numbers(name, actions, shape) if shape[0] else np.zeros(shape)


def validate_committed(spec: PolicySpec, committed: Any) -> np.ndarray:
    """Returns the committed actions as an array [k, A], which is empty for None. Refuses k >= the horizon."""
    count = 0 if committed is None else count_rows(committed)
    if count >= spec.horizon:
        raise _invalid(
            f"too many actions are committed ({count}), which leaves none of the chunk's {spec.horizon} to predict: "
            f"commit fewer than {spec.horizon} actions"
        )
    return validate_actions(spec, "committed", committed if count else [])


def count_rows(values: Any) -> int:
    """Returns the length of `values`. A scalar counts as one row, so that `validate_numbers` reports its shape."""
    return len(values) if isinstance(values, Sized) and getattr(values, "ndim", 1) > 0 else 1


def _invalid(message: str) -> ObjDreamError:
    return ObjDreamError(message, ErrorCode.INVALID_OBSERVATION)
