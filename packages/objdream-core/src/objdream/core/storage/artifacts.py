"""Stored files: artifacts, which are safetensors that say what they were made from, and a run's JSON documents."""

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

FORMAT_VERSION = 5
HEADER_KEY = "objdream"
CHECKSUM_KEY = "objdream_sha256"  # of the header's text


class Header(Strict):
    kind: str
    format_version: int = FORMAT_VERSION
    config: Config
    parents: dict[str, str] = Field(default_factory=dict)
    """The hash of each thing that this was made from."""
    info: dict[str, Any] = Field(default_factory=dict)
    """What else this kind of artifact carries."""
    hash: str = ""
    """Of the tensors and `info`; set on saving."""


class Document(Strict):
    """A JSON file in a run folder."""

    FILE: ClassVar[str]
    format_version: int = FORMAT_VERSION

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Reads the folder's `FILE`. Without one, it returns the defaults."""
        return cls.read(folder / cls.FILE)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            values = json.loads(path.read_bytes()) if path.exists() else {}
        except (ValueError, RecursionError) as error:
            raise ObjDreamError(f"{path} is not valid JSON: {error}") from None
        check_version(values, path)
        return validate(cls, migrated(values), str(path))

    def save(self, folder: Path) -> None:
        self.write(folder / self.FILE)

    def write(self, path: Path) -> None:
        write_text(path, self.model_copy(update={"format_version": FORMAT_VERSION}).model_dump_json(indent=2))


def save_artifact(path: Path, header: Header, tensors: Mapping[str, Any]) -> Header:
    """Writes numpy arrays or torch tensors, atomically."""
    save: Callable[..., None]
    if all(isinstance(tensor, np.ndarray) for tensor in tensors.values()):
        tensors = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
        save = safetensors.numpy.save_file
    else:
        from safetensors.torch import save_file

        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        save = save_file
    info = json.loads(header.model_dump_json(include={"info"}))["info"]  # as a reader will find it
    header = header.model_copy(update={"hash": _content_hash(info, tensors), "format_version": FORMAT_VERSION})
    text = header.model_dump_json()
    with writing(path) as partial:
        save(tensors, partial, metadata={HEADER_KEY: text, CHECKSUM_KEY: _checksum(text)})
    return header


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """`atomic`, for a safetensors file."""
    try:
        with atomic(path) as partial:
            yield partial
    except safetensors.SafetensorError as error:
        raise ObjDreamError(f"could not write {path}: {first_line(error)}", ErrorCode.WRITE_FAILED) from error


def read_header(path: Path, kind: str | None = None) -> Header:
    with _opened(path, "numpy") as file:
        values = _stored_header(file, path)
    header = validate(Header, migrated(values), str(path))
    if kind and header.kind != kind:
        raise ObjDreamError(f"{path} holds an artifact of kind {header.kind!r} where {kind!r} is needed")
    return header


def read_tensors(path: Path, framework: str = "numpy") -> dict[str, Any]:
    """Returns the tensors, once they are known to be those that were written."""
    with _opened(path, framework) as file:
        values = _stored_header(file, path)
        mapped = ((name, file.get_tensor(name)) for name in file.offset_keys())
        # torch's tensors would map the file, and a copy over that would crash whoever uses them.
        tensors = {name: tensor.clone() if framework == "pt" else tensor for name, tensor in mapped}
    _require_hash(path, values, tensors)
    return tensors


def verify(path: Path) -> None:
    """Checks an artifact's hash without loading its tensors, and so without torch."""
    with _opened(path, "numpy") as file:
        values = _stored_header(file, path)
    content = np.memmap(path, np.uint8, "r")
    start = 8 + int(content[:8].view("<u8")[0])  # safetensors: the length of a JSON table, the table, then the data
    table = json.loads(content[8:start].tobytes())
    del table["__metadata__"]
    _require_hash(path, values, {name: content[start:][slice(*entry["data_offsets"])] for name, entry in table.items()})


def _require_hash(path: Path, header: dict[str, Any], tensors: Mapping[str, Any]) -> None:
    if _content_hash(header.get("info", {}), tensors) != header.get("hash"):
        raise _damaged(path, "its content is not what was written")


def _stored_header(file: Any, path: Path) -> dict[str, Any]:
    metadata = file.metadata() or {}
    if HEADER_KEY not in metadata:
        raise ObjDreamError(f"{path} is a safetensors file, but not one that ObjDream wrote")
    text = metadata[HEADER_KEY]
    try:
        values = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise _damaged(path, "its header cannot be read") from None
    check_version(values, path)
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
    return ObjDreamError(f"{path} is damaged, since {why}: copy it again from where it was made")


def check_version(values: Any, path: Path) -> None:
    """Comes before validation, since a newer format would otherwise fail on its new keys."""
    if isinstance(values, dict) and isinstance(found := values.get("format_version"), int) and found > FORMAT_VERSION:
        raise ObjDreamError(
            f"{path} has format version {found} and this ObjDream reads up to {FORMAT_VERSION}: upgrade ObjDream"
        )


@contextmanager
def _opened(path: Path, framework: str) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework) as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ObjDreamError(f"{path} is damaged or is no safetensors file: {first_line(error)}") from error
