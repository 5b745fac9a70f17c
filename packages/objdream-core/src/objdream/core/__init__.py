"""Datasets, annotations, configuration and the run folder. Only `objdream.core.nn` needs torch."""

from typing import TYPE_CHECKING

from objdream.core.plugins import lazily

if TYPE_CHECKING:
    from objdream.core.annotations import load_annotations
    from objdream.core.data.opening import open_dataset
    from objdream.core.errors import ObjDreamError

__all__ = ["ObjDreamError", "load_annotations", "open_dataset"]

__getattr__ = lazily(
    __name__, {"ObjDreamError": "errors", "load_annotations": "annotations", "open_dataset": "data.opening"}
)
