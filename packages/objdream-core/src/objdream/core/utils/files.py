"""Helpers for files: atomic writes, locks, checks of free space, and short hashes."""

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

from objdream.core.errors import ErrorCode, ObjDreamError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path at which to write a file or folder. On success, the result replaces `path`.

    An existing folder at `path` is deleted with all its contents. For a folder that the user names, use `new_folder`.
    """
    # A separate folder also collects any temporary files that a killed writer leaves beside its output.
    scratch = path.with_name(f".{path.name}.partial")
    remove(scratch)
    scratch.mkdir(parents=True)
    partial = scratch / path.name
    try:
        yield partial
        if partial.is_dir():
            remove(path)
        else:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            # safetensors makes a file readable only by its owner, so restore the permissions that the umask gives.
            partial.chmod(scratch.stat().st_mode & 0o666)
        partial.replace(path)
    finally:
        remove(scratch)


@contextmanager
def new_folder(folder: Path, last: str) -> Iterator[Path]:
    """Yields a temporary path at which to write a folder. If the block succeeds, its contents are moved into `folder`.

    Use this for a folder that the user names, because files that are saved there in the meantime are kept. `last` names
    the entry without which the result cannot be opened. That entry is moved last, so a killed process never leaves an
    incomplete result that looks complete. If `folder` already has an entry with one of the result's names, the result
    is put in a new folder beside it, and an error says where.
    """
    target = folder.resolve()
    scratch = target.with_name(f".{target.name}.partial")
    partial = scratch / "unfinished"
    scratch.mkdir(parents=True, exist_ok=True)
    with _acquire_lock(scratch, f"another process is writing {folder}: wait, or name another folder"):
        try:
            remove(partial)
            yield partial
            _publish(partial, target, last)
        finally:
            remove(scratch)


def _publish(result: Path, folder: Path, last: str) -> None:
    try:
        if folder.is_dir():  # keep the folder itself, because it may be a shell's working directory
            _move_entries(result, folder, last)
        else:
            result.rename(folder)  # this fails if a file or a non-empty folder has appeared there
    except OSError as error:
        names = (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(2))
        beside = next(name for name in names if not os.path.lexists(name))
        result.rename(beside)
        cause = f"{error.filename} has appeared meanwhile" if isinstance(error, FileExistsError) else error.strerror
        raise ObjDreamError(
            f"the complete result was saved in {beside}, because it could not be moved into {folder}: {cause}",
            ErrorCode.WRITE_FAILED,
        ) from None


def _move_entries(source: Path, folder: Path, last: str) -> None:
    """Moves every entry of `source` into `folder`. If a name is already taken there, it undoes the moves and raises."""
    with ExitStack() as undo:
        for entry in sorted(source.iterdir(), key=lambda entry: (entry.name == last, entry.name)):
            place = folder / entry.name
            # Renaming would overwrite, so first create an empty placeholder, which fails if the name is taken.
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
    """Writes a UTF-8 text file atomically."""
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates `folder` if necessary, and locks it during the block.

    If another process holds the lock, it raises an error.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with _acquire_lock(folder, f"another process is writing {folder}: wait, or choose another --run"):
        yield


def _acquire_lock(folder: Path, busy_message: str) -> Any:
    try:
        return FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise ObjDreamError(busy_message, ErrorCode.BUSY) from None


def remove(path: Path) -> None:
    """Deletes a file or a whole folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def require_new(folder: Path) -> None:
    """Raises an error unless `folder` is absent or empty."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ObjDreamError(f"{folder} already exists and is not empty: name a new folder")


def require_room(folder: Path, needed: float, advice: str = "make room") -> None:
    """Creates `folder`, and raises an error that ends with `advice` if its disk has less than `needed` bytes free."""
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise ObjDreamError(
            f"{folder} needs about {needed / 1e9:.1f} GB, but only {free / 1e9:.1f} GB are free: {advice}",
            ErrorCode.OUT_OF_RESOURCES,
        )


def digest(*values: Any) -> str:
    """Returns a hash of JSON-serialisable values, as 16 hexadecimal digits."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
