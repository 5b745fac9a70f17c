"""The tabletop's physics, cameras and task. The gripper holds things by friction alone."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from objdream.core.errors import ObjDreamError, first_line

if sys.platform == "linux":
    os.environ.setdefault("MUJOCO_GL", "egl")  # read when mujoco is imported

import mujoco

OBJECTS = ("red cube", "yellow cube", "green cylinder", "purple cylinder", "blue ball", "orange ball")
DESTINATIONS = ("white plate", "pink plate", "teal tray")
HAND = ("hand", "left finger", "right finger")
CAMERAS = {"observation.images.front": "front", "observation.images.wrist": "wrist"}
EXTERNAL_CAMERA = "observation.images.front"
ACTION_NAMES = ("dx", "dy", "dz", "close")  # metres; the gripper closes above 0.5
STATE_NAMES = ("x", "y", "z", "opening")  # metres

FPS = 10
IMAGE_SIZE = (128, 128)
MAX_STEPS = 60
MAX_MOVE_M = 0.04
OPEN_M = 0.09
ON_DESTINATION_M = 0.045
_TABLE = np.array([0.16, 0.14])  # half the area on which things start
_REACH = np.array([[-0.22, -0.2, 0.018], [0.22, 0.2, 0.2]])


@dataclass(frozen=True)
class Task:
    target: str
    destination: str
    distractors: tuple[str, ...]

    def instruction(self, target: str | None = None) -> str:
        return f"put the {target or self.target} on the {self.destination}"


class Tabletop:
    """Three of six objects and two of three destinations, at random places."""

    task: Task

    def __init__(self) -> None:
        self.model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name("scene.xml")))
        self.data = mujoco.MjData(self.model)
        try:
            self._renderer = mujoco.Renderer(self.model, *IMAGE_SIZE)
        except Exception as error:  # each OpenGL back end fails in its own way
            raise ObjDreamError(
                f"MuJoCo cannot render ({first_line(error)}): install EGL with `make gl`, or set MUJOCO_GL"
            ) from error
        self._substeps = round(1 / FPS / self.model.opt.timestep)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._renderer.close()

    def reset(self, rng: np.random.Generator) -> None:
        objects = [str(name) for name in rng.permutation(OBJECTS)[:3]]
        destinations = [str(name) for name in rng.permutation(DESTINATIONS)[:2]]
        self.task = Task(objects[0], destinations[0], tuple(objects[1:]))
        places = dict(zip(destinations + objects, _scatter(rng, [0.058] * 2 + [0.046] * 3), strict=True))

        mujoco.mj_resetData(self.model, self.data)
        for number, name in enumerate(OBJECTS + DESTINATIONS):
            x, y = places.get(name, (0.2 * number, -1.5))  # the rest wait behind the cameras
            if name in OBJECTS:
                yaw = rng.uniform(-0.4, 0.4)
                self.data.joint(name).qpos = [x, y, 0.023, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)]
            else:
                self.data.mocap_pos[self.model.body(name).mocapid[0]] = [x, y, 0]
        self.data.qpos[:5] = [*rng.uniform([-0.12, -0.02, 0.1], [0.12, 0.1, 0.14]), OPEN_M / 2, OPEN_M / 2]
        self.step(np.zeros(4))

    def step(self, action: np.ndarray) -> None:
        """Move the hand by action[:3], within its speed and reach, and open or close it."""
        start = self.data.qpos[:3].copy()
        goal = np.clip(start + np.clip(action[:3], -MAX_MOVE_M, MAX_MOVE_M), *_REACH)
        self.data.ctrl[3:] = 0 if action[3] > 0.5 else OPEN_M / 2
        # The ramp ends early, so that the hand is nearly at rest when the cameras look.
        for share in np.minimum(np.linspace(0, 1.8, self._substeps), 1):
            self.data.ctrl[:3] = start + share * (goal - start)
            mujoco.mj_step(self.model, self.data)
        mujoco.mj_forward(self.model, self.data)

    def state(self) -> np.ndarray:
        """float32 [4], as in `STATE_NAMES`."""
        return np.array([*self.data.qpos[:3], self.data.qpos[3:5].sum()], np.float32)

    def images(self) -> dict[str, np.ndarray]:
        """uint8 [H, W, 3] by camera."""
        return {camera: self._render(camera) for camera in CAMERAS}

    # The simulator's truth. It makes demonstrations, first-frame boxes and scores, and never reaches a policy.

    def position(self, body: str) -> np.ndarray:
        return self.data.body(body).xpos.copy()

    def succeeded(self) -> bool:
        """Whether the target rests on its destination, let go of."""
        target = self.task.target
        offset = self.position(target) - self.position(self.task.destination)
        at_rest = np.linalg.norm(self.data.joint(target).qvel[:3]) < 0.05
        released = self.state()[3] > 0.8 * OPEN_M
        return bool(np.linalg.norm(offset[:2]) < ON_DESTINATION_M and offset[2] < 0.032 and at_rest and released)

    def masks(self) -> np.ndarray:
        """bool [3, H, W]: the target, the destination and the gripper, in the external view."""
        self._renderer.enable_segmentation_rendering()
        geoms = self._render(EXTERNAL_CAMERA)[..., 0]
        self._renderer.disable_segmentation_rendering()
        bodies = np.where(geoms >= 0, self.model.geom_bodyid[geoms], -1)
        groups = [self.task.target], [self.task.destination], HAND
        return np.stack([np.isin(bodies, [self.model.body(name).id for name in group]) for group in groups])

    def _render(self, camera: str) -> np.ndarray:
        self._renderer.update_scene(self.data, CAMERAS[camera])
        return self._renderer.render()


def _scatter(rng: np.random.Generator, radii: list[float]) -> np.ndarray:
    """[N, 2] places at which discs of `radii` do not overlap."""
    apart = np.add.outer(radii, radii) * (1 - np.eye(len(radii)))
    while True:
        places = rng.uniform(-_TABLE, _TABLE, (len(radii), 2))
        if (np.linalg.norm(places[:, None] - places, axis=-1) >= apart).all():
            return places
