"""Writes the model card, which is the README of a saved policy."""

import textwrap

from huggingface_hub import ModelCardData

from objdream.core.storage.artifacts import Header

MAX_LISTED_INSTRUCTIONS = 20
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


def model_card(headers: dict[int, Header], models: list[str]) -> str:
    """Returns the card's Markdown, from the header of each trained stage and the names of the pretrained `models`."""
    config = headers[2].config
    spec = headers[2].info["spec"]
    instructions = list(spec["phrases"]["entries"])
    listed = instructions[:MAX_LISTED_INSTRUCTIONS]
    if len(instructions) > len(listed):
        listed.append(f"and {len(instructions) - len(listed)} more")
    base = None if config.vlm.architecture else config.vlm.model.partition("@")[0]
    tags = ["objdream", "vision-language-action"]
    stages = [f"- Stage {stage}: {header.info['training']['steps']:,} steps" for stage, header in headers.items()]
    return CARD.format(
        metadata=ModelCardData(library_name="objdream", pipeline_tag="robotics", base_model=base, tags=tags).to_yaml(),
        preset=config.preset,
        horizon=spec["horizon"],
        fps=spec["fps"],
        actions=len(spec["actions"]["centre"]),
        states=len(spec["states"]["centre"]),
        views=len(spec["cameras"]),
        cameras=_code_block([f"{name}: {width} x {height}" for name, (height, width) in spec["cameras"].items()]),
        instructions=_code_block(listed),
        stages="\n".join(stages),
        models=_code_block(models),
    )


def _code_block(lines: list[str]) -> str:
    """Indents the lines, so that Markdown shows them exactly as they are."""
    return textwrap.indent("\n".join(" ".join(line.split()) for line in lines), "    ")
