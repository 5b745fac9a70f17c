"""`objdream demo`: the whole pipeline, through the same commands that a user would type."""

import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import click

from objdream.core.cli import Options, Result, command
from objdream.core.errors import ObjDreamError

RECIPE = Path(__file__).parents[1] / "presets" / "demo.yaml"


@command("demo", folder="demo")
@click.option("--demonstrations", type=click.IntRange(1), default=400, show_default=True, help="Episodes to collect.")
@click.option("--episodes", type=click.IntRange(1), default=50, show_default=True, help="Episodes to evaluate.")
def demo(options: Options, demonstrations: int, episodes: int) -> Result:
    """Collect, annotate, train, export and evaluate in a simulated tabletop. Run again, it resumes.

    It needs no GPU. The dataset and the report go into the run folder.
    """
    import yaml

    from objdream.core.progress import say
    from objdream.core.settings import merge, read_overrides

    options.check_settings()
    started, folder = time.monotonic(), options.folder
    dataset, recipe = folder / "dataset", folder / "demo.yaml"
    folder.mkdir(parents=True, exist_ok=True)
    recipe.write_text(yaml.safe_dump(merge(read_overrides(RECIPE), options.overrides())), encoding="utf-8")

    def objdream(*words: object) -> Result:
        arguments = list(map(str, words))
        say(f"\n$ objdream {shlex.join(arguments)}")
        done = subprocess.run([sys.executable, "-m", "objdream.core", *arguments, "--json"], stdout=subprocess.PIPE)
        if done.returncode:
            raise ObjDreamError(f"the demo stopped in `objdream {arguments[0]}`: run it again to resume")
        return json.loads(done.stdout)

    if not dataset.exists():
        objdream("collect", "tabletop", dataset, "--episodes", demonstrations)
    objdream("annotate", dataset, "--boxes", dataset / "boxes.json", "--config", recipe, "--run", folder)
    objdream("train", "--stage", "all", "--run", folder)
    objdream("export", "--onnx", "--run", folder)
    score = objdream("eval", "tabletop", "--backend", "onnx", "--episodes", episodes, "--run", folder)
    say("\nTo see the score collapse, repeat that with `--control blank-images` or `--control wrong-instruction`.\n")
    kept = {key: score[key] for key in ("success_rate", "interval_95", "episodes", "report")}
    return kept | {"minutes": (time.monotonic() - started) / 60}
