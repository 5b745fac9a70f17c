"""`objdream demo`: the whole pipeline, through the same commands that a user would type."""

import json
import time

import click

from objdream.core.cli import Options, Result, command


@command("demo", folder="demo")
@click.option("--demonstrations", type=click.IntRange(1), default=50, show_default=True, help="Episodes to collect.")
@click.option("--episodes", type=click.IntRange(1), default=100, show_default=True, help="Episodes to evaluate.")
def demo(options: Options, demonstrations: int, episodes: int) -> Result:
    """Collect, annotate, train, export and evaluate in a simulated tabletop. Run again, it resumes.

    It takes the defaults of the `tiny` preset, and needs no GPU. The dataset and the report go into the run folder.

    \b
    Example:
      objdream demo --run first_try
    """
    from objdream.core.commands.subcommands import objdream
    from objdream.core.utils.progress import say

    options.check_settings()
    started, folder = time.monotonic(), options.folder
    dataset = folder / "dataset"
    overrides = {"preset": "tiny"} | options.overrides()
    settings = [f"--preset={overrides.pop('preset')}"]
    settings += [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]
    if not dataset.exists():
        objdream("collect", "tabletop", dataset, "--episodes", demonstrations)
    objdream("annotate", dataset, "--boxes", dataset / "boxes.json", *settings, "--run", folder)
    objdream("train", "--run", folder)
    objdream("export", "--onnx", "--run", folder)
    score = objdream("eval", "tabletop", "--backend", "onnx", "--episodes", episodes, "--run", folder)
    say("\nTo see the score collapse, repeat that with `--control blank-images` or `--control wrong-instruction`.\n")
    kept = {key: score[key] for key in ("success_rate", "interval_95", "episodes", "report")}
    return kept | {"minutes": (time.monotonic() - started) / 60}
