"""Records the scripted experts that come with Meta-World."""

import warnings
from collections.abc import Sequence

import numpy as np
from metaworld.policies import ENV_POLICY_MAP

from objdream.sim.environment import Attempt, ScriptedExpert
from objdream.sim.metaworld.simulator import FPS, MAX_STEPS, STATE_WIDTH, Simulator
from objdream.sim.metaworld.tasks import load_tasks
from objdream.sim.recorder import Demonstration, Robot

CAMERA_KEY = "observation.image"  # as in LeRobot's own Meta-World dataset
IMAGE_SIZE = 224
SMALLEST_SIDE = 2  # A boxes file needs an object to be this many pixels wide and high.


class MetaWorldExpert(ScriptedExpert):
    """The expert of each chosen task in turn. A demonstration ends at its first success."""

    robot = Robot(
        "sawyer", FPS, [CAMERA_KEY], (IMAGE_SIZE, IMAGE_SIZE), ["x", "y", "z", "gripper"], ["dx", "dy", "dz", "gripper"]
    )

    def __init__(self, tasks: Sequence[str], episodes_per_task: int) -> None:
        self.tasks = tasks
        self.episodes_per_task = episodes_per_task
        self.simulator = Simulator(IMAGE_SIZE)
        warnings.filterwarnings("ignore", "Constant.s. may be too high")  # The experts rely on clipping.

    def attempt(self, episode: int, rng: np.random.Generator) -> Attempt | None:
        task = self.tasks[episode // self.episodes_per_task]
        simulator = self.simulator
        simulator.load(task)
        observation, _ = simulator.reset(seed=int(rng.integers(2**31)))
        masks = simulator.true_masks()
        if any(min(mask.any(0).sum(), mask.any(1).sum()) < SMALLEST_SIDE for mask in masks.values()):
            return None
        expert = ENV_POLICY_MAP[task]()
        images = []
        states = []
        actions = []
        for _ in range(MAX_STEPS):
            images.append({CAMERA_KEY: simulator.render()})
            states.append(observation[:STATE_WIDTH].astype(np.float32))
            actions.append(expert.get_action(observation.copy()).clip(-1, 1).astype(np.float32))
            observation, _, is_success, _, _ = simulator.step(actions[-1])
            if is_success:
                instruction = load_tasks()[task].instruction
                return Attempt(Demonstration(instruction, images, np.stack(states), np.stack(actions)), masks)
        return None
