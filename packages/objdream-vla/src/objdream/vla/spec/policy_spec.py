"""All that a policy carries beside its weights, so that a rollout can match training."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field

from objdream.core.config.schema import Strict
from objdream.core.data.conventions import Conventions
from objdream.core.data.motion import Motion
from objdream.core.data.phrases import PhraseBook
from objdream.core.data.rows import Rows
from objdream.vla.spec.interlock_limits import InterlockLimits
from objdream.vla.spec.smoothing import smooth
from objdream.vla.spec.splicing import splice

MAX_NORMALISED = 10.0
MEASURED_ACTIONS = 200_000  # in a spread of chunks, from which offsets get their scale
MEASURED_LEADS = 6  # places in a chunk, for offsets that have one scale
LEAST_OFFSET_SCALE = 0.6  # of the scale of the actions themselves
LEAST_GROWTH = 0.1


class NormStats(Strict):
    """Of each dimension of the training data."""

    minimum: list[float]
    maximum: list[float]
    centre: list[float]
    radius: list[float]
    """`centre` plus and minus this is mapped to -1..1. Zero for a constant dimension."""

    @classmethod
    def measure(cls, values: np.ndarray) -> Self:
        """From [T, D]. Percentiles set the scale, so that an outlier does not squeeze the rest."""
        minimum, low, high, maximum = np.quantile(values.astype(np.float64), [0, 0.01, 0.99, 1], axis=0)
        # Widened until all values fit: a gripper that closes under 1% of the time has only jitter between them.
        reach = np.maximum(maximum - (high + low) / 2, (high + low) / 2 - minimum)
        radius = np.maximum((high - low) / 2, reach / MAX_NORMALISED)
        return cls(minimum=list(minimum), maximum=list(maximum), centre=list((high + low) / 2), radius=list(radius))

    def __len__(self) -> int:
        return len(self.centre)

    def normalise(self, values: np.ndarray) -> np.ndarray:
        radius = np.where(np.array(self.radius) > 0, self.radius, np.inf)
        return ((values - np.array(self.centre)) / radius).clip(-MAX_NORMALISED, MAX_NORMALISED).astype(np.float32)

    def restore(self, values: np.ndarray) -> np.ndarray:
        """In the dataset's units, and within the range that it has."""
        return (values * np.array(self.radius) + self.centre).clip(self.minimum, self.maximum).astype(np.float32)


class RelativeActions(Strict):
    """Actions that are learnt as offsets from where the robot is when their chunk starts.

    A joint's target is counted from that joint's state. A delta is added to those before it, so that an error in one
    step is made up for by the next, and does not add up over the chunk.
    """

    joints: dict[int, int]
    """The state dimension of each action dimension that is a joint's target."""
    deltas: list[int] = Field(default_factory=list)
    """The action dimensions that are summed along the chunk."""
    offsets: NormStats
    growth: list[list[float]] | None = None
    """[H, A]: the typical size of each step's offset, relative to the last step's."""

    @classmethod
    def measure(cls, rows: Rows, horizon: int, motion: Motion) -> Self | None:
        """Returns None if no action dimension is a joint's target or a movement."""
        joints = motion.joints
        deltas = np.flatnonzero(motion.is_movement).tolist()
        if not joints and not deltas:
            return None
        actions, states, action_mask = spread_of_chunks(rows, horizon, motion)
        offsets = _offsets(joints, deltas, actions, states)
        scale = NormStats.measure(offsets[action_mask])
        # A joint that hardly moves within a chunk would otherwise have its noise count as much as the others' motion.
        radius = np.maximum(scale.radius, LEAST_OFFSET_SCALE * np.array(NormStats.measure(actions[:, 0]).radius))
        scale = scale.model_copy(update={"radius": radius.tolist()})
        sizes = np.abs(scale.normalise(offsets)).mean(0)
        growth = np.ones_like(sizes)
        growing = [*joints, *deltas]
        growth[:, growing] = (sizes / np.maximum(sizes[-1], 1e-9)).clip(LEAST_GROWTH, 1)[:, growing]
        return cls(joints=joints, deltas=deltas, offsets=scale, growth=growth.tolist())

    @classmethod
    def measure_joints(cls, rows: Rows, horizon: int, motion: Motion) -> Self | None:
        """Returns offsets for the joint targets alone, with one scale for all steps. None if there are no targets."""
        if not motion.joints:
            return None
        leads = np.unique(np.linspace(0, horizon - 1, MEASURED_LEADS, dtype=int))
        actions = np.stack([rows.actions[rows.later(lead)] for lead in leads], axis=1)
        offsets = _offsets(motion.joints, [], actions, rows.states)
        return cls(joints=motion.joints, offsets=NormStats.measure(np.concatenate(offsets)))

    def normalise(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """From the first K actions [..., K, A] of chunks that start in `state` [..., S]."""
        offsets = self.offsets.normalise(_offsets(self.joints, self.deltas, actions, state))
        return offsets / self._growth(actions)

    def restore(self, chunks: np.ndarray, state: np.ndarray) -> np.ndarray:
        actions = self.offsets.restore(chunks * self._growth(chunks)).astype(np.float64)
        actions[..., self.deltas] = np.diff(actions[..., self.deltas], axis=-2, prepend=0)
        actions[..., list(self.joints)] += state[..., None, list(self.joints.values())]
        return actions

    def _growth(self, chunks: np.ndarray) -> np.ndarray:
        return np.array(self.growth or [[1]], np.float32)[: chunks.shape[-2]]


def spread_of_chunks(rows: Rows, horizon: int, motion: Motion) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns chunks [B, H, A], the states [B, S] that they start in, and which actions [B, H] are not padding."""
    starts = np.unique(np.linspace(0, len(rows.actions) - 1, MEASURED_ACTIONS // horizon, dtype=int))
    lasts = rows.bounds[rows.episodes[starts] + 1, None] - 1
    ahead = starts[:, None] + np.arange(horizon)
    states = motion.states.nearest(rows.states[starts])
    return motion.near(rows.actions[np.minimum(ahead, lasts)], states), states, ahead <= lasts


def _offsets(joints: dict[int, int], deltas: list[int], actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """[..., K, A] and [..., S] -> [..., K, A], in which the other dimensions are as they were."""
    offsets = actions.astype(np.float64)
    offsets[..., deltas] = offsets[..., deltas].cumsum(-2)
    offsets[..., list(joints)] -= state[..., None, list(joints.values())]
    return offsets


class PromptTemplate(Strict):
    """The token ids that surround the images and follow the object block."""

    before_image: list[int]
    after_image: list[int]
    action_prompt: list[int]


class PolicySpec(Strict):
    cameras: dict[str, tuple[int, int]]
    """The height and width of each view, in the order that the VLM sees them."""
    external_camera: str
    orientation: Literal["upright"] = "upright"
    """Of the frames that a rollout takes, however the dataset stored them."""
    conventions: Conventions = Conventions()
    fps: float
    horizon: int
    replan: int
    """How many actions of a chunk to run before the next call."""
    forecast_steps: list[int]
    """How many frames ahead each of the dynamics module's forecasts is."""
    actions: NormStats
    """Actions keep the dataset's units and conventions, the gripper's included."""
    relative: RelativeActions | None = None
    motion: Motion
    is_libero: bool = False
    """Whether the robot is LIBERO's, whose own clients turn its pictures."""
    stiffness: list[float] = Field(default_factory=list)
    """How strongly each action dimension is smoothed along a chunk."""
    states: NormStats
    state_motion: bool = False
    """Whether the model's state is followed by its change since the last call."""
    phrases: PhraseBook
    instruction: str | None = None
    """The first of the training instructions, as it was written."""
    identity_width: int
    architecture: dict[str, Any]
    """The VLM's transformers config."""
    template: PromptTemplate
    limits: InterlockLimits | None = None
    """What the interlocks hold a rollout to."""

    @property
    def views(self) -> Sequence[str]:
        return list(self.cameras)

    def description(self) -> dict[str, Any]:
        """What a robot's side needs to know, in plain values."""
        return self.model_dump(
            mode="json", include={"cameras", "external_camera", "fps", "horizon", "motion", "is_libero"}
        ) | {
            "replan": self.replan,
            "action_names": self.motion.actions.names if any(self.motion.actions.names) else [],
            "action_width": len(self.actions),
            "state_width": len(self.states),
            "gripper": self.conventions.model_dump(mode="json")["gripper"],
        }

    def largest_steps(self) -> np.ndarray:
        """Returns [A]: the furthest that each dimension's command moved the robot in one step of a demonstration."""
        reach = np.maximum(np.abs(self.actions.minimum), np.abs(self.actions.maximum))
        return np.where(self.motion.is_movement, reach, self.motion.largest_change)

    def commands(self, chunk: np.ndarray, committed: np.ndarray, is_joined: bool) -> np.ndarray:
        """Returns what a robot is sent of a restored `chunk` [H, A]: smooth, and led into from `committed` [k, A].

        A chunk `is_joined` already if the expert was given those actions.
        """
        if len(committed) and not is_joined:
            chunk = splice(chunk, committed, self.motion, self.largest_steps())
        actions = smooth(chunk, self.stiffness, len(committed)).clip(self.actions.minimum, self.actions.maximum)
        for group in self.motion.actions.quaternions:
            actions[:, group] /= np.linalg.norm(actions[:, group], axis=1, keepdims=True)
        return actions.astype(np.float32)

    def normalise_state(self, state: np.ndarray) -> np.ndarray:
        """Held to training's range. Past it, Fourier features come round again, and high would pass for low."""
        return self.states.normalise(state.clip(self.states.minimum, self.states.maximum))

    def model_state(self, state: np.ndarray, previous: np.ndarray) -> np.ndarray:
        """Returns the model's input [..., `model_state_width`], from the state now and at the last call [..., S]."""
        state = self.motion.states.nearest(state)
        previous = self.motion.states.nearest(previous, state)
        now = self.normalise_state(state)
        return np.concatenate([now, now - self.normalise_state(previous)], axis=-1) if self.state_motion else now

    @property
    def model_state_width(self) -> int:
        return len(self.states) * (2 if self.state_motion else 1)

    def normalise_actions(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Chunks [..., H, A] that start in `state` [..., S], as the expert deals in them."""
        state = self.motion.states.nearest(state)
        actions = self.motion.near(actions, state)
        if self.relative is None:
            return self.actions.normalise(actions)
        return self.relative.normalise(actions, state)

    def restore_actions(self, chunks: np.ndarray, state: np.ndarray) -> np.ndarray:
        """The inverse, within the range of the dataset's actions."""
        if self.relative is None:
            return self.actions.restore(chunks)
        actions = self.relative.restore(chunks, self.motion.states.nearest(state))
        return actions.clip(self.actions.minimum, self.actions.maximum).astype(np.float32)
