"""The defaults that follow from a dataset, wherever a setting leaves them open."""

import numpy as np

from objdream.core.config.schema import Config
from objdream.core.data.dataset import Dataset
from objdream.core.data.motion import Motion
from objdream.core.data.pauses import idle_frames

HORIZON_S = 1.0
TRAVEL_BETWEEN_LOOKS = 0.25  # of a state dimension's range
MOST_AUGMENTATIONS = 4
AUGMENTED_FRAMES = 2500  # a dataset that has fewer frames is cached in several augmentations


def choose_horizon(config: Config, dataset: Dataset) -> int:
    """Returns H_a. A chunk that is longer than half a demonstration would mostly be padding."""
    if config.policy.horizon:
        return config.policy.horizon
    if config.policy.horizon_s:
        return max(1, round(config.policy.horizon_s * dataset.fps))
    lengths = [np.count_nonzero(~idle) for idle in idle_frames(dataset, config.data.pause_s)]
    return max(1, min(round(HORIZON_S * dataset.fps), int(np.median(lengths)) // 2))


def choose_replan(dataset: Dataset, horizon: int) -> int:
    """Returns how many actions of a chunk to run before the next call: fewer for a robot that moves fast."""
    motion = Motion.measure(dataset)
    states = motion.rows(dataset).states
    ranges = motion.states.typical_ranges(np.ptp(states, axis=0))
    speeds = (np.abs(np.diff(states, axis=0)) / np.where(ranges > 0, ranges, np.inf)).max(1)
    speed = float(np.median(speeds[speeds > 0])) if speeds.any() else 1.0
    return int(np.clip(round(TRAVEL_BETWEEN_LOOKS / speed), 1, max(1, horizon // 2)))


def choose_augmentations(config: Config, dataset: Dataset) -> int:
    """Returns the number of fixed augmentations for which the frozen models' outputs are cached."""
    frames = sum(map(len, dataset))
    return config.stage2.augmentations or min(MOST_AUGMENTATIONS, -(-AUGMENTED_FRAMES // frames))
