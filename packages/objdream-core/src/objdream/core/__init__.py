"""Datasets, annotations, configuration and the run folder. Only `objdream.core.nn` needs torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from objdream.core.annotations import load_annotations
    from objdream.core.data.opening import open_dataset
    from objdream.core.errors import ObjDreamError

__all__ = ["ObjDreamError", "load_annotations", "open_dataset"]

_MODULES = {"ObjDreamError": "errors", "load_annotations": "annotations", "open_dataset": "data.opening"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `objdream --help` does not wait for pyarrow and av.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
