"""Saving a policy in the Hugging Face Hub's layout: a run folder with only what a rollout needs, and a model card."""

import json
import textwrap
from operator import attrgetter
from pathlib import Path

from huggingface_hub import ModelCardData

from objdream.core.config.overrides import override, preset_config
from objdream.core.config.schema import InterlocksConfig, policy_models
from objdream.core.errors import ObjDreamError
from objdream.core.storage.artifacts import Header, read_header, read_tensors, save_artifact
from objdream.core.storage.layout import OBSERVATIONS_FILE, RUN_FILE, STAGE_KINDS
from objdream.core.storage.run import Run
from objdream.core.utils.files import new_folder, require_new, write_text

CARD_INSTRUCTIONS = 20
CARD = """---
{metadata}
---

# An ObjDream policy

An object-centric vision-language-action policy of the `{preset}` preset. It returns {horizon} actions of {actions} \
numbers at {fps:g} Hz, from a state of {states} numbers and {views} upright RGB views. It suits only the robot, the \
cameras and the units that it was trained on.

```python
from objdream.vla import Policy

rollout = Policy.load("OWNER/NAME").start(instruction)  # or this folder's path
actions = rollout.act(images={{camera: frame}}, state=state)
```

`objdream serve --run OWNER/NAME` serves it over openpi's protocol.

## Cameras

{cameras}

## Training instructions

{instructions}

## Training

{stages}

## Pretrained models

{models}
"""


def save_policy(run: Run, folder: Path, with_observations: bool = False) -> list[str]:
    """Nothing of this machine's paths goes with it, nor any picture unless `with_observations`."""
    require_new(folder)
    policy = run.require(2)
    stages = [
        n for n in STAGE_KINDS if n == 2 or STAGE_KINDS[n] in policy.parents or (n == 3 and run.artifact(n).exists())
    ]
    headers = {n: run.require(n) for n in stages}
    if folders := [
        name for name in [*_models(policy), run.config.annotate.parser] if Path(name).expanduser().is_absolute()
    ]:
        fix = (
            "name one on the Hub with --set annotate.parser"
            if folders == [run.config.annotate.parser]
            else "copy the run"
        )
        raise ObjDreamError(f"the policy needs the folder {folders[0]}, which no other machine has: {fix}")
    annotating = preset_config(policy.config.preset).annotate.model_dump() | {"parser": run.config.annotate.parser}
    local = {
        "device": "auto",
        "precision": "auto",
        "compile": None,
        "interlocks": dict(InterlocksConfig()),
        "training.start_from": None,
        "annotate": annotating,
    }
    saved_as: dict[str, str] = {}  # a copy has another hash if its header was brought up to date on reading
    with new_folder(folder, last=RUN_FILE) as partial:
        partial.mkdir()
        for path in [*map(run.artifact, stages), *[run.results / OBSERVATIONS_FILE] * with_observations]:
            header = read_header(path)
            parents = {name: saved_as.get(own, own) for name, own in header.parents.items()}
            copy = header.model_copy(update={"config": override(header.config, local), "parents": parents})
            saved_as[header.hash] = save_artifact(partial / path.name, copy, read_tensors(path, "pt")).hash
        Run(partial, override(headers[stages[-1]].config, local)).save()
        write_lerobot_file(partial)
        (partial / "README.md").write_text(_card(headers), encoding="utf-8")
    return sorted(path.name for path in folder.iterdir())


def write_lerobot_file(folder: Path) -> None:
    """Writes the file by which LeRobot finds its plug-in and the action's width. Other keys in it are kept."""
    path = folder / "config.json"
    try:
        stored = json.loads(path.read_bytes()) if path.exists() else {"type": "objdream"}
    except ValueError:
        stored = None
    if not isinstance(stored, dict) or stored.get("type") != "objdream":  # it is another program's
        return
    spec = read_header(folder / f"{STAGE_KINDS[2]}.safetensors").info["spec"]
    action = {"type": "ACTION", "shape": [len(spec["actions"]["centre"])]}
    mended = stored | {"output_features": {"action": action}}
    if mended != stored:
        write_text(path, json.dumps(mended))


def _models(policy: Header) -> list[str]:
    return list(dict.fromkeys(attrgetter(name)(policy.config) for name in policy_models(policy.config)))


def _card(headers: dict[int, Header]) -> str:
    def verbatim(lines: list[str]) -> str:  # an indented block, in which nothing is markup
        return textwrap.indent("\n".join(" ".join(line.split()) for line in lines), "    ")

    config, spec = headers[2].config, headers[2].info["spec"]
    known = list(spec["phrases"]["entries"])
    base = None if config.vlm.architecture else config.vlm.model.partition("@")[0]
    tags = ["objdream", "vision-language-action"]
    return CARD.format(
        metadata=ModelCardData(library_name="objdream", pipeline_tag="robotics", base_model=base, tags=tags).to_yaml(),
        preset=config.preset,
        horizon=spec["horizon"],
        fps=spec["fps"],
        actions=len(spec["actions"]["centre"]),
        states=len(spec["states"]["centre"]),
        views=len(spec["cameras"]),
        cameras=verbatim([f"{name}: {size[1]} x {size[0]}" for name, size in spec["cameras"].items()]),
        instructions=verbatim(
            known[:CARD_INSTRUCTIONS]
            + [f"and {len(known) - CARD_INSTRUCTIONS} more"] * (len(known) > CARD_INSTRUCTIONS)
        ),
        stages="\n".join(f"- Stage {n}: {header.info['training']['steps']:,} steps" for n, header in headers.items()),
        models=verbatim(_models(headers[2])),
    )
