"""Times each training stage beside the same one trained the StarVLA way, on true-size random weights and drawn video.

A stage's speedup is over its preset's whole schedule, worked out from the time of a step with its data loading and
augmentation. ObjDream's side is also charged for loading, building its caches and compiling. `speedup` is the lowest.
"""

import gc
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from drawn_runs import STAGES, annotated_run, train_briefly
from machine import hardware, json_option, peak_gpu_gb, show
from objdream.core.cli import PRESETS
from objdream.core.config.overrides import read_overrides
from objdream.core.config.schema import Config
from objdream.core.runtime.device import pick_device, pick_dtype
from objdream.core.train.loop import Trainer
from objdream.core.train.stage import Stage
from objdream.core.train.state import TrainState
from objdream.core.utils.files import remove
from random_models import random_config
from reference_training import REFERENCE_STAGES

WARMUP_STEPS = 2


def timed(stage: Stage, steps: int) -> dict[str, Any]:
    gc.collect()
    peak_gpu_gb()
    marks = [time.perf_counter()]
    trainer = Trainer(stage, TrainState())
    with trainer.batches() as batches:
        for count in WARMUP_STEPS, steps:
            losses = [trainer.step(next(batches)) for _ in range(count)]  # each waits for its loss
            marks.append(time.perf_counter())
    step_s = (marks[2] - marks[1]) / steps
    return {
        "setup_seconds": marks[1] - marks[0],
        "step_seconds": step_s,
        "samples_per_second": stage.schedule.batch_size / step_s,
        "loss": losses[-1]["total"],
        "plan": trainer.plan.describe(1),
        "peak_gpu_gb": peak_gpu_gb(),
    }


def benchmark(
    config: Config, folder: Path, episodes: int, steps: int, numbers: list[int], baseline: bool = True
) -> dict[str, Any]:
    run = annotated_run(folder, config, episodes)
    result = {}
    for number in range(1, max(numbers) + 1):
        if number in numbers:
            stage = STAGES[number](run)
            own = result[f"stage{number}"] = {
                "schedule_steps": stage.schedule.steps,
                "batch_size": stage.schedule.batch_size,
            }
            own["tuned"] = timed(stage, steps)
            del stage
        if number in numbers and baseline:
            eager = run.with_settings({"compile": False})
            own["reference"] = timed(REFERENCE_STAGES[number](eager), max(2, steps // 4))
            whole = own["tuned"]["setup_seconds"] + own["schedule_steps"] * own["tuned"]["step_seconds"]
            own["speedup"] = own["schedule_steps"] * own["reference"]["step_seconds"] / whole
        if number < max(numbers):
            train_briefly(run, number)
    remove(folder)
    return result


@click.command(help=__doc__)
@click.option("--preset", type=click.Choice(PRESETS), default="tiny", show_default=True)
@click.option("--episodes", type=click.IntRange(10), help="Of 25 frames.  [default: 400 for tiny, or 20]")
@click.option("--steps", type=click.IntRange(2), help="To time.  [default: 40 for tiny, or 4]")
@click.option("--stage", "numbers", type=click.IntRange(1, 3), multiple=True, help="Time just these.")
@click.option("--scaling/--no-scaling", default=None, help="Also with a tenth of the episodes.  [default: for tiny]")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE")
@json_option
def main(
    preset: str,
    episodes: int | None,
    steps: int | None,
    numbers: tuple[int, ...],
    scaling: bool | None,
    assignments: tuple[str, ...],
    as_json: bool,
) -> None:
    is_tiny = preset == "tiny"
    numbers = list(numbers or STAGES)
    episodes = episodes or (400 if is_tiny else 20)
    steps = steps or (40 if is_tiny else 4)
    with tempfile.TemporaryDirectory() as scratch:
        config = random_config(preset, Path(scratch), read_overrides(None, assignments))
        stages = benchmark(config, Path(scratch) / "all", episodes, steps, numbers)
        if is_tiny if scaling is None else scaling:
            for name, fewer in benchmark(config, Path(scratch) / "few", episodes // 10, steps, numbers, False).items():
                stages[name]["step_time_over_a_tenth_of_the_episodes"] = (
                    stages[name]["tuned"]["step_seconds"] / fewer["tuned"]["step_seconds"]
                )
    machine = {"hardware": hardware(pick_device(config)), "precision": str(pick_dtype(config)).removeprefix("torch.")}
    show(
        {
            "preset": preset,
            **machine,
            "episodes": episodes,
            "speedup": min(each["speedup"] for each in stages.values()),
            **stages,
        },
        as_json,
    )


if __name__ == "__main__":
    main()
