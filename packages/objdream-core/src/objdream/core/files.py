"""Writing files whole or not at all, and naming things by their content."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from objdream.core.errors import ObjDreamError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, which takes the place of `path` if the block succeeds."""
    # In a folder of its own, which also catches what a killed writer leaves beside its file.
    remove(holder := path.with_name(f".{path.name}.partial"))
    holder.mkdir(parents=True)
    partial = holder / path.name
    try:
        yield partial
        if partial.is_dir():
            remove(path)
        else:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.chmod(holder.stat().st_mode & 0o666)  # as the umask has it: safetensors writes for its owner alone
        partial.replace(path)
    finally:
        remove(holder)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise ObjDreamError(f"another process is writing {folder}: wait, or choose another --run") from None
    with lock:
        yield


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def require_new(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ObjDreamError(f"{folder} already exists and is not empty: name a new folder")


def require_room(folder: Path, needed: float, advice: str = "make room") -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(folder).free):
        raise ObjDreamError(f"{folder} needs about {needed / 1e9:.1f} GB and {free / 1e9:.1f} are free: {advice}")


def digest(*values: Any) -> str:
    """A short hash of values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
