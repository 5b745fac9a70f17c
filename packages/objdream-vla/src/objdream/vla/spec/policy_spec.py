"""The description that a policy stores beside its weights, so that inference treats data exactly as training did.

Axes: B batch, T rows, H action horizon, A action width, S state width.
"""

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
MEASURED_ACTIONS = 200_000  # the most actions from which the statistics of chunks are measured
MEASURED_LEADS = 6  # the number of steps of a chunk that are measured, where all steps share one scale
LEAST_OFFSET_SCALE = 0.6  # as a fraction of the scale of the absolute actions
LEAST_GROWTH = 0.1  # the smallest scale of a step's offset, as a fraction of the last step's


class NormStats(Strict):
    """The normalisation statistics of actions or states. Each list has one number for each dimension."""

    minimum: list[float]
    maximum: list[float]
    centre: list[float]
    radius: list[float]
    """The distance from `centre` that is normalised to 1. It is zero for a constant dimension."""

    @classmethod
    def measure(cls, values: np.ndarray) -> Self:
        """Measures `values` [T, D]. The 1st and 99th percentiles set the scale, so outliers hardly matter."""
        minimum, low, high, maximum = np.quantile(values.astype(np.float64), [0, 0.01, 0.99, 1], axis=0)
        # The scale is widened until no value is clipped. Otherwise, a gripper that closes less than 1% of the time
        # would be scaled by its jitter.
        reach = np.maximum(maximum - (high + low) / 2, (high + low) / 2 - minimum)
        radius = np.maximum((high - low) / 2, reach / MAX_NORMALISED)
        return cls(minimum=list(minimum), maximum=list(maximum), centre=list((high + low) / 2), radius=list(radius))

    def __len__(self) -> int:
        return len(self.centre)

    def normalise(self, values: np.ndarray) -> np.ndarray:
        """Maps the usual range of `values` [..., D] to -1..1, and clips at `MAX_NORMALISED`.

        A constant dimension becomes zero.
        """
        radius = np.where(np.array(self.radius) > 0, self.radius, np.inf)
        return ((values - np.array(self.centre)) / radius).clip(-MAX_NORMALISED, MAX_NORMALISED).astype(np.float32)

    def restore(self, values: np.ndarray) -> np.ndarray:
        """Converts normalised `values` back to the dataset's units, and clips them to the dataset's range."""
        return (values * np.array(self.radius) + self.centre).clip(self.minimum, self.maximum).astype(np.float32)


class RelativeActions(Strict):
    """A normalisation that expresses actions as offsets from where the robot is when their chunk starts.

    A joint's target is measured from that joint's state. A delta is added to the deltas before it, so that the next
    step corrects an error in one step, and errors do not add up over the chunk.
    """

    joints: dict[int, int]
    """Maps each action dimension that is a joint's target to the state dimension of that joint."""
    deltas: list[int] = Field(default_factory=list)
    """The action dimensions that are summed along the chunk."""
    offsets: NormStats
    """The normalisation statistics of the offsets."""
    growth: list[list[float]] | None = None
    """The typical size [H, A] of each step's offset, relative to the offset at the chunk's last step."""

    @classmethod
    def measure(cls, rows: Rows, horizon: int, motion: Motion) -> Self | None:
        """Measures the offsets in the demonstrations. Returns None if no action is a target, delta or velocity."""
        joints = motion.joints
        deltas = np.flatnonzero(motion.is_movement).tolist()
        if not joints and not deltas:
            return None
        actions, states, action_mask = sample_chunks(rows, horizon, motion)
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
        """Measures offsets for joint targets only, with one scale for all steps. Returns None if there are none."""
        if not motion.joints:
            return None
        leads = np.unique(np.linspace(0, horizon - 1, MEASURED_LEADS, dtype=int))
        actions = np.stack([rows.actions[rows.later_indices(lead)] for lead in leads], axis=1)
        offsets = _offsets(motion.joints, [], actions, rows.states)
        return cls(joints=motion.joints, offsets=NormStats.measure(np.concatenate(offsets)))

    def normalise(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Converts the first K actions [..., K, A] of chunks that start in `state` [..., S] to normalised offsets."""
        offsets = self.offsets.normalise(_offsets(self.joints, self.deltas, actions, state))
        return offsets / self._growth(actions)

    def restore(self, chunks: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Converts normalised offsets [..., K, A] back to actions in the dataset's units."""
        actions = self.offsets.restore(chunks * self._growth(chunks)).astype(np.float64)
        actions[..., self.deltas] = np.diff(actions[..., self.deltas], axis=-2, prepend=0)
        actions[..., list(self.joints)] += state[..., None, list(self.joints.values())]
        return actions

    def _growth(self, chunks: np.ndarray) -> np.ndarray:
        return np.array(self.growth or [[1]], np.float32)[: chunks.shape[-2]]


def sample_chunks(rows: Rows, horizon: int, motion: Motion) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Picks chunks that are evenly spaced through the demonstrations.

    Returns the chunks [B, H, A], the states [B, S] in which they start, and a mask [B, H] that is false at padding.
    """
    starts = np.unique(np.linspace(0, len(rows.actions) - 1, MEASURED_ACTIONS // horizon, dtype=int))
    lasts = rows.bounds[rows.episodes[starts] + 1, None] - 1
    ahead = starts[:, None] + np.arange(horizon)
    states = motion.states.nearest(rows.states[starts])
    return motion.near(rows.actions[np.minimum(ahead, lasts)], states), states, ahead <= lasts


def _offsets(joints: dict[int, int], deltas: list[int], actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Converts the `joints` and `deltas` of `actions` [..., K, A] to offsets from `state` [..., S]. The rest stay."""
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
    """The description of a trained policy: its cameras, its robot, its normalisation and its VLM's architecture."""

    cameras: dict[str, tuple[int, int]]
    """The height and width of each view, in the order that the VLM sees them."""
    external_camera: str
    """The name of the view in which the object encoder finds objects."""
    orientation: Literal["upright"] = "upright"
    """The orientation of the images that a rollout takes, however the dataset stored them."""
    conventions: Conventions = Conventions()
    """The conventions of the training dataset, such as the values that open and close the gripper."""
    fps: float
    """The control rate, in actions a second."""
    horizon: int
    """The number of actions in a chunk."""
    replan: int
    """The number of a chunk's actions that the robot executes before the next policy call."""
    forecast_steps: list[int]
    """The number of frames by which each of the dynamics module's forecasts looks ahead."""
    actions: NormStats
    """The statistics of the actions. Actions keep the dataset's units and conventions, including the gripper's."""
    relative: RelativeActions | None = None
    """The normalisation of actions as offsets, or None if the policy learns the actions as they are."""
    motion: Motion
    """The meaning of each action and state dimension, such as a joint's target, a delta or a gripper."""
    is_libero: bool = False
    """Whether the robot is LIBERO's, whose usual clients rotate the images before they send them."""
    stiffness: list[float] = Field(default_factory=list)
    """The strength with which each action dimension is smoothed along a chunk."""
    states: NormStats
    """The statistics of the robot's state."""
    state_motion: bool = False
    """Whether the network gets the state's change since the last call, as well as the state."""
    phrases: PhraseBook
    """The object phrases that each training instruction had."""
    instruction: str | None = None
    """The first of the training instructions, as it was written."""
    identity_width: int
    """The width of an object's identity vector, which the object encoder gives."""
    architecture: dict[str, Any]
    """The VLM's transformers config."""
    template: PromptTemplate
    """The fixed tokens of the VLM's prompt."""
    limits: InterlockLimits | None = None
    """The limits with which the interlocks compare a rollout."""

    @property
    def views(self) -> Sequence[str]:
        """The cameras' names, in the order that the VLM sees them."""
        return list(self.cameras)

    def description(self) -> dict[str, Any]:
        """Returns what the program on the robot needs to know about the policy, as values that JSON can hold."""
        fields = {"cameras", "external_camera", "fps", "horizon", "motion", "is_libero"}
        return self.model_dump(mode="json", include=fields) | {
            "replan": self.replan,
            "action_names": self.motion.actions.names if any(self.motion.actions.names) else [],
            "action_width": len(self.actions),
            "state_width": len(self.states),
            "gripper": self.conventions.model_dump(mode="json")["gripper"],
        }

    def largest_steps(self) -> np.ndarray:
        """Returns for each action dimension the furthest that its command moved the robot in one demonstrated step."""
        reach = np.maximum(np.abs(self.actions.minimum), np.abs(self.actions.maximum))
        return np.where(self.motion.is_movement, reach, self.motion.largest_change)

    def commands(self, chunk: np.ndarray, committed: np.ndarray, is_joined: bool) -> np.ndarray:
        """Turns a `chunk` [H, A] in the dataset's units into the commands that are sent to the robot.

        The chunk is spliced onto the `committed` actions [k, A], smoothed, and clipped to the dataset's range.
        Quaternions are scaled to length 1. `is_joined` skips the splicing. Set it if the expert was given the committed
        actions, and so continues them.
        """
        if len(committed) and not is_joined:
            chunk = splice(chunk, committed, self.motion, self.largest_steps())
        actions = smooth(chunk, self.stiffness, len(committed)).clip(self.actions.minimum, self.actions.maximum)
        for group in self.motion.actions.quaternions:
            actions[:, group] /= np.linalg.norm(actions[:, group], axis=1, keepdims=True)
        return actions.astype(np.float32)

    def normalise_state(self, state: np.ndarray) -> np.ndarray:
        """Clips `state` to the range seen in training, and normalises it.

        Fourier features are periodic, so without clipping a very high value would look like a low one.
        """
        return self.states.normalise(state.clip(self.states.minimum, self.states.maximum))

    def model_state(self, state: np.ndarray, previous: np.ndarray) -> np.ndarray:
        """Returns the normalised `state` [..., S], followed by its change since `previous` if `state_motion` is set."""
        state = self.motion.states.nearest(state)
        previous = self.motion.states.nearest(previous, state)
        now = self.normalise_state(state)
        return np.concatenate([now, now - self.normalise_state(previous)], axis=-1) if self.state_motion else now

    @property
    def model_state_width(self) -> int:
        """The width of the network's state input, which `model_state` returns."""
        return len(self.states) * (2 if self.state_motion else 1)

    def normalise_actions(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Converts chunks [..., H, A] that start in `state` [..., S] to the normalised form that the expert learns."""
        state = self.motion.states.nearest(state)
        actions = self.motion.near(actions, state)
        if self.relative is None:
            return self.actions.normalise(actions)
        return self.relative.normalise(actions, state)

    def restore_actions(self, chunks: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Reverses `normalise_actions`, and clips the result to the range of the dataset's actions."""
        if self.relative is None:
            return self.actions.restore(chunks)
        actions = self.relative.restore(chunks, self.motion.states.nearest(state))
        return actions.clip(self.actions.minimum, self.actions.maximum).astype(np.float32)
