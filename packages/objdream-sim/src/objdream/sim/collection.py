"""Records a scripted expert's demonstrations as a dataset, with the first-frame boxes that annotation starts from."""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np

from objdream.core.data.masks import BOX, mask_geometry
from objdream.core.data.phrases import GRIPPER
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.utils.files import atomic, digest, new_folder, remove, require_new
from objdream.core.utils.progress import progress
from objdream.sim.environment import COLLECTING, Attempt
from objdream.sim.recorder import Demonstration, Robot, record
from objdream.sim.worker import WorkerOptions, worker_pool

BOXES_FILE = "boxes.json"
MAX_ATTEMPTS = 50


def collect(
    expert: str, expert_args: tuple[Any, ...], folder: Path, episodes: int, seed: int, worker_options: WorkerOptions
) -> dict[str, Any]:
    """Records `episodes` demonstrations as a dataset in `folder`, and returns a summary.

    `expert` is the `module:class` of a `ScriptedExpert`, which is created from `expert_args`. Finished episodes are
    stored in a hidden folder beside `folder` until all are recorded, so that an interrupted collection can resume.
    """
    require_new(folder)
    target = folder.resolve()
    staging = target.with_name(f".{target.name}.episodes")
    paths = [staging / f"{digest(expert, expert_args, seed)}-{episode}.changes.npz" for episode in range(episodes)]
    missing = [episode for episode, path in enumerate(paths) if not path.exists()]

    def demonstrate(worker: Any, episode: int) -> None:
        for number in range(MAX_ATTEMPTS):
            if attempt := worker.attempt(episode, np.random.default_rng([COLLECTING, seed, episode, number])):
                _save(paths[episode], robot, attempt)
                advance()
                return
        raise ObjDreamError(
            f"the scripted expert failed all {MAX_ATTEMPTS} attempts at episode {episode}: try another --seed",
            ErrorCode.SIMULATOR_FAILED,
        )

    with worker_pool(worker_options, expert, *expert_args) as pool:
        robot = pool.workers[0].describe()
        with progress("Collecting", episodes, episodes - len(missing)) as advance:
            pool.run(demonstrate, missing)
    with new_folder(folder, last="data") as partial:
        frames = record(partial, robot, (_load(path, robot) for path in paths))
        boxes = {episode: _boxes(path) for episode, path in enumerate(paths)}
        (partial / BOXES_FILE).write_text(json.dumps({"camera": robot.cameras[0], "episodes": boxes}))
    remove(staging)
    return {"dataset": folder, "boxes": folder / BOXES_FILE, "episodes": episodes, "frames": frames}


def _save(path: Path, robot: Robot, attempt: Attempt) -> None:
    demonstration = attempt.demonstration
    masks = np.stack(list(attempt.masks.values()))
    images = np.array([[views[camera] for camera in robot.cameras] for views in demonstration.images])
    with atomic(path) as partial:
        np.savez_compressed(
            partial,
            instruction=demonstration.instruction,
            # Most pixels never change, so differences compress well. uint8 wraps around, which loses nothing.
            changes=np.diff(images, axis=0, prepend=np.zeros_like(images[:1])),
            states=demonstration.states,
            actions=demonstration.actions,
            phrases=list(attempt.masks),
            boxes=np.round(mask_geometry(masks)[:, BOX] * np.tile(robot.image_size[::-1], 2)).astype(int),
        )


def _load(path: Path, robot: Robot) -> Demonstration:
    with np.load(path) as stored:
        frames = itertools.accumulate(stored["changes"])
        images = [dict(zip(robot.cameras, views, strict=True)) for views in frames]
        return Demonstration(str(stored["instruction"]), images, stored["states"], stored["actions"])


def _boxes(path: Path) -> list[dict[str, Any]]:
    with np.load(path) as stored:
        return [
            {"phrase": phrase, "role": "robot" if phrase == GRIPPER else "object", "box": box}
            for phrase, box in zip(stored["phrases"].tolist(), stored["boxes"].tolist(), strict=True)
        ]
