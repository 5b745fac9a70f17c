"""An environment in the style of gym-aloha, with the tabletop's cameras and widths. It succeeds on even seeds."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict


class PlainEnv(gymnasium.Env):
    def __init__(self, cameras=("front", "wrist", "spare"), actions=4, state_key="agent_pos", success="is_success"):
        self.state_key = state_key
        self.success = success
        self.action_space = Box(-1, 1, (actions,)) if actions else gymnasium.spaces.Discrete(2)
        image = Box(0, 255, (128, 128, 3), np.uint8)
        pixels = Dict(dict.fromkeys(cameras, image)) if cameras else image
        self.observation_space = Dict({"pixels": pixels, state_key: Box(0, 0.1, (4,)), "truth": Box(0, 1, (1,))})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        success = np.float32(self.np_random_seed % 2 == 0)
        info = {"is_success": 0.5} if self.success == "fraction" else {self.success: success}
        return self.observation_space.sample(), 1.0, False, False, info


gymnasium.register("test/Plain-v0", entry_point=PlainEnv, max_episode_steps=2)
