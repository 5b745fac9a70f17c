"""The names of the files in a run folder, and the operations that replace all of a policy's files atomically.

A new policy is trained in the folder `NEXT`. Renaming that folder to `INCOMING` makes it the run's policy. From then
on, readers use `INCOMING` until its files have been put at the top of the run folder. A process that is killed at any
moment therefore leaves one complete policy.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from objdream.core.utils.files import atomic, remove

RUN_FILE = "run.json"
OBSERVATIONS_FILE = "observations.safetensors"
STAGE_KINDS = {1: "encoder", 2: "policy", 3: "expert"}  # the kind of artifact that each stage writes
CHECKPOINTS = "checkpoints"
RECORDS = "trained_on"
LOGS = "logs"
CACHE = "cache"
NEXT = "next_policy"
INCOMING = "incoming_policy"
HISTORY = "history"

WEIGHTS = tuple(f"{kind}.safetensors" for kind in STAGE_KINDS.values())
# The files that training writes.
TRAINED = (*WEIGHTS, OBSERVATIONS_FILE, "config.json", RECORDS, CHECKPOINTS)
# The folders that are made from one trained policy. They are moved together with that policy.
DERIVED = ("export", "eval", "replay")
# The files that annotation and review write.
ANNOTATED = ("annotations", "prompts.json", "quality.json", "review.json")

# Smaller files and JSON files are copied, because editing a hard-linked file in place would change every link.
LEAST_LINKED_BYTES = 1 << 20


def results_folder(run: Path) -> Path:
    """Returns the folder that holds the run's current policy: `INCOMING` if that has a `RUN_FILE`, or else `run`."""
    return run / INCOMING if (run / INCOMING / RUN_FILE).is_file() else run


def clone(source: Path, target: Path, names: Iterable[str]) -> None:
    """Copies the named files and folders from `source` to `target`, skipping absent ones and hidden files in folders.

    Cache files and large files are hard-linked where possible. JSON files and logs are always copied.
    """
    target.mkdir(parents=True, exist_ok=True)
    for name in names:
        if (source / name).is_dir():
            copy = shutil.copy2 if name == LOGS else _link_or_copy  # logs are appended to, so never link them
            hidden = shutil.ignore_patterns(".*")
            shutil.copytree(source / name, target / name, name == LOGS, hidden, copy)
        elif (source / name).exists():
            _link_or_copy(source / name, target / name)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    path = Path(source)
    if path.suffix != ".json" and (path.stat().st_size >= LEAST_LINKED_BYTES or CACHE in path.parts[-3:]):
        try:
            return os.link(os.path.realpath(source), target)
        except OSError:  # the target is on another file system, or on one without hard links
            pass
    shutil.copy2(source, target)


def put_in_place(source: Path, target: Path, names: Iterable[str]) -> None:
    """Replaces the named files and folders in `target` with those in `source`.

    A name that is absent from `source` is removed from `target`.
    """
    for name in names:
        if (source / name).exists():
            with atomic(target / name) as partial:
                clone(source, partial.parent, [name])
        else:
            discard(target / name)


def finish_takeover(run: Path) -> None:
    """Moves the policy in `INCOMING`, if there is one, to the top of the run folder. It is safe to call again."""
    incoming = results_folder(run)
    if incoming != run:
        put_in_place(incoming, run, (*TRAINED, *DERIVED, LOGS, RUN_FILE))
        discard(incoming)


def discard(path: Path) -> None:
    """Deletes a file or folder. It is renamed first, so a killed process never leaves a part of it under its name."""
    waste = path.with_name(f".{path.name}.discarded")
    remove(waste)
    if path.exists():
        path.rename(waste)
        remove(waste)
