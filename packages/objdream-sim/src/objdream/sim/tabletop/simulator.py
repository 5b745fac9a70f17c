"""The tabletop's physics, cameras and task. The gripper holds objects by friction alone."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mujoco
import numpy as np

from objdream.core.data.phrases import GRIPPER
from objdream.sim.physics import make_renderer, require_stable, true_masks

OBJECTS = ("red cube", "yellow cube", "green cylinder", "purple cylinder", "blue ball", "orange ball")
DESTINATIONS = ("white plate", "pink plate", "teal tray")
HAND = ("hand", "left finger", "right finger")
CAMERAS = {"observation.images.front": "front", "observation.images.wrist": "wrist"}
EXTERNAL_CAMERA = "observation.images.front"
ACTION_NAMES = ("dx", "dy", "dz", "close")  # metres; the gripper closes above 0.5
ABSOLUTE_ACTION_NAMES = ("x", "y", "z", "close")
STATE_NAMES = ("x", "y", "z", "opening")  # metres

FPS = 10
IMAGE_SIZE = (128, 128)
MAX_STEPS = 60
MAX_MOVE_M = 0.04
OPEN_M = 0.09
ON_DESTINATION_M = 0.045
TABLE_HALF_SIZE = np.array([0.16, 0.14])  # half the length and width, in metres, of the area where objects start
HAND_START = np.array([[-0.12, -0.02, 0.1], [0.12, 0.1, 0.14]])
CLEARANCE_M = dict.fromkeys(DESTINATIONS, 0.058) | dict.fromkeys(OBJECTS, 0.046)  # the radius kept free
_REACH = np.array([[-0.22, -0.2, 0.018], [0.22, 0.2, 0.2]])


@dataclass(frozen=True)
class Task:
    """A pick-and-place task: put the target on the destination, and leave the distractors alone."""

    target: str
    destination: str
    distractors: tuple[str, ...]

    def instruction(self, target: str | None = None) -> str:
        """Returns the instruction. If a `target` is given, the instruction names it in place of the true target."""
        return f"put the {target or self.target} on the {self.destination}"


class Tabletop:
    """The tabletop simulator. A scene has three of six objects and two of three destinations, at random positions."""

    task: Task
    places: dict[str, np.ndarray]
    """The starting position (x, y) of every object and destination that is on the table."""

    def __init__(self) -> None:
        self.model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name("scene.xml")))
        self.data = mujoco.MjData(self.model)
        self._renderer = make_renderer(self.model, IMAGE_SIZE)
        self._substeps = round(1 / FPS / self.model.opt.timestep)

    def close(self) -> None:
        self._renderer.close()

    def reset(self, rng: np.random.Generator, change: "Callable[[Tabletop], None] | None" = None) -> None:
        """Draws a new scene and task. `change` applies a distribution shift before the scene settles."""
        objects = [str(name) for name in rng.permutation(OBJECTS)[:3]]
        destinations = [str(name) for name in rng.permutation(DESTINATIONS)[:2]]
        self.task = Task(objects[0], destinations[0], tuple(objects[1:]))
        names = destinations + objects
        self.places = dict(zip(names, _scatter(rng, [CLEARANCE_M[name] for name in names]), strict=True))
        yaws = rng.uniform(-0.4, 0.4, len(OBJECTS))
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[:5] = [*rng.uniform(*HAND_START), OPEN_M / 2, OPEN_M / 2]
        if change:
            change(self)
        for number, name in enumerate(OBJECTS + DESTINATIONS):
            x, y = self.places.get(name, (0.2 * number, -1.5))  # unused objects lie behind the cameras
            if name in OBJECTS:
                self.data.joint(name).qpos = [x, y, 0.023, np.cos(yaws[number] / 2), 0, 0, np.sin(yaws[number] / 2)]
            else:
                self.data.mocap_pos[self.model.body(name).mocapid[0]] = [x, y, 0]
        self.step(np.zeros(4))

    def step(self, action: np.ndarray) -> None:
        """Moves the hand by `action[:3]`, within its speed and reach, and opens or closes it by `action[3]`."""
        start = self.data.qpos[:3].copy()
        goal = np.clip(start + np.clip(action[:3], -MAX_MOVE_M, MAX_MOVE_M), *_REACH)
        self.data.ctrl[3:] = 0 if action[3] > 0.5 else OPEN_M / 2
        # The ramp ends early, so that the hand is nearly at rest when the images are rendered.
        for fraction in np.minimum(np.linspace(0, 1.8, self._substeps), 1):
            self.data.ctrl[:3] = start + fraction * (goal - start)
            mujoco.mj_step(self.model, self.data)
        mujoco.mj_forward(self.model, self.data)
        require_stable(self.data)

    def state(self) -> np.ndarray:
        """Returns the hand's position and opening, float32 [4], in metres."""
        return np.array([*self.data.qpos[:3], self.data.qpos[3:5].sum()], np.float32)

    def images(self) -> dict[str, np.ndarray]:
        """Renders every camera, and returns uint8 [H, W, 3] by camera name."""
        return {camera: self.render(camera) for camera in CAMERAS}

    # The next three methods give the simulator's truth, for demonstrations, boxes and scores. No policy gets it.

    def position(self, body: str) -> np.ndarray:
        return self.data.body(body).xpos.copy()

    def succeeded(self) -> bool:
        """Returns whether the target has been released and rests on its destination.

        The target must be within `ON_DESTINATION_M` of the destination's centre, and the gripper over 80% open.
        """
        target = self.task.target
        offset = self.position(target) - self.position(self.task.destination)
        at_rest = np.linalg.norm(self.data.joint(target).qvel[:3]) < 0.05
        released = self.state()[3] > 0.8 * OPEN_M
        return bool(np.linalg.norm(offset[:2]) < ON_DESTINATION_M and offset[2] < 0.032 and at_rest and released)

    def masks(self) -> dict[str, np.ndarray]:
        """Returns the masks of the target, destination and gripper in the external view, bool [H, W] by phrase."""
        bodies = {name: [name] for name in (self.task.target, self.task.destination)} | {GRIPPER: list(HAND)}
        ids = {phrase: [self.model.body(name).id for name in names] for phrase, names in bodies.items()}
        self._renderer.update_scene(self.data, CAMERAS[EXTERNAL_CAMERA])
        geoms = {phrase: np.flatnonzero(np.isin(self.model.geom_bodyid, body_ids)) for phrase, body_ids in ids.items()}
        return true_masks(self._renderer, geoms)

    def render(self, camera: str) -> np.ndarray:
        self._renderer.update_scene(self.data, CAMERAS[camera])
        return self._renderer.render()


def _scatter(rng: np.random.Generator, radii: list[float]) -> np.ndarray:
    """Draws positions [N, 2] on the table at which discs of the given `radii` do not overlap."""
    apart = np.add.outer(radii, radii) * (1 - np.eye(len(radii)))
    while True:
        places = rng.uniform(-TABLE_HALF_SIZE, TABLE_HALF_SIZE, (len(radii), 2))
        if (np.linalg.norm(places[:, None] - places, axis=-1) >= apart).all():
            return places
