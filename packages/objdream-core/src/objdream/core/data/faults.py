"""Helpers that turn a failure to read a file into an error that names the file, the cause and the fix."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from objdream.core.errors import ErrorCode, ObjDreamError, first_line

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def reading(path: Path, failure: str, *error_types: type[BaseException]) -> Iterator[None]:
    """Turns an error inside the block into an `ObjDreamError` that says "<path> <failure> (<reason>)".

    It catches `OSError`, `ValueError` and the `error_types`. A missing file and a Git LFS pointer get specific
    messages.
    """
    caught: tuple[type[BaseException], ...] = (OSError, ValueError, *error_types)
    try:
        yield
    except ObjDreamError:
        raise
    except caught as error:
        if not path.exists():
            raise ObjDreamError(
                f"{path} is missing: copy or download the dataset again", ErrorCode.NOT_FOUND
            ) from error
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ObjDreamError(
                    f"{path} is a Git LFS pointer in place of the file: run `git lfs pull`", ErrorCode.DAMAGED_FILE
                ) from error
        reason = getattr(error, "strerror", None) or first_line(error)
        raise ObjDreamError(f"{path} {failure} ({reason}): copy it again", ErrorCode.DAMAGED_FILE) from error


def read_json(path: Path) -> Any:
    with reading(path, "is not valid JSON", RecursionError):
        return json.loads(path.read_bytes())


def read_json_lines(path: Path, problems: list[str]) -> list[dict[str, Any]]:
    """Returns the objects of a JSON Lines file, and adds a warning to `problems` if any line is invalid.

    Invalid lines are skipped, because a recorder that is killed leaves its last line unfinished.
    """
    with reading(path, "is not valid JSON"):
        lines = [line for line in path.read_bytes().split(b"\n") if line.strip()]
        if lines and lines[0].startswith(_LFS_POINTER):
            raise ValueError
    objects = []
    for line in lines:
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(line), dict):
                objects.append(value)
    if len(objects) < len(lines):
        problems.append(
            f"{len(lines) - len(objects)} of the {len(lines)} lines of {path} are not valid, and are ignored"
        )
    return objects


def finite_float32(values: np.ndarray, path: Path, name: str, episode: int) -> np.ndarray:
    """Returns `values` [T, D] as float32. Raises an error that names the array and row if any is NaN or infinite."""
    values = values.astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        row = np.isfinite(values).all(1).argmin()
        raise ObjDreamError(
            f"{path}: {name} is NaN or infinite in episode {episode}, row {row}: correct that row",
            ErrorCode.INVALID_DATASET,
        )
    return values
