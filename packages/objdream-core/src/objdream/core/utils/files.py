"""Writing files whole or not at all, and naming things by their content."""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from objdream.core.errors import ObjDreamError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, which takes the place of `path` if the block succeeds.

    A folder at `path` is deleted with all that it holds. For one that the user names, use `new_folder`.
    """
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


@contextmanager
def new_folder(folder: Path, last: str) -> Iterator[Path]:
    """Yields a temporary path for a folder, whose contents appear in `folder` if the block succeeds.

    It is for a place that the user names: whatever is saved there meanwhile is kept. `last` names the entry without
    which the result cannot be opened. That arrives last, so that a kill leaves nothing that passes for the whole.
    If one of the result's names has been taken, the result is put beside `folder`, and an error says where.
    """
    target = folder.resolve()
    holder = target.with_name(f".{target.name}.partial")
    partial = holder / "unfinished"
    holder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(holder / ".lock").acquire(timeout=0)
    except Timeout:
        raise ObjDreamError(f"another process is writing {folder}: wait, or name another folder") from None
    with lock:
        try:
            remove(partial)
            yield partial
            _publish(partial, target, last)
        finally:
            remove(holder)


def _publish(result: Path, folder: Path, last: str) -> None:
    try:
        if folder.is_dir():  # it stays the same folder, since a shell may be in it
            _move_entries(result, folder, last)
        else:
            result.rename(folder)  # which cannot replace a file, nor a folder that holds anything
    except OSError as error:
        names = (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(2))
        beside = next(name for name in names if not os.path.lexists(name))
        result.rename(beside)
        cause = f"{error.filename} has appeared meanwhile" if isinstance(error, FileExistsError) else error.strerror
        raise ObjDreamError(f"the result is whole in {beside}, since it could not go into {folder}: {cause}") from None


def _move_entries(source: Path, folder: Path, last: str) -> None:
    """Moves all that `source` holds into `folder`, or nothing if a name is taken."""
    with ExitStack() as undo:
        for entry in sorted(source.iterdir(), key=lambda entry: (entry.name == last, entry.name)):
            place = folder / entry.name
            # Renaming overwrites, so the name is claimed first, in a way that fails if it is taken.
            if entry.is_dir():
                place.mkdir()
            else:
                place.touch(exist_ok=False)
            try:
                entry.replace(place)
            except OSError:
                (place.rmdir if entry.is_dir() else place.unlink)()
                raise
            undo.callback(place.rename, entry)
        undo.pop_all()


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
