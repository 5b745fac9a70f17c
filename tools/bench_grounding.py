"""Measures grounding by example against a simulator's first-frame boxes.

Each object gets one true box, from an episode that is drawn at random. The boxes that are found in the other episodes
count as right if their IoU with the true ones is over 0.5. This is repeated with other exemplar episodes.

\b
tabletop:       The tabletop with eight things on it, at 128 px.
libero_object:  The scenes of `objdream collect libero`, at 128 px. Half have the objects' places shuffled.
libero_spatial: Scenes with two identical bowls, at 256 px. Only its place tells the bowl that a task means, so each
                task gets its own boxes.
libero_10:      Ten tasks in different rooms, at 256 px. Each task gets its own boxes.
"""

import itertools
import json
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from machine import hardware, json_option, show
from objdream.annotate.by_example import Prompts, find_by_example
from objdream.annotate.jobs import Jobs
from objdream.annotate.prompts import Prompt, box_iou
from objdream.core import open_dataset
from objdream.core.cli import PRESETS
from objdream.core.config.overrides import preset_config
from objdream.core.config.schema import Config
from objdream.core.data.dataset import Dataset
from objdream.core.data.phrases import GRIPPER
from objdream.core.runtime.device import pick_device
from objdream.core.runtime.distributed import DistributedContext
from objdream.sim.recorder import Demonstration, Robot, record
from objdream.sim.worker import WorkerOptions, worker_pool

CAMERA = "front"
RIGHT_IOU = 0.5

Truth = list[dict[str, Any]]  # The true box of each phrase in each episode.


class Suite(NamedTuple):
    """The class that draws a suite's scenes, its arguments, and whether each task gets its own exemplars."""

    factory: str
    arguments: tuple[Any, ...] = ()
    per_task: bool = False


class Outcome(NamedTuple):
    """The result for one object in one episode. An object that is not found is wrong and flagged."""

    trial: int
    phrase: str
    is_right: bool
    is_flagged: bool


SUITES = {
    "tabletop": Suite("ClutteredTabletop"),
    "libero_object": Suite("Libero", ("libero_object", 128)),
    "libero_spatial": Suite("Libero", ("libero_spatial", 256), per_task=True),
    "libero_10": Suite("Libero", ("libero_10", 256), per_task=True),
}


def record_scenes(folder: Path, suite: Suite, tasks: list[int], count: int, seed: int, python: str) -> None:
    """Records `count` scenes of each task as a dataset of still videos, and writes their true boxes beside it."""
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    scenes = []
    with worker_pool(WorkerOptions(1, python), f"grounding_scenes:{suite.factory}", *suite.arguments) as pool:
        for task, number in itertools.product(tasks, range(count)):
            rng_of_attempts = (np.random.default_rng([seed, task, number, attempt]) for attempt in itertools.count())
            scenes.append(next(filter(None, (pool.workers[0].draw(task, number, rng) for rng in rng_of_attempts))))
    rows = np.arange(2, dtype=np.float32)[:, None]
    demonstrations = [Demonstration(text, [{CAMERA: frame}] * len(rows), rows, rows) for text, frame, _ in scenes]
    record(folder / "data", Robot("still", 10, [CAMERA], scenes[0][1].shape[:2], ["x"], ["x"]), demonstrations)
    (folder / "truth.json").write_text(json.dumps([boxes for *_, boxes in scenes]))


def one_box_each(dataset: Dataset, truth: Truth, per_task: bool, trial: int) -> Prompts:
    """Returns every episode's prompts. Only one has a box for each object, or for each object of each task."""
    prompts: Prompts = {}
    given = set()
    for index in np.random.default_rng(trial).permutation(len(truth)).tolist():
        for phrase, box in truth[index].items():
            key = phrase, dataset[index].instruction if per_task else ""
            prompt = Prompt(phrase=phrase, role="robot" if phrase == GRIPPER else "object", box=None, object_id=phrase)
            if key not in given:
                prompt = prompt.model_copy(update={"box": tuple(box), "origin": "file"})
            prompts.setdefault(index, []).append(prompt)
            given.add(key)
    return prompts


def measure(folder: Path, suite: Suite, config: Config, trials: int) -> dict[str, Any]:
    """Grounds the scenes in `folder` once for each trial, and returns the scores and the time of each trial."""
    dataset = open_dataset(folder / "data")
    truth = json.loads((folder / "truth.json").read_text())
    outcomes = []
    seconds = []
    for trial in range(trials):
        prompts = one_box_each(dataset, truth, suite.per_task, trial)
        exemplars = {index: [prompt for prompt in prompts[index] if prompt.box] for index in prompts}
        started = time.monotonic()
        found = find_by_example(Jobs(folder, DistributedContext()), dataset, CAMERA, config, prompts, exemplars)
        seconds.append(round(time.monotonic() - started, 1))
        outcomes += [
            Outcome(
                trial,
                prompt.phrase,
                prompt.frame == 0 and box_iou(prompt.box, truth[index][prompt.phrase]) > RIGHT_IOU,
                prompt.is_doubtful or not prompt.box,
            )
            for index in found
            for prompt in found[index]
            if not prompt.is_from_user
        ]
    wrong = [outcome for outcome in outcomes if not outcome.is_right]
    return {
        "episodes": len(dataset),
        "right": share([outcome.is_right for outcome in outcomes]),
        "right_without_grippers": share([outcome.is_right for outcome in outcomes if outcome.phrase != GRIPPER]),
        "right_by_trial": [
            share([outcome.is_right for outcome in outcomes if outcome.trial == trial]) for trial in range(trials)
        ],
        "wrong_flagged": share([outcome.is_flagged for outcome in wrong]),
        "right_flagged": share([outcome.is_flagged for outcome in outcomes if outcome.is_right]),
        "wrong_by_phrase": Counter(outcome.phrase for outcome in wrong),
        "seconds_by_trial": seconds,
    }


def share(flags: list[bool]) -> str:
    return f"{sum(flags)} of {len(flags)} ({np.mean(flags):.1%})" if flags else "0 of 0"


@click.command(help=__doc__)
@click.argument("name", type=click.Choice(list(SUITES)))
@click.option("--tasks", default="0123456789", show_default=True, help="One digit for each task.")
@click.option("--scenes", default=8, show_default=True, help="The number of scenes of each task.")
@click.option("--seed", default=2, show_default=True, help="The defaults were tuned on the seeds 1 and 100.")
@click.option("--trials", default=3, show_default=True, help="The number of choices of the exemplar episodes.")
@click.option("--preset", type=click.Choice(PRESETS), default="tiny", show_default=True)
@click.option("--python", default=sys.executable, help="The Python in which the simulator is installed.")
@click.option("--keep", type=click.Path(path_type=Path), help="A folder that keeps scenes and features for next time.")
@json_option
def main(
    name: str,
    tasks: str,
    scenes: int,
    seed: int,
    trials: int,
    preset: str,
    python: str,
    keep: Path | None,
    as_json: bool,
) -> None:
    config = preset_config(preset)
    with tempfile.TemporaryDirectory() as temporary:
        folder = (keep or Path(temporary)) / f"{name}-{tasks}-{scenes}-{seed}"
        if not (folder / "truth.json").exists():
            record_scenes(folder, SUITES[name], list(map(int, tasks)), scenes, seed, python)
        show(measure(folder, SUITES[name], config, trials) | {"hardware": hardware(pick_device(config))}, as_json)


if __name__ == "__main__":
    main()
