"""The command `objdream demo`, which runs the whole pipeline through the commands that a user would type."""

import json
import time
from typing import Any

import click

from objdream.core.cli import Options, Result, command


@command("demo", folder="demo")
@click.option(
    "--demonstrations",
    type=click.IntRange(1),
    default=50,
    show_default=True,
    help="The number of demonstrations to collect.",
)
@click.option(
    "--episodes", type=click.IntRange(1), default=100, show_default=True, help="The number of episodes to evaluate."
)
def demo(options: Options, demonstrations: int, episodes: int) -> Result:
    """Collect, annotate, train, export and evaluate on a simulated tabletop.

    The demo uses the `tiny` preset and needs no GPU. It gives each object one box, and the other episodes' boxes are
    found by example. The dataset and the report are written to the run folder. If the demo is interrupted, run the same
    command again to resume it.

    \b
    Example:
      objdream demo --run first_try
    """
    from objdream.core.commands.subcommands import objdream
    from objdream.core.utils.files import write_text
    from objdream.core.utils.progress import say

    options.check_settings()
    started = time.monotonic()
    folder = options.folder
    dataset = folder / "dataset"
    overrides = {"preset": "tiny"} | options.overrides()
    settings = [f"--preset={overrides.pop('preset')}"]
    settings += [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]
    if not dataset.exists():
        objdream("collect", "tabletop", dataset, "--episodes", demonstrations)
    boxes = dataset / "one_box_each.json"
    write_text(boxes, json.dumps(one_box_each(json.loads((dataset / "boxes.json").read_bytes()))))
    objdream("annotate", dataset, "--boxes", boxes, *settings, "--run", folder)
    objdream("train", "--run", folder)
    objdream("export", "--onnx", "--run", folder)
    score = objdream("eval", "tabletop", "--backend", "onnx", "--episodes", episodes, "--run", folder)
    say(
        "\nTo check that the policy needs its cameras and its instruction, repeat the last command with "
        "`--control blank-images` or `--control wrong-instruction`. The score should collapse.\n"
    )
    kept = {key: score[key] for key in ("success_rate", "interval_95", "episodes", "report")}
    return kept | {"minutes": (time.monotonic() - started) / 60}


def one_box_each(boxes: dict[str, Any]) -> dict[str, Any]:
    """Returns the contents of a boxes file with only each object's first box, as a user would have drawn it.

    Only the episodes that have such a box are listed. Their other objects are left to be found by example.
    """
    episodes = {}
    seen: set[str] = set()
    for index, prompts in boxes["episodes"].items():
        phrases = {prompt["phrase"] for prompt in prompts}
        if phrases - seen:
            to_find = {"box": None, "origin": "example"}
            episodes[index] = [prompt | to_find if prompt["phrase"] in seen else prompt for prompt in prompts]
        seen |= phrases
    return boxes | {"episodes": episodes}
