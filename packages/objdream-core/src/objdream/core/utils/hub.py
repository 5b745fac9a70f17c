"""Datasets, models and policies that are named by a Hugging Face id."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from objdream.core.errors import ObjDreamError, first_line

LEROBOT_INFO = "meta/info.json"
LEROBOT_VERSIONS = ("v2.0", "v2.1", "v3.0")


def is_hub_id(source: str | Path) -> bool:
    """With a folder by the owner's name here, it is a mistyped path, which should not be sent anywhere."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(@\S+)?", str(source))) and not Path(Path(source).parts[0]).exists()


def download(source: str | Path, kind: str, **options: Any) -> Path:
    """The folder of `owner/name` or `owner/name@revision`, where `kind` is `dataset` or `model`."""
    from huggingface_hub import snapshot_download

    repo, _, revision = str(source).partition("@")
    try:
        if kind == "dataset" and not revision:
            revision = _dataset_revision(repo)
        return Path(snapshot_download(repo, repo_type=kind, revision=revision or None, **options))
    except Exception as error:  # the hub's client raises many kinds, from several libraries
        raise ObjDreamError(
            f"could not get {kind} {source}: it is no folder here, nor could Hugging Face give it ({first_line(error)})"
        ) from error


def _dataset_revision(repo: str) -> str:
    """Returns the tag of a LeRobot dataset's newest format, at which LeRobot reads it too, or else `main`."""
    from huggingface_hub import file_exists, list_repo_refs, snapshot_download

    newest_first = LEROBOT_VERSIONS[::-1]
    try:
        refs = list_repo_refs(repo, repo_type="dataset")
    except Exception:  # the hub's client raises many kinds, from several libraries
        # Without the hub, what was downloaded before will do. Falling back to a new `main` would change the data.
        for revision in (*newest_first, "main"):
            with suppress(OSError):
                snapshot_download(repo, repo_type="dataset", revision=revision, local_files_only=True)
                return revision
        raise
    names = {ref.name for ref in (*refs.tags, *refs.branches)}
    tags = (tag for tag in newest_first if tag in names)
    return next((tag for tag in tags if file_exists(repo, LEROBOT_INFO, repo_type="dataset", revision=tag)), "main")


def locate_policy(source: str | Path) -> Path:
    return (
        download(source, "model", allow_patterns=["*.json", "*.safetensors", "export/*"])
        if is_hub_id(source)
        else Path(source)
    )
