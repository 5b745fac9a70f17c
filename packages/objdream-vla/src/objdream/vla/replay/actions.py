"""Open-loop action error and jitter, beside those of holding the last command and of shuffled inputs."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from objdream.core.data.motion import Motion
from objdream.vla.backbone import Context
from objdream.vla.model import Batch, Observation
from objdream.vla.policy import Policy
from objdream.vla.replay.episodes import Origins

IGNORED = 1.1  # an input is ignored if shuffling it raises the error by less than this


class ActionScores(NamedTuple):
    """Means over the action dimensions that vary, in units where 2 is a dimension's usual range."""

    errors: dict[str, float]  # absolute, over a chunk
    jitter: dict[str, float]  # the absolute second difference of commands, without the grippers'
    hidden: Tensor | None  # [origins, N, D]: the object tokens' final states


def score_actions(
    policy: Policy, origins: Origins, retold: Origins | None, advance: Callable[[int], None]
) -> ActionScores:
    """`retold` has the same frames under other instructions."""
    spec = policy.spec
    sampler = origins.sampler
    rng = np.random.default_rng(0)
    donors = rng.permutation(len(origins))
    is_delta = (Motion.measure(origins.dataset) if "unknown" in spec.motion.kinds else spec.motion).is_movement
    varies = np.array(spec.actions.radius) > 0
    is_smooth = varies & ~np.isin(np.arange(len(varies)), spec.motion.grippers)
    errors = defaultdict(list)
    jitter = defaultdict(list)
    hidden = []
    for rows in origins.parts():
        own = origins.batch(rows)
        frames = origins.frames[rows]
        variants = {"policy": own} | _shuffled(own, origins.batch(donors[rows]).observation)
        if retold:
            variants["shuffled_instruction"] = retold.batch(rows)
        noise = torch.from_numpy(rng.standard_normal(own.actions.shape, np.float32)).to(policy.device)
        chunks = {}
        for name, batch in variants.items():
            context, _ = policy.model.uncached_context(batch.instruction, batch.observation)
            chunks[name] = _commands(policy, context, noise, sampler.states[frames])
            if name == "policy" and own.observation.objects:
                hidden.append(policy.model.object_states(context).float())
        states = spec.motion.states.nearest(sampler.states[frames])
        last = spec.motion.near(sampler.actions[np.maximum(frames - 1, origins.firsts[rows]), None], states)[:, 0]
        chunks["holding_still"] = np.where(is_delta, 0, last)[:, None]
        chunks["holding_last_command"] = last[:, None]

        ahead, in_episode = sampler.ahead(frames, range(spec.horizon))
        counted = in_episode.cpu().numpy()
        shown = spec.actions.normalise(spec.motion.near(sampler.actions[ahead], states))
        for name, chunk in chunks.items():
            errors[name].append(np.abs(spec.actions.normalise(chunk) - shown)[counted][:, varies])
        for name, chunk in ("policy", spec.actions.normalise(chunks["policy"])), ("demonstrations", shown):
            jitter[name].append(np.abs(np.diff(chunk, 2, axis=1))[counted[:, 2:]][:, is_smooth])
        advance(len(rows))
    return ActionScores(_means(errors), _means(jitter), torch.cat(hidden) if hidden else None)


def _shuffled(batch: Batch, other: Observation) -> dict[str, Batch]:
    seen = batch.observation
    objects = seen.objects._replace(state=other.objects.state) if seen.objects and other.objects else None
    return {
        "shuffled_images": batch._replace(observation=seen._replace(images=other.images, objects=objects)),
        "shuffled_state": batch._replace(observation=seen._replace(state=other.state)),
    }


def _commands(policy: Policy, context: Context, noise: Tensor, states: np.ndarray) -> np.ndarray:
    """Returns the chunks [B, H, A] that a rollout would give."""
    actions = policy.model.expert(*context, noise, noise, torch.zeros_like(noise[..., 0], dtype=torch.bool))
    chunks = policy.spec.restore_actions(actions.cpu().numpy(), states)
    return np.stack([policy.spec.commands(chunk, chunk[:0], is_joined=True) for chunk in chunks])


def _means(parts: dict[str, list[np.ndarray]]) -> dict[str, float]:
    joined = {name: np.concatenate(each) for name, each in parts.items()}
    return {name: float(values.mean()) for name, values in joined.items() if values.size}


def doubts(errors: dict[str, float]) -> list[str]:
    found = []
    if errors["shuffled_images"] < IGNORED * errors["policy"]:
        found.append("the policy ignores its cameras: it does nearly as well with another moment's pictures")
    if errors["holding_still"] <= errors["policy"]:
        found.append("the policy predicts these actions no better than holding still would")
    return found
