"""One LIBERO task. LIBERO does the physics, and MuJoCo renders only when asked, where LIBERO would at every step."""

import gc
from typing import Any

import mujoco
import numpy as np
from libero.libero import benchmark
from libero.libero.envs.env_wrapper import ControlEnv
from robosuite.utils.errors import RandomizationError
from robosuite.utils.transform_utils import quat2axisangle

from objdream.core.errors import ObjDreamError
from objdream.sim.libero.compatibility import require_fit_mujoco, use_linear_textures
from objdream.sim.physics import make_renderer, require_stable, true_masks

FPS = 20
AGENT_VIEW, WRIST_VIEW = "agentview", "robot0_eye_in_hand"
SETTLING_STEPS, WAIT = 10, (0, 0, 0, 0, 0, 0, -1)
MOST_RESETS = 20
HAND = "PandaGripper0"


class Simulator:
    env: Any
    """The robosuite environment, under LIBERO's wrapper."""

    def __init__(self, size: int, **options: Any) -> None:
        require_fit_mujoco()
        self.size = (size, size)
        self.options = options
        self.loaded: tuple[str, int] | None = None
        self._suites: dict[str, Any] = {}
        self._renderer: Any = None
        self._visible = mujoco.MjvOption()
        self._visible.geomgroup[0] = 0  # collision shapes

    def suite(self, name: str) -> Any:
        if name not in self._suites:
            self._suites[name] = benchmark.get_benchmark(name)()
        return self._suites[name]

    def reset(self, suite: str, task: int, seed: int) -> None:
        """To a scene drawn from the task's own regions."""
        if self.loaded != (suite, task):
            self._load(suite, task)
        self.wrapper.seed(seed)
        # robosuite adds up the gripper's commands, and a soft reset would keep the last episode's sum.
        gripper = self.env.robots[0].gripper
        gripper.current_action = np.zeros(gripper.dof)
        for _ in range(MOST_RESETS):  # the wrapper's own loop swallows every error, and can spin for ever
            try:
                self.env.reset()
                return
            except RandomizationError:
                continue
        raise ObjDreamError(f"LIBERO could not place the objects of {suite} task {task}")

    def _load(self, suite: str, task: int) -> None:
        if self.loaded:  # closed later, it would spoil its successor's frames
            self._renderer.close()
            self.wrapper.close()
            self.loaded = None
            gc.collect()
        # With a soft reset, a task's model is built once.
        self.wrapper: Any = ControlEnv(
            self.suite(suite).get_task_bddl_file_path(task),
            use_camera_obs=False,
            has_offscreen_renderer=False,
            hard_reset=False,
            **self.options,
        )
        self.env, self.loaded = self.wrapper.env, (suite, task)
        self.model, self.data = self.env.sim.model._model, self.env.sim.data._data
        self.model.vis.global_.offheight = self.model.vis.global_.offwidth = self.size[0]
        use_linear_textures(self.model)
        self._renderer = make_renderer(self.model, self.size)

    def shuffle_places(self, rng: np.random.Generator) -> None:
        """In the Object suite: the target changes places with another object, and the rest are shuffled."""
        target, basket = self.env.obj_of_interest
        names = [target, *(name for name in self.env.objects_dict if name not in (target, basket))]
        poses = [self.data.joint(self.env.objects_dict[name].joints[-1]).qpos for name in names]
        while (order := rng.permutation(len(poses)))[0] == 0:
            pass
        for pose, place in zip(poses, np.array(poses)[order, :2], strict=True):
            pose[:2] = place

    def settle(self) -> None:
        self.step(np.array(WAIT, float), SETTLING_STEPS)

    def step(self, action: np.ndarray, times: int) -> bool:
        """Whether the task is done, at which it stops."""
        for _ in range(times):
            self.observation, _, done, _ = self.env.step(action.astype(float))
            if done:
                break
        require_stable(self.data)
        return bool(done)

    def state(self) -> np.ndarray:
        """float32 [8]: the hand's position and axis-angle, and the two fingers."""
        position, turn, fingers = (self.observation[f"robot0_{key}"] for key in ("eef_pos", "eef_quat", "gripper_qpos"))
        return np.concatenate([position, quat2axisangle(turn.copy()), fingers], dtype=np.float32)

    def render(self, camera: str) -> np.ndarray:
        self._renderer.update_scene(self.data, camera, self._visible)
        return self._renderer.render()

    def geoms(self, name: str) -> list[int]:
        return self.env.model.instances_to_ids[name]["geom"]

    def masks(self, names: dict[str, str]) -> dict[str, np.ndarray]:
        """By phrase, for the bodies that `names` gives."""
        bare, samples = mujoco.MjvOption(), self.model.vis.quality.offsamples
        bare.geomgroup[0] = bare.sitegroup[:] = self.model.vis.quality.offsamples = 0  # unseen markers would show
        with make_renderer(self.model, self.size) as renderer:
            self.model.vis.quality.offsamples = samples
            renderer.update_scene(self.data, AGENT_VIEW, bare)
            return true_masks(renderer, {phrase: self.geoms(name) for phrase, name in names.items()})
