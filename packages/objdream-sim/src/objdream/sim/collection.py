"""Scripted demonstrations of the tabletop, with the first-frame boxes that annotation starts from."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from objdream.core.errors import ObjDreamError
from objdream.core.files import atomic
from objdream.core.masks import BOX, mask_geometry
from objdream.core.phrases import GRIPPER
from objdream.core.progress import progress
from objdream.sim.recorder import Demonstration, Robot, record
from objdream.sim.tabletop import world as tabletop
from objdream.sim.tabletop.demonstrator import demonstrate

BOXES_FILE = "boxes.json"
NOISE_M = 0.005  # added to each move but not recorded, so that demonstrations show how to correct an error
CLOSING_STEPS = 2  # recorded after success, to show the hand leaving
MIN_VISIBLE_PIXELS = 40
_SCENES = 0  # a stream of its own: no evaluation seed gives a demonstration's scene

ROBOT = Robot(
    "tabletop", tabletop.FPS, list(tabletop.CAMERAS), tabletop.IMAGE_SIZE, tabletop.STATE_NAMES, tabletop.ACTION_NAMES
)


def collect_tabletop(folder: Path, episodes: int, seed: int) -> dict[str, Any]:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ObjDreamError(f"{folder} already exists and is not empty: name a new folder")
    boxes: dict[int, list[dict[str, Any]]] = {}

    def demonstrations() -> Iterator[Demonstration]:
        attempts = (_attempt(world, np.random.default_rng([_SCENES, seed, number])) for number in itertools.count())
        for index, (demonstration, objects) in enumerate(itertools.islice(filter(None, attempts), episodes)):
            boxes[index] = objects
            yield demonstration
            advance()

    with tabletop.Tabletop() as world, atomic(folder.resolve()) as partial, progress("Collecting", episodes) as advance:
        frames = record(partial, ROBOT, demonstrations())
        (partial / BOXES_FILE).write_text(json.dumps({"camera": tabletop.EXTERNAL_CAMERA, "episodes": boxes}))
    return {"dataset": folder, "boxes": folder / BOXES_FILE, "episodes": episodes, "frames": frames}


def _attempt(world: tabletop.Tabletop, rng: np.random.Generator) -> tuple[Demonstration, list[dict[str, Any]]] | None:
    """One demonstration and its boxes, or None if it fails or starts with an object hidden."""
    world.reset(rng)
    masks = world.masks()
    if masks.sum((1, 2)).min() < MIN_VISIBLE_PIXELS:
        return None
    corners = np.round(mask_geometry(masks)[:, BOX] * np.tile(tabletop.IMAGE_SIZE[::-1], 2)).astype(int).tolist()
    names = {world.task.target: "object", world.task.destination: "object", GRIPPER: "robot"}
    objects = [{"phrase": name, "role": names[name], "box": box} for name, box in zip(names, corners, strict=True)]

    images, states, actions, closing = [], [], [], 0
    for _ in range(tabletop.MAX_STEPS):
        closing += world.succeeded()
        images.append(world.images())
        states.append(world.state())
        actions.append(demonstrate(world))
        if closing == CLOSING_STEPS:
            return Demonstration(world.task.instruction(), images, np.stack(states), np.stack(actions)), objects
        world.step(actions[-1] + np.append(rng.normal(0, NOISE_M, 3), 0))
    return None
