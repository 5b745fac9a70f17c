"""Measures the open-loop action error and jitter of a policy, of simple baselines, and under shuffled inputs.

Axes: O origins (the frames from which the policy predicts), B origins in a batch, H steps of a chunk,
A action dimensions, N slots, D the VLM's width.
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
    """The action errors of each predictor: the policy, the policy with one input shuffled, and the baselines.

    Each float is a mean over the dimensions that vary, in normalised units, in which a dimension's usual range is 2.
    """

    errors: dict[str, float]
    """The mean absolute error over a chunk."""
    jitter: dict[str, float]
    """The mean absolute second difference of the policy's and the demonstrations' commands, without the grippers."""
    episode_errors: dict[int, dict[str, float]]
    """The errors by episode index. An episode in which nothing moves is left out."""
    joint_errors: dict[str, np.ndarray]
    """The mean absolute error of each action dimension [A], in the dataset's units."""
    chunks: np.ndarray
    """The policy's commands [O, H, A], in the dataset's units."""
    hidden: Tensor | None
    """The final hidden states of the object tokens [O, N, D]."""


def score_actions(
    policy: Policy, samples: ReplaySamples, wrong_instructions: ReplaySamples | None, advance: Callable[[int], None]
) -> ActionScores:
    """Runs every predictor at every origin, and compares its chunk with the recorded actions.

    `wrong_instructions` has the same frames as `samples`, with other instructions. `advance` reports progress.
    An origin is a frame from which a chunk is predicted, and `ActionScores` lists the predictors.
    """
    spec = policy.spec
    sampler = samples.sampler
    rng = np.random.default_rng(0)
    donors = rng.permutation(len(samples))
    is_delta = (Motion.measure(samples.dataset) if "unknown" in spec.motion.kinds else spec.motion).is_movement
    varies = np.array(spec.actions.radius) > 0
    is_smooth = varies & ~np.isin(np.arange(len(varies)), spec.motion.grippers)
    errors = defaultdict(list)
    jitter = defaultdict(list)
    joint_errors = defaultdict(list)
    episodes = []
    predicted = []
    hidden = []
    for rows in samples.batch_rows():
        true_batch = samples.batch(rows)
        frames = samples.frames[rows]
        variants = {"policy": true_batch} | _shuffled_batches(true_batch, samples.batch(donors[rows]).observation)
        if wrong_instructions:
            variants["shuffled_instruction"] = wrong_instructions.batch(rows)
        noise = torch.from_numpy(rng.standard_normal(true_batch.actions.shape, np.float32)).to(policy.device)
        chunks = {}
        for name, batch in variants.items():
            context, _ = policy.model.uncached_context(batch.instruction, batch.observation)
            chunks[name] = _predict_commands(policy, context, noise, sampler.states[frames])
            if name == "policy" and true_batch.observation.objects:
                hidden.append(policy.model.object_states(context).float())
        states = spec.motion.states.nearest(sampler.states[frames])
        previous_frames = np.maximum(frames - 1, samples.episode_starts[rows])
        last = spec.motion.near(sampler.actions[previous_frames, None], states)[:, 0]
        chunks["holding_still"] = np.where(is_delta, 0, last)[:, None]
        chunks["holding_last_command"] = last[:, None]

        future_frames, action_mask = sampler.ahead(frames, range(spec.horizon))
        is_valid = action_mask.cpu().numpy()
        recorded = spec.motion.near(sampler.actions[future_frames], states)
        normalised = spec.actions.normalise(recorded)
        for name, chunk in chunks.items():
            errors[name].append(np.abs(spec.actions.normalise(chunk) - normalised)[is_valid][:, varies])
            joint_errors[name].append(np.abs(chunk - recorded)[is_valid])
        for name, chunk in ("policy", spec.actions.normalise(chunks["policy"])), ("demonstrations", normalised):
            jitter[name].append(np.abs(np.diff(chunk, 2, axis=1))[is_valid[:, 2:]][:, is_smooth])
        episodes.append(np.repeat(samples.episodes[rows], is_valid.sum(1)))
        predicted.append(chunks["policy"])
        advance(len(rows))
    indices = np.array([episode.index for episode in samples.dataset])[np.concatenate(episodes)]
    return ActionScores(
        errors=_means(errors),
        jitter=_means(jitter),
        episode_errors=_means_by_episode(errors, indices),
        joint_errors={name: np.concatenate(parts).mean(0, np.float64) for name, parts in joint_errors.items()},
        chunks=np.concatenate(predicted),
        hidden=torch.cat(hidden) if hidden else None,
    )


def _shuffled_batches(batch: PolicyBatch, other: Observation) -> dict[str, PolicyBatch]:
    """Returns two copies of `batch`. One takes its images and slots from `other`, and one takes its state."""
    observation = batch.observation
    objects = observation.objects._replace(state=other.objects.state) if observation.objects and other.objects else None
    return {
        "shuffled_images": batch._replace(observation=observation._replace(images=other.images, objects=objects)),
        "shuffled_state": batch._replace(observation=observation._replace(state=other.state)),
    }


def _predict_commands(policy: Policy, context: Context, noise: Tensor, states: np.ndarray) -> np.ndarray:
    """Samples chunks from `noise`, and returns them as commands [B, H, A]: in the dataset's units, and smoothed."""
    actions = policy.model.expert(*context, noise, noise, torch.zeros_like(noise[..., 0], dtype=torch.bool))
    chunks = policy.spec.restore_actions(actions.cpu().numpy(), states)
    return np.stack([policy.spec.commands(chunk, chunk[:0], is_joined=True) for chunk in chunks])


def _means(parts: dict[str, list[np.ndarray]]) -> dict[str, float]:
    joined = {name: np.concatenate(batches) for name, batches in parts.items()}
    return {name: float(values.mean()) for name, values in joined.items() if values.size}


def _means_by_episode(parts: dict[str, list[np.ndarray]], indices: np.ndarray) -> dict[int, dict[str, float]]:
    """Returns each predictor's mean in each episode. `indices` has the episode of each concatenated row."""
    joined = {name: np.concatenate(batches) for name, batches in parts.items()}
    return {
        int(index): _means({name: [values[indices == index]] for name, values in joined.items()})
        for index in np.unique(indices)
    }
