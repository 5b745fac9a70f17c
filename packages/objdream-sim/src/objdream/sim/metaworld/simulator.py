"""A Meta-World task as a Gymnasium environment, which renders only when it is asked to."""

from typing import Any

import gymnasium
import mujoco
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS

from objdream.core.data.phrases import GRIPPER
from objdream.sim.metaworld.tasks import GRIPPER_BODY, OBJECTS, SITE
from objdream.sim.physics import make_renderer, segment

CAMERA = "corner2"
CAMERA_POSITION = (0.75, 0.075, 0.7)
FPS = 80
MAX_STEPS = 500
STATE_WIDTH = 4  # the hand's position and the gripper's opening, with which an observation begins
STOCK_SIZE = 480


class Simulator(gymnasium.Env[np.ndarray, np.ndarray]):
    """The environment of whichever task `load` last chose.

    Its observation is Meta-World's own, which includes the objects' true positions. Only `STATE_WIDTH` values of it may
    reach a policy.
    """

    def __init__(self, size: int, stock_rendering: bool = False) -> None:
        """Renders squares of `size` pixels without shadows, reflections or anti-aliasing, or else as LeRobot does."""
        self.size = STOCK_SIZE if stock_rendering else size
        self.stock_rendering = stock_rendering
        self.action_space = gymnasium.spaces.Box(-1, 1, (4,), np.float32)
        self.task: str | None = None
        self.renderer: Any = None

    def load(self, task: str) -> None:
        """Builds the scene of `task`, unless it is the present one."""
        if task == self.task:
            return
        self.close()
        self.scene = ALL_V3_ENVIRONMENTS[task]()
        # `metaworld.MT1` would set these too, after drawing 50 fixed placements that the protocol does not use.
        self.scene._set_task_called = True
        self.scene._freeze_rand_vec = False
        self.scene._partially_observable = False
        del self.scene.sawyer_observation_space  # It is cached, and would clip the goal's position to zero.
        self.scene.seeded_rand_vec = True
        self.scene.seed(0)
        self.scene.reset()  # The protocol resets once before the first episode.
        model = self.scene.model
        model.camera(CAMERA).pos = CAMERA_POSITION
        model.vis.global_.offwidth = max(model.vis.global_.offwidth, self.size)
        model.vis.global_.offheight = max(model.vis.global_.offheight, self.size)
        if not self.stock_rendering:
            model.vis.quality.offsamples = 0
        self.renderer = make_renderer(model, (self.size, self.size))
        for effect in mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION:
            self.renderer.scene.flags[effect] = self.stock_rendering
        self.task = task

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        if seed is not None:
            self.scene.seed(seed)
        return self.scene.reset()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, reward, _, truncated, info = self.scene.step(action)
        is_success = bool(info["success"])
        return observation, reward, is_success, truncated, {"is_success": is_success}

    def render(self) -> Any:
        """Returns the camera's image, uint8 [H, W, 3]. The camera is upside down, so the image is turned."""
        self.renderer.update_scene(self.scene.data, CAMERA)
        return self.renderer.render()[::-1, ::-1].copy()

    def true_masks(self) -> dict[str, np.ndarray]:
        """Returns the masks, bool [H, W], of the task's objects and the gripper. They need the cheap rendering."""
        assert self.task is not None
        model = self.scene.model
        self.renderer.update_scene(self.scene.data, CAMERA)
        geoms, sites = segment(self.renderer)
        masks = {}
        for phrase, name in (OBJECTS[self.task] | {GRIPPER: GRIPPER_BODY}).items():
            if name.startswith(SITE):
                mask = sites == model.site(name.removeprefix(SITE)).id
            else:
                mask = np.isin(geoms, np.flatnonzero(np.isin(model.geom_bodyid, _subtree(model, name))))
            masks[phrase] = mask[::-1, ::-1]
        return masks

    def close(self) -> None:
        if self.renderer:
            self.renderer.close()


def _subtree(model: Any, name: str) -> list[int]:
    """Returns the ids of a body and of all that hangs from it. MuJoCo numbers a body after its parent."""
    bodies = [model.body(name).id]
    for body in range(bodies[0] + 1, model.nbody):
        if model.body_parentid[body] in bodies:
            bodies.append(body)
    return bodies
