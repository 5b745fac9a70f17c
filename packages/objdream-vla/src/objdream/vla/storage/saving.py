"""Saves a policy in the Hugging Face Hub's layout: a run folder with only what inference needs, and a model card."""

import json
from operator import attrgetter
from pathlib import Path
from typing import Any

from objdream.core.config.overrides import override, preset_config
from objdream.core.config.schema import InterlocksConfig, policy_models
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.storage.artifacts import Header, read_header, read_tensors, save_artifact
from objdream.core.storage.layout import OBSERVATIONS_FILE, RUN_FILE, STAGE_KINDS
from objdream.core.storage.run import Run
from objdream.core.utils.files import new_folder, require_new, write_text
from objdream.vla.storage.model_card import model_card


def save_policy(run: Run, folder: Path, with_observations: bool = False) -> list[str]:
    """Copies the run's policy to `folder`, which must be absent or empty, and returns the names of the files in it.

    The copy holds no paths of this machine, so a policy that needs a model from a local folder is refused. The copy
    holds training images only if `with_observations` is true.
    """
    require_new(folder)
    policy = run.require(2)
    stages = [
        stage
        for stage, kind in STAGE_KINDS.items()
        if stage == 2 or kind in policy.parents or (stage == 3 and run.artifact(stage).exists())
    ]
    headers = {stage: run.require(stage) for stage in stages}
    parser = run.config.annotate.parser
    models = _pretrained_models(policy)
    _refuse_local_models(models, parser)
    portable = _portable_settings(policy.config.preset, parser)
    paths = [run.artifact(stage) for stage in stages]
    if with_observations:
        paths.append(run.results / OBSERVATIONS_FILE)
    new_hashes: dict[str, str] = {}  # a copy has another hash if its header was migrated when it was read
    with new_folder(folder, last=RUN_FILE) as partial:
        partial.mkdir()
        for path in paths:
            header = read_header(path)
            parents = {name: new_hashes.get(old_hash, old_hash) for name, old_hash in header.parents.items()}
            copy = header.model_copy(update={"config": override(header.config, portable), "parents": parents})
            new_hashes[header.hash] = save_artifact(partial / path.name, copy, read_tensors(path, "pt")).hash
        Run(partial, override(headers[stages[-1]].config, portable)).save()
        write_lerobot_file(partial)
        (partial / "README.md").write_text(model_card(headers, models), encoding="utf-8")
    return sorted(path.name for path in folder.iterdir())


def write_lerobot_file(folder: Path) -> None:
    """Writes `config.json`, from which LeRobot learns which plug-in to use and the action's width.

    Other keys in an existing file are kept. A file that belongs to another program is left alone.
    """
    path = folder / "config.json"
    try:
        stored = json.loads(path.read_bytes()) if path.exists() else {"type": "objdream"}
    except ValueError:
        stored = None
    if not isinstance(stored, dict) or stored.get("type") != "objdream":
        return
    spec = read_header(folder / f"{STAGE_KINDS[2]}.safetensors").info["spec"]
    action = {"type": "ACTION", "shape": [len(spec["actions"]["centre"])]}
    updated = stored | {"output_features": {"action": action}}
    if updated != stored:
        write_text(path, json.dumps(updated))


def _refuse_local_models(models: list[str], parser: str) -> None:
    """Raises an error if a pretrained model is a folder on this machine, and not a name on the Hub."""
    folders = [name for name in [*models, parser] if Path(name).expanduser().is_absolute()]
    if not folders:
        return
    fix = (
        "add --set annotate.parser=OWNER/NAME to name a parser on the Hub"
        if folders == [parser]
        else "copy the whole run instead, and put that model's folder at the same path on the other machine"
    )
    raise ObjDreamError(
        f"the policy needs the folder {folders[0]}, but a saved policy can refer only to models on the Hub: {fix}",
        ErrorCode.INVALID_SETTING,
    )


def _portable_settings(preset: str, parser: str) -> dict[str, Any]:
    """Returns overrides that reset the settings which describe this machine or name its files."""
    return {
        "device": "auto",
        "precision": "auto",
        "compile": None,
        "interlocks": dict(InterlocksConfig()),
        "training.start_from": None,
        "annotate": preset_config(preset).annotate.model_dump() | {"parser": parser},
    }


def _pretrained_models(policy: Header) -> list[str]:
    return list(dict.fromkeys(attrgetter(name)(policy.config) for name in policy_models(policy.config)))
