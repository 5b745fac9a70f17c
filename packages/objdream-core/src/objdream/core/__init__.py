"""The base of ObjDream: datasets, annotations, settings, the run folder and the training loop.

Only the subpackages `runtime`, `models` and `train` need torch.
"""

from typing import TYPE_CHECKING

from objdream.core.plugins import lazy_getattr

if TYPE_CHECKING:
    from objdream.core.data.opening import open_dataset
    from objdream.core.errors import ErrorCode, ObjDreamError
    from objdream.core.storage.annotations import load_annotations

__all__ = ["ErrorCode", "ObjDreamError", "load_annotations", "open_dataset"]

__getattr__ = lazy_getattr(
    __name__,
    {
        "ErrorCode": "errors",
        "ObjDreamError": "errors",
        "load_annotations": "storage.annotations",
        "open_dataset": "data.opening",
    },
)
