"""What a replay found, in plain numbers: all that its verdict and its page are made from.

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
    """One action dimension. Its numbers are in the dataset's units."""

    name: str
    unit: str  # empty if it is not known
    span: float  # its usual range, or that of its like if it is hardly used
    is_scored: bool  # False if it was constant in training
    error: float
    baseline_error: float  # of the baseline that does better on it


class Chunk(NamedTuple):
    frames: np.ndarray  # int [K], within the episode
    actions: np.ndarray  # [K, A]


class Trace(NamedTuple):
    """One episode to plot."""

    rank: str  # "worst", "median" or "best", by the policy's error
    episode: int
    instruction: str
    recorded: np.ndarray  # [T, A]
    chunks: list[Chunk]  # the policy's, laid end to end


@dataclass(frozen=True)
class Findings:
    """`errors`, `jitter` and `episode_errors` are as in `ActionScores`."""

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


def gather_findings(spec: PolicySpec, origins: ReplaySamples, scores: ActionScores, trained_episodes: int) -> Findings:
    """`trained_episodes` is how many of the replayed ones the policy was trained on."""
    numbers = np.append(scores.chunks, [*scores.errors.values(), *scores.jitter.values()])
    ranked = _ranked(scores.episode_errors)
    return Findings(
        origins=len(origins),
        trained_episodes=trained_episodes,
        is_finite=bool(np.isfinite(numbers).all()),
        fps=spec.fps,
        horizon=spec.horizon,
        errors=scores.errors,
        jitter=scores.jitter,
        episode_errors=scores.episode_errors,
        joints=_joints(spec, scores.joint_errors),
        traces=[_trace(spec, origins, scores.chunks, index, rank) for index, rank in ranked.items()],
    )


def _joints(spec: PolicySpec, errors: dict[str, np.ndarray]) -> list[Joint]:
    space = spec.motion.actions
    ranges = 2 * np.array(spec.actions.radius)
    spans = space.typical_ranges(ranges)
    return [
        Joint(
            name=space.names[at] if space.names and space.names[at] else f"action {at}",
            unit=space.units[at] if space.units and space.units[at] != UNKNOWN else "",
            span=float(spans[at]),
            is_scored=bool(ranges[at] > 0),
            error=float(errors["policy"][at]),
            baseline_error=min(float(errors[name][at]) for name in BASELINES),
        )
        for at in range(len(ranges))
    ]


def _ranked(episode_errors: dict[int, dict[str, float]]) -> dict[int, str]:
    """Returns the rank of up to three episodes, the worst first. An error that is not a number is the worst."""
    errors = [own.get("policy", 0.0) for own in episode_errors.values()]
    order = np.array(list(episode_errors))[np.argsort(errors)].tolist()
    ranks = {order[-1]: "worst"}
    if len(order) > 2:
        ranks[order[len(order) // 2]] = "median"
    ranks.setdefault(order[0], "best")
    return ranks


def _trace(spec: PolicySpec, origins: ReplaySamples, predicted: np.ndarray, index: int, rank: str) -> Trace:
    """`predicted` [origins, horizon, A] is the policy's chunk at every origin."""
    sampler = origins.sampler
    position = [episode.index for episode in origins.dataset].index(index)
    first, end = sampler.bounds[position : position + 2]
    chunks = []
    last_drawn = -1
    for row in np.flatnonzero(origins.episodes == position):
        if origins.frames[row] > last_drawn:
            ahead, action_mask = sampler.ahead(origins.frames[[row]], range(spec.horizon))
            frames = ahead[action_mask.cpu().numpy()]
            # An angle is drawn on the turn that the recording is on.
            actions = spec.motion.actions.continuous(predicted[row, : len(frames)], sampler.actions[frames[0]])
            chunks.append(Chunk(frames - first, actions))
            last_drawn = frames[-1]
    return Trace(rank, index, origins.dataset[position].instruction, sampler.actions[first:end], chunks)
