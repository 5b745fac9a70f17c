"""Chooses values from the dataset for settings that the user has left unset."""

import math

import numpy as np

from objdream.core.config.schema import Config
from objdream.core.data.dataset import Dataset
from objdream.core.data.motion import Motion
from objdream.core.data.pauses import idle_frames

HORIZON_S = 1.0
TRAVEL_BETWEEN_CALLS = 0.25  # The fraction of a state dimension's range to travel between policy calls.
MAX_AUGMENTATIONS = 4
AUGMENTED_FRAMES = 2500  # A dataset with fewer frames than this is cached in several augmentations.


def choose_horizon(config: Config, dataset: Dataset) -> int:
    """Returns the action horizon H_a, which is the number of actions in a chunk.

    The setting `policy.horizon` decides, or else `policy.horizon_s`. The default is one second, but at most half the
    median demonstration without its idle rows, because a longer chunk would be mostly padding.
    """
    if config.policy.horizon:
        return config.policy.horizon
    if config.policy.horizon_s:
        return max(1, round(config.policy.horizon_s * dataset.fps))
    lengths = [np.count_nonzero(~idle) for idle in idle_frames(dataset, config.data.pause_s)]
    return max(1, min(round(HORIZON_S * dataset.fps), int(np.median(lengths)) // 2))


def choose_replan(dataset: Dataset, horizon: int) -> int:
    """Returns how many actions of a chunk to run before the next policy call.

    That is the number of steps in which the fastest state dimension typically travels a quarter of its range, limited
    to between 1 and half of `horizon`.
    """
    motion = Motion.measure(dataset)
    states = motion.rows(dataset).states
    ranges = motion.states.typical_ranges(np.ptp(states, axis=0))
    speeds = (np.abs(np.diff(states, axis=0)) / np.where(ranges > 0, ranges, np.inf)).max(1)
    speed = float(np.median(speeds[speeds > 0])) if speeds.any() else 1.0
    return int(np.clip(round(TRAVEL_BETWEEN_CALLS / speed), 1, max(1, horizon // 2)))


def choose_augmentations(config: Config, dataset: Dataset) -> int:
    """Returns the number of fixed augmentations for which the frozen models' outputs are cached.

    Unless `stage2.augmentations` gives the number, it is enough to reach 2,500 frames in all, but at most 4.
    """
    frames = sum(map(len, dataset))
    return config.stage2.augmentations or min(MAX_AUGMENTATIONS, math.ceil(AUGMENTED_FRAMES / frames))
