"""Open-loop action error and jitter, beside those of holding the last command and of shuffled inputs.

Axes: O origins, B a batch of them, H steps of a chunk, A action dimensions, N slots, D the VLM's width.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from objdream.core.data.motion import Motion
from objdream.vla.inference.policy import Policy
from objdream.vla.model.backbones.routed import Context
from objdream.vla.model.network import Observation, PolicyBatch
from objdream.vla.replay.episodes import ReplaySamples

BASELINES = ("holding_still", "holding_last_command")


class ActionScores(NamedTuple):
    """Errors by predictor. Floats are means over the dimensions that vary, where 2 is a dimension's usual range."""

    errors: dict[str, float]  # absolute, over a chunk
    jitter: dict[str, float]  # the absolute second difference of commands, without the grippers'
    episode_errors: dict[int, dict[str, float]]  # by the episode's index. One in which nothing moves has none
    joint_errors: dict[str, np.ndarray]  # [A], in the dataset's units
    chunks: np.ndarray  # [O, H, A]: the policy's commands, in the dataset's units
    hidden: Tensor | None  # [O, N, D]: the object tokens' final states


def score_actions(
    policy: Policy, origins: ReplaySamples, retold: ReplaySamples | None, advance: Callable[[int], None]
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
    joint_errors = defaultdict(list)
    episodes = []
    predicted = []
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

        ahead, action_mask = sampler.ahead(frames, range(spec.horizon))
        counted = action_mask.cpu().numpy()
        recorded = spec.motion.near(sampler.actions[ahead], states)
        shown = spec.actions.normalise(recorded)
        for name, chunk in chunks.items():
            errors[name].append(np.abs(spec.actions.normalise(chunk) - shown)[counted][:, varies])
            joint_errors[name].append(np.abs(chunk - recorded)[counted])
        for name, chunk in ("policy", spec.actions.normalise(chunks["policy"])), ("demonstrations", shown):
            jitter[name].append(np.abs(np.diff(chunk, 2, axis=1))[counted[:, 2:]][:, is_smooth])
        episodes.append(np.repeat(origins.episodes[rows], counted.sum(1)))
        predicted.append(chunks["policy"])
        advance(len(rows))
    indices = np.array([episode.index for episode in origins.dataset])[np.concatenate(episodes)]
    return ActionScores(
        errors=_means(errors),
        jitter=_means(jitter),
        episode_errors=_means_by_episode(errors, indices),
        joint_errors={name: np.concatenate(parts).mean(0, np.float64) for name, parts in joint_errors.items()},
        chunks=np.concatenate(predicted),
        hidden=torch.cat(hidden) if hidden else None,
    )


def _shuffled(batch: PolicyBatch, other: Observation) -> dict[str, PolicyBatch]:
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


def _means_by_episode(parts: dict[str, list[np.ndarray]], indices: np.ndarray) -> dict[int, dict[str, float]]:
    """`indices` has the episode of each row of the joined parts."""
    joined = {name: np.concatenate(batches) for name, batches in parts.items()}
    return {
        int(index): _means({name: [values[indices == index]] for name, values in joined.items()})
        for index in np.unique(indices)
    }
