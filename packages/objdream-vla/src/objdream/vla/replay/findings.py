"""Gathers the results of a replay as plain numbers, from which the verdict and the report are made.

Axes: T frames of an episode, K steps of a chunk, A action dimensions.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from objdream.core.data.space import UNKNOWN
from objdream.vla.replay.actions import BASELINES, ActionScores
from objdream.vla.replay.episodes import ReplaySamples
from objdream.vla.spec.policy_spec import PolicySpec


class Joint(NamedTuple):
    """The results for one action dimension. The numbers are in the dataset's units."""

    name: str
    unit: str
    """The unit's name, which is empty if it is not known."""
    span: float
    """The usual range. A dimension that hardly moves takes the range of the others that have its unit."""
    is_scored: bool
    """Whether the dimension varied in training."""
    error: float
    baseline_error: float
    """The error of the baseline that does better on this dimension."""


class Chunk(NamedTuple):
    """One predicted chunk, with the frames at which its actions would run."""

    frames: np.ndarray  # int [K], counted from the episode's start
    actions: np.ndarray  # [K, A]


class Trace(NamedTuple):
    """The recorded and the predicted actions of one episode, for plotting."""

    rank: str  # "worst", "median" or "best", by the policy's error
    episode: int
    instruction: str
    recorded: np.ndarray  # [T, A]
    chunks: list[Chunk]  # the policy's chunks, which follow each other without overlap


@dataclass(frozen=True)
class Findings:
    """The results of a replay. `ActionScores` describes `errors`, `jitter` and `episode_errors`."""

    origins: int
    trained_episodes: int
    is_finite: bool
    fps: float
    horizon: int
    errors: dict[str, float]
    jitter: dict[str, float]
    episode_errors: dict[int, dict[str, float]]
    joints: list[Joint]
    traces: list[Trace]


def gather_findings(spec: PolicySpec, samples: ReplaySamples, scores: ActionScores, trained_episodes: int) -> Findings:
    """Builds the findings. `trained_episodes` is the number of replayed episodes that the policy was trained on."""
    numbers = np.append(scores.chunks, [*scores.errors.values(), *scores.jitter.values()])
    ranked = _ranked(scores.episode_errors)
    return Findings(
        origins=len(samples),
        trained_episodes=trained_episodes,
        is_finite=bool(np.isfinite(numbers).all()),
        fps=spec.fps,
        horizon=spec.horizon,
        errors=scores.errors,
        jitter=scores.jitter,
        episode_errors=scores.episode_errors,
        joints=_joints(spec, scores.joint_errors),
        traces=[_trace(spec, samples, scores.chunks, index, rank) for index, rank in ranked.items()],
    )


def _joints(spec: PolicySpec, errors: dict[str, np.ndarray]) -> list[Joint]:
    space = spec.motion.actions
    ranges = 2 * np.array(spec.actions.radius)
    spans = space.typical_ranges(ranges)
    return [
        Joint(
            name=space.names[index] if space.names and space.names[index] else f"action {index}",
            unit=space.units[index] if space.units and space.units[index] != UNKNOWN else "",
            span=float(spans[index]),
            is_scored=bool(ranges[index] > 0),
            error=float(errors["policy"][index]),
            baseline_error=min(float(errors[name][index]) for name in BASELINES),
        )
        for index in range(len(ranges))
    ]


def _ranked(episode_errors: dict[int, dict[str, float]]) -> dict[int, str]:
    """Returns the rank of up to three episodes, the worst first. An error that is not a number is the worst."""
    errors = [episode.get("policy", 0.0) for episode in episode_errors.values()]
    order = np.array(list(episode_errors))[np.argsort(errors)].tolist()
    ranks = {order[-1]: "worst"}
    if len(order) > 2:
        ranks[order[len(order) // 2]] = "median"
    ranks.setdefault(order[0], "best")
    return ranks


def _trace(spec: PolicySpec, samples: ReplaySamples, predicted: np.ndarray, index: int, rank: str) -> Trace:
    """Returns the trace of the episode `index`. `predicted` [origins, horizon, A] has the chunk at every origin."""
    sampler = samples.sampler
    position = [episode.index for episode in samples.dataset].index(index)
    first, end = sampler.bounds[position : position + 2]
    chunks = []
    last_drawn = -1
    for row in np.flatnonzero(samples.episodes == position):
        if samples.frames[row] > last_drawn:
            ahead, action_mask = sampler.ahead(samples.frames[[row]], range(spec.horizon))
            frames = ahead[action_mask.cpu().numpy()]
            # Whole turns are added to a predicted angle, so that it is drawn next to the recorded one.
            actions = spec.motion.actions.continuous(predicted[row, : len(frames)], sampler.actions[frames[0]])
            chunks.append(Chunk(frames - first, actions))
            last_drawn = frames[-1]
    return Trace(rank, index, samples.dataset[position].instruction, sampler.actions[first:end], chunks)
