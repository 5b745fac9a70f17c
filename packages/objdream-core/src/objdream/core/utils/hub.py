"""Downloads the datasets, models and policies that are named by a Hugging Face id."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from objdream.core.errors import ErrorCode, ObjDreamError, first_line

LEROBOT_INFO = "meta/info.json"
LEROBOT_VERSIONS = ("v2.0", "v2.1", "v3.0")


def is_hub_id(source: str | Path) -> bool:
    """Returns whether `source` is a Hugging Face id, of the form `owner/name` or `owner/name@revision`.

    If the working directory has a file or folder named `owner`, then `source` is taken to be a path, so that a
    mistyped path is not sent anywhere.
    """
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(@\S+)?", str(source))) and not Path(Path(source).parts[0]).exists()


def download(source: str | Path, kind: str, **options: Any) -> Path:
    """Downloads `owner/name` or `owner/name@revision` into the Hugging Face cache, and returns its folder.

    `kind` is `dataset` or `model`. The `options` are passed to `snapshot_download`. A dataset with no revision is
    downloaded at its newest LeRobot format tag, or else at `main`.
    """
    from huggingface_hub import snapshot_download

    repo, _, revision = str(source).partition("@")
    try:
        if kind == "dataset" and not revision:
            revision = _dataset_revision(repo)
        return Path(snapshot_download(repo, repo_type=kind, revision=revision or None, **options))
    except Exception as error:  # huggingface_hub raises many types of error, from several libraries
        raise ObjDreamError(
            f"could not get {kind} {source}: it is not a local folder, nor could Hugging Face give it "
            f"({first_line(error)}): "
            "check the name, the network and your Hugging Face login",
            ErrorCode.NOT_FOUND,
        ) from error


def _dataset_revision(repo: str) -> str:
    """Returns the tag of the newest LeRobot format that the dataset has, as LeRobot would choose it, or else `main`."""
    from huggingface_hub import file_exists, list_repo_refs, snapshot_download

    newest_first = LEROBOT_VERSIONS[::-1]
    try:
        refs = list_repo_refs(repo, repo_type="dataset")
    except Exception:  # huggingface_hub raises many types of error, from several libraries
        # When offline, use a revision that is already cached. Downloading `main` instead could change the data.
        for revision in (*newest_first, "main"):
            with suppress(OSError):
                snapshot_download(repo, repo_type="dataset", revision=revision, local_files_only=True)
                return revision
        raise
    names = {ref.name for ref in (*refs.tags, *refs.branches)}
    tags = (tag for tag in newest_first if tag in names)
    return next((tag for tag in tags if file_exists(repo, LEROBOT_INFO, repo_type="dataset", revision=tag)), "main")


def locate_policy(source: str | Path) -> Path:
    """Returns the folder of a policy that is named by a path or a Hugging Face id, and downloads it if necessary."""
    if is_hub_id(source):
        return download(source, "model", allow_patterns=["*.json", "*.safetensors", "export/*"])
    return Path(source)
