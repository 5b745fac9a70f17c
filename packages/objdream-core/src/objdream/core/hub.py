"""Datasets, models and policies that are named by a Hugging Face id."""

import re
from pathlib import Path
from typing import Any

from objdream.core.errors import ObjDreamError, first_line


def is_hub_id(source: str | Path) -> bool:
    """With a folder by the owner's name here, it is a mistyped path, which should not be sent anywhere."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(@\S+)?", str(source))) and not Path(Path(source).parts[0]).exists()


def download(source: str | Path, kind: str, **options: Any) -> Path:
    """The folder of `owner/name` or `owner/name@revision`, where `kind` is `dataset` or `model`."""
    from huggingface_hub import snapshot_download

    repo, _, revision = str(source).partition("@")
    try:
        return Path(snapshot_download(repo, repo_type=kind, revision=revision or None, **options))
    except Exception as error:  # the hub's client raises many kinds, from several libraries
        raise ObjDreamError(
            f"could not get {kind} {source}: it is no folder here, nor could Hugging Face give it ({first_line(error)})"
        ) from error


def locate_policy(source: str | Path) -> Path:
    return (
        download(source, "model", allow_patterns=["*.json", "*.safetensors", "export/*"])
        if is_hub_id(source)
        else Path(source)
    )
