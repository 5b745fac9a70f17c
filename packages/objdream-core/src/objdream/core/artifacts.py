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

from objdream.core.config import Config, Strict
from objdream.core.errors import ObjDreamError, first_line
from objdream.core.files import atomic, write_text
from objdream.core.migration import migrated
from objdream.core.settings import validate

FORMAT_VERSION = 4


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
        """With its defaults, if there is no file."""
        path = folder / cls.FILE
        try:
            values = json.loads(path.read_bytes()) if path.exists() else {}
        except (ValueError, RecursionError) as error:
            raise ObjDreamError(f"{path} is not valid JSON: {error}") from None
        check_version(values, path)
        return validate(cls, migrated(values), str(path))

    def save(self, folder: Path) -> None:
        write_text(
            folder / self.FILE, self.model_copy(update={"format_version": FORMAT_VERSION}).model_dump_json(indent=2)
        )


def save_artifact(path: Path, header: Header, tensors: Mapping[str, Any]) -> Header:
    """Write numpy arrays or torch tensors, atomically."""
    save: Callable[..., None]
    if all(isinstance(tensor, np.ndarray) for tensor in tensors.values()):
        tensors = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
        contents, save = tensors, safetensors.numpy.save_file
    else:
        import torch
        from safetensors.torch import save_file

        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        contents = {name: tensor.reshape(-1).view(torch.uint8).numpy() for name, tensor in tensors.items()}
        save = save_file
    hasher = hashlib.sha256(json.dumps(header.info, sort_keys=True).encode())
    for name in sorted(contents):
        hasher.update(name.encode())
        hasher.update(contents[name].reshape(-1))
    header = header.model_copy(update={"hash": hasher.hexdigest()[:16], "format_version": FORMAT_VERSION})
    try:
        with atomic(path) as partial:
            save(tensors, partial, metadata={"objdream": header.model_dump_json()})
    except safetensors.SafetensorError as error:
        raise ObjDreamError(f"could not write {path}: {first_line(error)}") from error
    return header


def read_header(path: Path, kind: str | None = None) -> Header:
    with _opened(path, "numpy") as file:
        stored = (file.metadata() or {}).get("objdream")
    if stored is None:
        raise ObjDreamError(f"{path} is a safetensors file, but not one that ObjDream wrote")
    values = json.loads(stored)
    check_version(values, path)
    header = validate(Header, migrated(values), str(path))
    if kind and header.kind != kind:
        raise ObjDreamError(f"{path} holds an artifact of kind {header.kind!r} where {kind!r} is needed")
    return header


def read_tensors(path: Path, framework: str = "numpy") -> dict[str, Any]:
    """Returns copies. torch's tensors would map the file, and a copy over that would crash whoever uses them."""
    with _opened(path, framework) as file:
        tensors = ((name, file.get_tensor(name)) for name in file.offset_keys())
        return {name: tensor.clone() if framework == "pt" else tensor for name, tensor in tensors}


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
