"""Finding and loading pretrained models, named as `repo`, `repo@revision` or a folder."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils.tqdm import tqdm
from safetensors import SafetensorError
from torch import Tensor, nn

from objdream.core.errors import ObjDreamError, first_line
from objdream.core.utils.hub import download

_DESCRIPTIONS = ["*.json", "*.txt", "*.jinja"]


class _SlowOnly(tqdm):
    """A bar for real downloads, and none for a model that is on disk already."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 1})


@cache
def locate_model(source: str, weights: bool = True) -> Path:
    """The model's folder, downloaded if need be. Pickled weights are never fetched."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder.resolve()
    patterns = [*_DESCRIPTIONS, "*.safetensors"] if weights else _DESCRIPTIONS
    return download(source, "model", allow_patterns=patterns, tqdm_class=_SlowOnly)


def pin_revision(source: str) -> str:
    """A name for the same weights that will not change its meaning."""
    folder = locate_model(source, weights=False)
    return str(folder) if Path(source).expanduser().is_dir() else f"{source.partition('@')[0]}@{folder.name}"


def load_model(kind: Any, source: str, **options: Any) -> Any:
    """A transformers model with every weight from the checkpoint: transformers itself would make up missing ones."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    folder = locate_model(source)
    options.setdefault("dtype", torch.float32)
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # its remarks on a publisher's config are nothing that a user could act on
    try:
        model, report = kind.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **options)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ObjDreamError(f"could not load {source} as {kind.__name__}: {first_line(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
    if missing := sorted(report["missing_keys"]):
        raise ObjDreamError(f"{source} is no complete {kind.__name__}: it lacks {missing[0]}")
    return model.eval()


def load_model_config(kind: Any, source: str) -> Any:
    """A transformers config, tokenizer or processor."""
    folder = locate_model(source, weights=False)
    try:
        return kind.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise ObjDreamError(f"could not load {source} with {kind.__name__}: {first_line(error)}") from error


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor], source: Path, assign: bool = False) -> None:
    check_weights(module.state_dict(), tensors, source)
    module.load_state_dict(tensors, assign=assign)


def check_weights(expected: Mapping[str, Tensor], tensors: Mapping[str, Tensor], source: Path) -> None:
    """A missing, extra or misshapen tensor is an error."""
    for name in sorted(expected.keys() | tensors.keys()):
        if name not in tensors:
            raise ObjDreamError(f"{source} lacks the tensor {name}")
        if name not in expected:
            raise ObjDreamError(f"{source} has a tensor that its model does not: {name}")
        if tensors[name].shape != expected[name].shape:
            raise ObjDreamError(f"{source}: {name} is {list(tensors[name].shape)}, not {list(expected[name].shape)}")
