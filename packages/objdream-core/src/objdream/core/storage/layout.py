"""The names in a run folder, and replacing all the files of its policy in one step.

A new policy is trained in `NEXT`. Renaming that folder to `INCOMING` makes it the run's policy: from then on readers
look there, until its files have been put at the top of the run folder. A kill at any moment thus leaves a whole policy.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from objdream.core.utils.files import atomic, remove

RUN_FILE = "run.json"
OBSERVATIONS_FILE = "observations.safetensors"
STAGE_KINDS = {1: "encoder", 2: "policy", 3: "expert"}  # the artifact that each stage leaves
CHECKPOINTS = "checkpoints"
RECORDS = "trained_on"
LOGS = "logs"
CACHE = "cache"
NEXT = "next_policy"
INCOMING = "incoming_policy"
HISTORY = "history"

WEIGHTS = tuple(f"{kind}.safetensors" for kind in STAGE_KINDS.values())
TRAINED = (*WEIGHTS, OBSERVATIONS_FILE, "config.json", RECORDS, CHECKPOINTS)
DERIVED = ("export", "eval", "replay")  # these are of one policy, and go where it goes
ANNOTATED = ("annotations", "prompts.json", "quality.json", "review.json")

LEAST_LINKED_BYTES = 1 << 20  # smaller files, and JSON, are copied: an edit in place would change every link


def results_folder(run: Path) -> Path:
    """Returns the folder that holds the run's present policy and its `RUN_FILE`."""
    return run / INCOMING if (run / INCOMING / RUN_FILE).is_file() else run


def clone(source: Path, target: Path, names: Iterable[str]) -> None:
    """Gives `target` those of the named files and folders that `source` has. Large files are shared by hard links."""
    target.mkdir(parents=True, exist_ok=True)
    for name in names:
        if (source / name).is_dir():
            copy = shutil.copy2 if name == LOGS else _link_or_copy  # only logs are written in place
            hidden = shutil.ignore_patterns(".*")
            shutil.copytree(source / name, target / name, name == LOGS, hidden, copy)
        elif (source / name).exists():
            _link_or_copy(source / name, target / name)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    path = Path(source)
    if path.suffix != ".json" and (path.stat().st_size >= LEAST_LINKED_BYTES or CACHE in path.parts[-3:]):
        try:
            return os.link(os.path.realpath(source), target)
        except OSError:  # another disk, or one that has no links
            pass
    shutil.copy2(source, target)


def put_in_place(source: Path, target: Path, names: Iterable[str]) -> None:
    """Makes each named file or folder of `target` as it is in `source`, where it may also be absent."""
    for name in names:
        if (source / name).exists():
            with atomic(target / name) as partial:
                clone(source, partial.parent, [name])
        else:
            discard(target / name)


def finish_takeover(run: Path) -> None:
    """Moves an incoming policy to the top of the run folder. Doing so twice does no harm."""
    if (incoming := results_folder(run)) != run:
        put_in_place(incoming, run, (*TRAINED, *DERIVED, LOGS, RUN_FILE))
        discard(incoming)


def discard(path: Path) -> None:
    """Removes a file or folder, in such a way that a kill never leaves a part of it under its name."""
    waste = path.with_name(f".{path.name}.discarded")
    remove(waste)
    if path.exists():
        path.rename(waste)
        remove(waste)
