"""Saying why a file cannot be read."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from objdream.core.errors import ObjDreamError, first_line

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def reading(path: Path, failure: str, *kinds: type[BaseException]) -> Iterator[None]:
    """Turns a library's error of one of `kinds` into "<path> <failure> (<its reason>)"."""
    caught: tuple[type[BaseException], ...] = (OSError, ValueError, *kinds)
    try:
        yield
    except ObjDreamError:
        raise
    except caught as error:
        if not path.exists():
            raise ObjDreamError(f"{path} is missing: copy or download the dataset again") from error
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ObjDreamError(f"{path} is a Git LFS pointer in place of the file: run `git lfs pull`") from error
        reason = getattr(error, "strerror", None) or first_line(error)
        raise ObjDreamError(f"{path} {failure} ({reason}): copy it again") from error


def read_json(path: Path) -> Any:
    with reading(path, "is not valid JSON", RecursionError):
        return json.loads(path.read_bytes())


def read_json_lines(path: Path, problems: list[str]) -> list[dict[str, Any]]:
    """Returns the objects of the lines that are whole. A recorder that is killed leaves its last line unfinished."""
    with reading(path, "is not valid JSON"):
        lines = [line for line in path.read_bytes().split(b"\n") if line.strip()]
        if lines and lines[0].startswith(_LFS_POINTER):
            raise ValueError
    found = []
    for line in lines:
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(line), dict):
                found.append(value)
    if len(found) < len(lines):
        problems.append(f"{len(lines) - len(found)} of the {len(lines)} lines of {path} are not valid, and are ignored")
    return found


def finite(values: np.ndarray, path: Path, name: str, episode: int) -> np.ndarray:
    """`values` [T, D] as float32, which must all be numbers."""
    values = values.astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        row = np.isfinite(values).all(1).argmin()
        raise ObjDreamError(f"{path}: {name} is NaN or infinite in episode {episode}, row {row}")
    return values
