"""Runs LIBERO's physics, and renders with MuJoCo only on request. LIBERO itself would render at every step."""

import gc
from typing import Any

import mujoco
import numpy as np
from libero.libero import benchmark
from libero.libero.envs.env_wrapper import ControlEnv
from robosuite.utils.errors import RandomizationError
from robosuite.utils.transform_utils import quat2axisangle

from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.sim.libero.compatibility import require_supported_mujoco, use_linear_textures
from objdream.sim.physics import make_renderer, require_stable, true_masks

FPS = 20
AGENT_VIEW = "agentview"
WRIST_VIEW = "robot0_eye_in_hand"
SETTLING_STEPS = 10
IDLE_ACTION = (0, 0, 0, 0, 0, 0, -1)
MAX_RESETS = 20
HAND = "PandaGripper0"


class Simulator:
    """A LIBERO simulator, which has one task loaded at a time."""

    env: Any
    """The robosuite environment, under LIBERO's wrapper."""

    def __init__(self, size: int, **options: Any) -> None:
        require_supported_mujoco()
        self.size = (size, size)
        self.options = options
        self.loaded: tuple[str, int] | None = None
        self._suites: dict[str, Any] = {}
        self._renderer: Any = None
        self._visible = mujoco.MjvOption()
        self._visible.geomgroup[0] = 0  # hides the collision shapes

    def suite(self, name: str) -> Any:
        if name not in self._suites:
            self._suites[name] = benchmark.get_benchmark(name)()
        return self._suites[name]

    def reset(self, suite: str, task: int, seed: int) -> None:
        """Loads the task if necessary, and places its objects at random within the task's regions."""
        if self.loaded != (suite, task):
            self._load(suite, task)
        self.wrapper.seed(seed)
        # robosuite adds up the gripper's commands, and a soft reset would keep the last episode's sum.
        gripper = self.env.robots[0].gripper
        gripper.current_action = np.zeros(gripper.dof)
        for _ in range(MAX_RESETS):  # the wrapper's own loop swallows every error, and can spin for ever
            try:
                self.env.reset()
                return
            except RandomizationError:
                continue
        raise ObjDreamError(f"LIBERO could not place the objects of {suite} task {task}", ErrorCode.SIMULATOR_FAILED)

    def _load(self, suite: str, task: int) -> None:
        if self.loaded:  # closing the old renderer later would corrupt the new renderer's frames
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
        self.env = self.wrapper.env
        self.loaded = (suite, task)
        self.model = self.env.sim.model._model
        self.data = self.env.sim.data._data
        self.model.vis.global_.offheight = self.model.vis.global_.offwidth = self.size[0]
        use_linear_textures(self.model)
        self._renderer = make_renderer(self.model, self.size)

    def shuffle_places(self, rng: np.random.Generator) -> None:
        """Shuffles the objects' positions in an Object suite task. The target always moves, and the basket stays."""
        target, basket = self.env.obj_of_interest
        names = [target, *(name for name in self.env.objects_dict if name not in (target, basket))]
        poses = [self.data.joint(self.env.objects_dict[name].joints[-1]).qpos for name in names]
        order = rng.permutation(len(poses))
        while order[0] == 0:
            order = rng.permutation(len(poses))
        for pose, place in zip(poses, np.array(poses)[order, :2], strict=True):
            pose[:2] = place

    def settle(self) -> None:
        """Holds the robot still while the objects come to rest."""
        self.step(np.array(IDLE_ACTION, float), SETTLING_STEPS)

    def step(self, action: np.ndarray, times: int) -> bool:
        """Runs the action for `times` simulator steps, or until the task succeeds. Returns whether it has succeeded."""
        for _ in range(times):
            self.observation, _, done, _ = self.env.step(action.astype(float))
            if done:
                break
        require_stable(self.data)
        return bool(done)

    def state(self) -> np.ndarray:
        """Returns the state, float32 [8]: the hand's position and axis-angle rotation, and two finger positions."""
        position = self.observation["robot0_eef_pos"]
        rotation = quat2axisangle(self.observation["robot0_eef_quat"].copy())
        fingers = self.observation["robot0_gripper_qpos"]
        return np.concatenate([position, rotation, fingers], dtype=np.float32)

    def render(self, camera: str) -> np.ndarray:
        self._renderer.update_scene(self.data, camera, self._visible)
        return self._renderer.render()

    def geoms(self, name: str) -> list[int]:
        return self.env.model.instances_to_ids[name]["geom"]

    def masks(self, names: dict[str, str]) -> dict[str, np.ndarray]:
        """Returns true masks in the agent view, bool [H, W] by phrase. `names` maps each phrase to a body's name."""
        options = mujoco.MjvOption()
        samples = self.model.vis.quality.offsamples
        # Collision shapes and transparent markers would show in a segmentation, and anti-aliasing would mix its ids.
        options.geomgroup[0] = 0
        options.sitegroup[:] = 0
        self.model.vis.quality.offsamples = 0
        with make_renderer(self.model, self.size) as renderer:
            self.model.vis.quality.offsamples = samples
            renderer.update_scene(self.data, AGENT_VIEW, options)
            return true_masks(renderer, {phrase: self.geoms(name) for phrase, name in names.items()})
