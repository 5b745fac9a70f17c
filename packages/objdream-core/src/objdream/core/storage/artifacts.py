"""Reads and writes the two kinds of file in a run folder: artifacts and JSON documents.

An artifact is a safetensors file whose header records the settings and the inputs that it was made from.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import Field

from objdream.core.config.overrides import validate
from objdream.core.config.schema import Config, Strict
from objdream.core.errors import ErrorCode, ObjDreamError, first_line
from objdream.core.storage.migration import migrated
from objdream.core.utils.files import atomic, write_text

FORMAT_VERSION = 6
HEADER_KEY = "objdream"
CHECKSUM_KEY = "objdream_sha256"  # the metadata key that holds the checksum of the header's text


class Header(Strict):
    """The description of an artifact, which is stored as JSON in the metadata of its safetensors file."""

    kind: str
    """What the artifact holds, such as `annotation`, `encoder`, `policy` or `checkpoint`."""
    format_version: int = FORMAT_VERSION
    config: Config
    """The settings that the artifact was made with."""
    parents: dict[str, str] = Field(default_factory=dict)
    """The hash of every input that the artifact was made from, by the input's name."""
    info: dict[str, Any] = Field(default_factory=dict)
    """Further information, whose keys depend on the kind of artifact."""
    hash: str = ""
    """The hash of the tensors and of `info`. `save_artifact` sets it."""


class Document(Strict):
    """A base class for the JSON files in a run folder. They carry a format version and are written atomically."""

    FILE: ClassVar[str]
    format_version: int = FORMAT_VERSION

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Reads the file named `FILE` in `folder`. If that file is absent, every field gets its default."""
        return cls.read(folder / cls.FILE)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads the file at `path` and migrates it to the current format. An absent file gives the defaults."""
        try:
            values = json.loads(path.read_bytes()) if path.exists() else {}
        except (ValueError, RecursionError) as error:
            raise ObjDreamError(f"{path} is not valid JSON: {error}", ErrorCode.DAMAGED_FILE) from None
        _check_version(values, path)
        return validate(cls, cls.migrate(values, path), str(path), ErrorCode.DAMAGED_FILE)

    @classmethod
    def migrate(cls, values: Any, path: Path) -> Any:
        """Converts the JSON `values` that were read from `path` to the current format."""
        return migrated(values)

    def save(self, folder: Path) -> None:
        """Writes the document to the file named `FILE` in `folder`."""
        self.write(folder / self.FILE)

    def write(self, path: Path) -> None:
        write_text(path, self.model_copy(update={"format_version": FORMAT_VERSION}).model_dump_json(indent=2))


def save_artifact(path: Path, header: Header, tensors: Mapping[str, Any]) -> Header:
    """Writes numpy arrays or torch tensors to `path` atomically. Returns the header with its hash filled in."""
    save: Callable[..., None]
    if all(isinstance(tensor, np.ndarray) for tensor in tensors.values()):
        tensors = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
        save = safetensors.numpy.save_file
    else:
        from safetensors.torch import save_file

        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        save = save_file
    info = json.loads(header.model_dump_json(include={"info"}))["info"]  # hash it in the form that a reader will see
    header = header.model_copy(update={"hash": _content_hash(info, tensors), "format_version": FORMAT_VERSION})
    text = header.model_dump_json()
    with atomic_safetensors(path) as partial:
        save(tensors, partial, metadata={HEADER_KEY: text, CHECKSUM_KEY: _checksum(text)})
    return header


@contextmanager
def atomic_safetensors(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a safetensors file, as `atomic` does, and reports a failed write in one line."""
    try:
        with atomic(path) as partial:
            yield partial
    except safetensors.SafetensorError as error:
        raise ObjDreamError(f"could not write {path}: {first_line(error)}", ErrorCode.WRITE_FAILED) from error


def read_header(path: Path, kind: str | None = None) -> Header:
    """Returns an artifact's header, without reading its tensors. If `kind` is given, any other kind is an error."""
    with _opened(path, "numpy") as file:
        values = _stored_header(file, path)
    header = validate(Header, migrated(values), str(path), ErrorCode.DAMAGED_FILE)
    if kind and header.kind != kind:
        raise ObjDreamError(
            f"{path} holds an artifact of kind {header.kind!r} where {kind!r} is needed: "
            "put the right file in its place"
        )
    return header


def read_tensors(path: Path, framework: str = "numpy") -> dict[str, Any]:
    """Returns an artifact's tensors after checking their hash. `framework` is `numpy`, or `pt` for torch."""
    with _opened(path, framework) as file:
        values = _stored_header(file, path)
        mapped = ((name, file.get_tensor(name)) for name in file.offset_keys())
        # Without a clone, torch's tensors stay memory-mapped, and overwriting the file would crash the process.
        tensors = {name: tensor.clone() if framework == "pt" else tensor for name, tensor in mapped}
    _require_hash(path, values, tensors)
    return tensors


def verify(path: Path) -> None:
    """Raises an error if an artifact's content does not match its hash. It loads no tensors and needs no torch."""
    with _opened(path, "numpy") as file:
        values = _stored_header(file, path)
    content = np.memmap(path, np.uint8, "r")
    # A safetensors file has 8 bytes that give the length of a JSON table, then that table, and then the data.
    start = 8 + int(content[:8].view("<u8")[0])
    table = json.loads(content[8:start].tobytes())
    del table["__metadata__"]
    data = content[start:]
    tensor_bytes = {name: data[slice(*entry["data_offsets"])] for name, entry in table.items()}
    _require_hash(path, values, tensor_bytes)


def _require_hash(path: Path, header: dict[str, Any], tensors: Mapping[str, Any]) -> None:
    if _content_hash(header.get("info", {}), tensors) != header.get("hash"):
        raise _damaged(path, "its content is not what was written")


def _stored_header(file: Any, path: Path) -> dict[str, Any]:
    metadata = file.metadata() or {}
    if HEADER_KEY not in metadata:
        raise ObjDreamError(
            f"{path} is a safetensors file, but not one that ObjDream wrote: use a file from an ObjDream run"
        )
    text = metadata[HEADER_KEY]
    try:
        values = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise _damaged(path, "its header cannot be read") from None
    _check_version(values, path)
    if metadata.get(CHECKSUM_KEY) not in (None, _checksum(text)):
        raise _damaged(path, "its header is not what was written")
    return values


def _content_hash(info: Any, tensors: Mapping[str, Any]) -> str:
    hasher = hashlib.sha256(json.dumps(info, sort_keys=True).encode())
    for name in sorted(tensors):
        flat = tensors[name].reshape(-1)
        if not isinstance(flat, np.ndarray):
            import torch

            flat = flat.view(torch.uint8).numpy()
        hasher.update(name.encode())
        hasher.update(flat)
    return hasher.hexdigest()[:16]


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _damaged(path: Path, why: str) -> ObjDreamError:
    return ObjDreamError(
        f"{path} is damaged, since {why}: copy it again from the run in which it was made", ErrorCode.DAMAGED_FILE
    )


def _check_version(values: Any, path: Path) -> None:
    """Refuses a file of a newer format. Call it before validation, which would only complain about unknown keys."""
    found = values.get("format_version") if isinstance(values, dict) else None
    if isinstance(found, int) and found > FORMAT_VERSION:
        raise ObjDreamError(
            f"{path} has format version {found} and this ObjDream reads up to {FORMAT_VERSION}: upgrade ObjDream",
            ErrorCode.OUT_OF_DATE,
        )


@contextmanager
def _opened(path: Path, framework: str) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework) as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ObjDreamError(
            f"{path} is damaged or is not a safetensors file: {first_line(error)}", ErrorCode.DAMAGED_FILE
        ) from error
