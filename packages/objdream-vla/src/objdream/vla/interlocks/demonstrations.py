"""Calibrating the interlocks on what stage 2 has cached of the demonstrations."""

import numpy as np

from objdream.core.config import ROBOT_SLOTS
from objdream.vla.interlocks.calibration import calibrate
from objdream.vla.interlocks.cameras import sample
from objdream.vla.interlocks.limits import Limits
from objdream.vla.samples import Sampler

MOST_FRAMES = 50_000  # of a larger dataset, the pictures of a spread of episodes are looked at
FRAMES_AT_ONCE = 64


def calibrate_on(sampler: Sampler) -> Limits:
    frames = sampler.rows.split(np.arange(len(sampler.states)))
    chosen = range(0, len(frames), -(-len(sampler.states) // MOST_FRAMES))
    pictures = ((position, _grids(sampler, frames[position])) for position in chosen)
    hidden = [_hidden(sampler, position, own) for position, own in enumerate(frames)] if sampler.slots else []
    return calibrate(sampler.spec, sampler.rows, pictures, hidden)


def _grids(sampler: Sampler, frames: np.ndarray) -> np.ndarray:
    parts = np.array_split(frames, -(-len(frames) // FRAMES_AT_ONCE))
    return np.concatenate([sample(sampler.views[part].permute(0, 1, 3, 4, 2).numpy()) for part in parts])


def _hidden(sampler: Sampler, position: int, frames: np.ndarray) -> np.ndarray:
    """Returns bool [calls, object slots]: the objects that the encoder would miss in a rollout through an episode."""
    assert sampler.slots is not None
    windows = sampler.usual_windows(frames[:: sampler.spec.replanning_interval])
    windows[windows < frames[0]] = -1
    zeros = np.zeros(len(windows), int)
    objects = sampler.slots.objects(zeros + position, zeros, windows, zeros + frames[0])
    return (objects.valid & (objects.state.visibility_logit < 0))[:, :-ROBOT_SLOTS].cpu().numpy()
