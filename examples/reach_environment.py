"""A Gymnasium environment with its own observation format, and the class that makes it a benchmark of `objdream eval`.

A package registers the benchmark in its pyproject.toml:

    [project.entry-points."objdream.environments"]
    reach = "reach_environment:ReachBenchmark"
"""

import gymnasium
import numpy as np

from objdream.sim.gym import GymnasiumBenchmark

SIZE = 64
COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220)}


class ReachEnv(gymnasium.Env):
    """A white hand must reach the square that is named. Touching the other square ends the episode."""

    def __init__(self, tolerance=0.05):
        self.tolerance = tolerance
        self.action_space = gymnasium.spaces.Box(-0.1, 0.1, (2,))
        self.observation_space = gymnasium.spaces.Dict(
            rgb=gymnasium.spaces.Box(0, 255, (3, SIZE, SIZE), np.uint8),
            hand=gymnasium.spaces.Box(0, 1, (2,)),
            goal=gymnasium.spaces.Box(0, 1, (2,)),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hand = np.array([0.5, 0.5], np.float32)
        self.squares = {
            "red": self.np_random.uniform(0.1, [0.3, 0.9]).astype(np.float32),
            "blue": self.np_random.uniform([0.7, 0.1], 0.9).astype(np.float32),
        }
        self.target = str(self.np_random.choice(list(COLOURS)))
        return self._observe(), {"target": self.target}

    def step(self, action):
        self.hand = (self.hand + action.clip(-0.1, 0.1)).clip(0, 1)
        touched = [name for name, xy in self.squares.items() if np.linalg.norm(xy - self.hand) < self.tolerance]
        return self._observe(), float(self.target in touched), bool(touched), False, {"touched": touched}

    def _observe(self):
        image = np.full((SIZE, SIZE, 3), 110, np.uint8)
        for name, xy in [("hand", self.hand), *self.squares.items()]:
            x, y = (xy * SIZE).round().astype(int)
            image[max(0, y - 3) : y + 3, max(0, x - 3) : x + 3] = COLOURS.get(name, 255)
        return {"rgb": image.transpose(2, 0, 1), "hand": self.hand.copy(), "goal": self.squares[self.target].copy()}


gymnasium.register("Reach-v0", entry_point=ReachEnv, max_episode_steps=20)


class ReachBenchmark(GymnasiumBenchmark):
    """Tells `objdream eval` where `ReachEnv` keeps its image, state, instruction and success."""

    def make_env(self, **env_args):
        return gymnasium.make("Reach-v0", **env_args)

    def read_images(self, observation):
        return {"top": observation["rgb"].transpose(1, 2, 0)}

    def read_state(self, observation):
        return observation["hand"]  # `goal` is the simulator's truth, which a real robot would not have

    def read_instruction(self, observation, info):
        return f"touch the {info['target']} square"

    def read_success(self, observation, info):
        return self.env.unwrapped.target in info["touched"]
