"""Scripted demonstrations as a dataset, with the first-frame boxes that annotation starts from."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from objdream.core.data.masks import BOX, mask_geometry
from objdream.core.data.phrases import GRIPPER
from objdream.core.errors import ObjDreamError
from objdream.core.utils.files import atomic, digest, new_folder, remove, require_new
from objdream.core.utils.progress import progress
from objdream.sim.environment import COLLECTING, Attempt
from objdream.sim.recorder import Demonstration, Robot, record
from objdream.sim.worker import Hosting, simulators

BOXES_FILE = "boxes.json"
MOST_ATTEMPTS = 50


def collect(
    teacher: str, style: tuple[Any, ...], folder: Path, episodes: int, seed: int, hosting: Hosting
) -> dict[str, Any]:
    """`teacher` names a `Teacher`, which is made from `style`. Episodes wait beside `folder` until all are there."""
    require_new(folder)
    target = folder.resolve()
    waiting = target.with_name(f".{target.name}.episodes")
    paths = [waiting / f"{digest(teacher, style, seed)}-{episode}.npz" for episode in range(episodes)]
    missing = [episode for episode, path in enumerate(paths) if not path.exists()]

    def demonstrate(worker: Any, episode: int) -> None:
        rngs = (np.random.default_rng([COLLECTING, seed, episode, number]) for number in range(MOST_ATTEMPTS))
        if not (attempt := next(filter(None, (worker.attempt(episode, rng) for rng in rngs)), None)):
            raise ObjDreamError(f"the demonstrator failed episode {episode} {MOST_ATTEMPTS} times")
        _save(paths[episode], robot, attempt)
        advance()

    with simulators(hosting, teacher, *style) as pool:
        robot = pool.workers[0].describe()
        with progress("Collecting", episodes, episodes - len(missing)) as advance:
            pool.run(demonstrate, missing)
    with new_folder(folder, last="data") as partial:
        frames = record(partial, robot, (_load(path, robot) for path in paths))
        boxes = {episode: _boxes(path) for episode, path in enumerate(paths)}
        (partial / BOXES_FILE).write_text(json.dumps({"camera": robot.cameras[0], "episodes": boxes}))
    remove(waiting)
    return {"dataset": folder, "boxes": folder / BOXES_FILE, "episodes": episodes, "frames": frames}


def _save(path: Path, robot: Robot, attempt: Attempt) -> None:
    shown, masks = attempt.demonstration, np.stack(list(attempt.masks.values()))
    with atomic(path) as partial:
        np.savez(
            partial,
            instruction=shown.instruction,
            images=[[each[camera] for camera in robot.cameras] for each in shown.images],
            states=shown.states,
            actions=shown.actions,
            phrases=list(attempt.masks),
            boxes=np.round(mask_geometry(masks)[:, BOX] * np.tile(robot.image_size[::-1], 2)).astype(int),
        )


def _load(path: Path, robot: Robot) -> Demonstration:
    with np.load(path) as stored:
        images = [dict(zip(robot.cameras, views, strict=True)) for views in stored["images"]]
        return Demonstration(str(stored["instruction"]), images, stored["states"], stored["actions"])


def _boxes(path: Path) -> list[dict[str, Any]]:
    with np.load(path) as stored:
        return [
            {"phrase": phrase, "role": "robot" if phrase == GRIPPER else "object", "box": box}
            for phrase, box in zip(stored["phrases"].tolist(), stored["boxes"].tolist(), strict=True)
        ]
