"""Calibrating the interlocks' limits on the demonstrations, with the frames and slots that stage 2 has cached."""

import numpy as np

from objdream.core.config.schema import ROBOT_SLOTS
from objdream.core.data.masks import CENTRE
from objdream.vla.inference.interlocks.calibration import calibrate
from objdream.vla.inference.interlocks.cameras import subsample_frames
from objdream.vla.model.tokens import ObjectInputs
from objdream.vla.spec.interlock_limits import InterlockLimits
from objdream.vla.train.displacement import fit_place
from objdream.vla.train.sampler import Sampler

MOST_FRAMES = 50_000  # In a larger dataset, only the pictures of some evenly spaced episodes are examined.
FEWEST_EPISODES = 10
FRAMES_AT_ONCE = 64


def calibrate_on(sampler: Sampler) -> InterlockLimits:
    """Measures the interlocks' limits on the sampler's demonstrations, including the held-out ones."""
    frames = sampler.rows.split(np.arange(len(sampler.states)))
    stride = sampler.grid.stride
    # Frames that are not cached must be decoded, so a larger stride examines fewer episodes.
    spacing = max(-(-len(sampler.states) // MOST_FRAMES), min(stride, len(frames) // FEWEST_EPISODES))
    chosen = range(0, len(frames), spacing)
    pictures = ((position, _grids(sampler, position, frames[position])) for position in chosen)
    if sampler.slots is None:
        return calibrate(sampler.spec, sampler.rows, pictures)
    calls = [episode_frames[:: sampler.spec.replan] for episode_frames in frames]
    hidden = []
    centres = []
    for position, call_frames in enumerate(calls):
        objects = _objects(sampler, position, call_frames)
        is_visible = objects.state.visibility_logit > 0
        hidden.append((objects.valid & ~is_visible)[:, :-ROBOT_SLOTS].cpu().numpy())
        shown = objects.state.geometry[..., CENTRE].where((objects.valid & is_visible)[..., None], np.nan)
        centres.append(shown[:, -ROBOT_SLOTS].cpu().numpy())
    places = np.concatenate(centres)
    is_seen = np.isfinite(places).all(1)
    states = sampler.states[sampler.grid.snapped(np.concatenate(calls))]  # These match the encoded frames.
    weights = fit_place(sampler.spec.motion.states.nearest(states)[is_seen], places[is_seen])
    limits = calibrate(sampler.spec, sampler.rows, pictures, hidden)
    return limits.model_copy(update={"gripper_place": None if weights is None else weights.tolist()})


def _grids(sampler: Sampler, position: int, frames: np.ndarray) -> np.ndarray:
    """Returns the coarse pixel grids that the camera checks use, for all `frames` of one episode."""
    if sampler.grid.stride > 1:
        decoded = sampler.views.decode(sampler.dataset[position], range(len(frames)))
        return np.concatenate([subsample_frames(views[None]) for views in decoded])
    parts = np.array_split(frames, -(-len(frames) // FRAMES_AT_ONCE))
    return np.concatenate([subsample_frames(sampler.views[part].permute(0, 1, 3, 4, 2).numpy()) for part in parts])


def _objects(sampler: Sampler, position: int, frames: np.ndarray) -> ObjectInputs:
    """Returns the policy's object inputs for calls at `frames` of one episode, with the calls `replan` steps apart."""
    assert sampler.slots is not None
    windows = sampler.usual_windows(frames)
    windows[windows < frames[0]] = -1
    zeros = np.zeros(len(windows), int)
    return sampler.slots.objects(zeros + position, zeros, windows, zeros + frames[0])
