"""Finds and loads pretrained models, named as `repo`, `repo@revision` or a folder."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils.tqdm import tqdm
from safetensors import SafetensorError
from torch import Tensor, nn

from objdream.core.errors import ErrorCode, ObjDreamError, first_line
from objdream.core.utils.hub import download

_CONFIG_FILES = ["*.json", "*.txt", "*.jinja"]


class _DelayedProgressBar(tqdm):
    """A progress bar that appears only after a second, so that a model which is already on disk shows none."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 1})


@cache
def locate_model(source: str, weights: bool = True) -> Path:
    """Returns the model's folder, and downloads the model first if necessary. Pickled weights are never fetched.

    With `weights=False`, only the config and tokenizer files are downloaded.
    """
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder.resolve()
    patterns = [*_CONFIG_FILES, "*.safetensors"] if weights else _CONFIG_FILES
    return download(source, "model", allow_patterns=patterns, tqdm_class=_DelayedProgressBar)


def pin_revision(source: str) -> str:
    """Returns `repo@commit` for a Hugging Face model, after downloading its config, or a folder's absolute path."""
    folder = locate_model(source, weights=False)
    return str(folder) if Path(source).expanduser().is_dir() else f"{source.partition('@')[0]}@{folder.name}"


def load_model(kind: Any, source: str, **options: Any) -> Any:
    """Loads a model of the transformers class `kind`, in evaluation mode, downloading the model if necessary.

    A weight that the checkpoint lacks is an error. transformers itself would silently give it random values.
    """
    from transformers.utils import logging

    logging.disable_progress_bar()
    folder = locate_model(source)
    options.setdefault("dtype", torch.float32)
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # a user cannot act on transformers' warnings about a published config
    try:
        model, report = kind.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **options)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ObjDreamError(
            f"could not load {source} as {kind.__name__}: {first_line(error)}", ErrorCode.DAMAGED_FILE
        ) from error
    finally:
        logging.set_verbosity(verbosity)
    if missing := sorted(report["missing_keys"]):
        raise ObjDreamError(
            f"{source} is not a complete {kind.__name__}: it lacks the tensor {missing[0]}: "
            "name a model of that type, or download this one again",
            ErrorCode.DAMAGED_FILE,
        )
    return model.eval()


def load_model_config(kind: Any, source: str) -> Any:
    """Loads a config, tokenizer or processor of the transformers class `kind`, without downloading any weights."""
    folder = locate_model(source, weights=False)
    try:
        return kind.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise ObjDreamError(
            f"could not load {source} with {kind.__name__}: {first_line(error)}", ErrorCode.DAMAGED_FILE
        ) from error


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor], source: Path, assign: bool = False) -> None:
    """Checks `tensors` and loads them into `module`. `source` is the file that an error message names."""
    check_weights(module.state_dict(), tensors, source)
    module.load_state_dict(tensors, assign=assign)


def check_weights(expected: Mapping[str, Tensor], tensors: Mapping[str, Tensor], source: Path) -> None:
    """Raises an error that names the file `source` unless `tensors` have exactly the `expected` names and shapes."""
    for name in sorted(expected.keys() | tensors.keys()):
        if name not in tensors:
            raise ObjDreamError(
                f"{source} lacks the tensor {name}: use weights that match the model settings", ErrorCode.DAMAGED_FILE
            )
        if name not in expected:
            raise ObjDreamError(
                f"{source} has a tensor that its model does not: {name}. Use weights that match the model settings",
                ErrorCode.DAMAGED_FILE,
            )
        if tensors[name].shape != expected[name].shape:
            raise ObjDreamError(
                f"in {source}, the shape of {name} is {list(tensors[name].shape)}, "
                f"but the model needs {list(expected[name].shape)}: "
                "use weights that match the model settings",
                ErrorCode.DAMAGED_FILE,
            )
