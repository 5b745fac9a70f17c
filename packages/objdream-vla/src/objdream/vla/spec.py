"""All that a policy carries beside its weights, so that a rollout can match training."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field

from objdream.core.config import Strict
from objdream.core.data.conventions import Conventions, is_libero
from objdream.core.data.dataset import Dataset
from objdream.core.data.motion import Motion
from objdream.core.data.rows import all_rows, followed_states
from objdream.core.errors import ObjDreamError
from objdream.core.phrases import PhraseBook
from objdream.vla.vlm import Template

MAX_NORMALISED = 10.0
MEASURED_LEADS = 6  # places in a chunk at which offsets are measured


class Range(Strict):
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


class Relative(Strict):
    """Joint targets that are learnt as offsets from the state in which their chunk starts."""

    joints: dict[int, int]
    """The state dimension of each such action dimension."""
    offsets: Range

    @classmethod
    def measure(cls, dataset: Dataset, horizon: int) -> Self:
        if not (joints := followed_states(dataset)):
            raise ObjDreamError(
                "policy.relative_actions is on, and no action dimension is a target for a state's: unset it"
            )
        leads = np.unique(np.linspace(0, horizon - 1, MEASURED_LEADS, dtype=int))
        actions, states = all_rows(dataset)
        lengths = [len(episode) for episode in dataset]
        rows, lasts, origins = (
            np.arange(len(actions)),
            np.repeat(np.cumsum(lengths) - 1, lengths),
            _origin(joints, states, actions),
        )
        offsets = [actions[np.minimum(rows + lead, lasts)] - origins for lead in leads]
        return cls(joints=joints, offsets=Range.measure(np.concatenate(offsets)))


def _origin(joints: dict[int, int], states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """[..., A]: what offsets are counted from, and zero in the other dimensions."""
    origin = np.zeros((*states.shape[:-1], actions.shape[-1]))
    origin[..., list(joints)] = states[..., list(joints.values())]
    return origin


class PolicySpec(Strict):
    cameras: dict[str, tuple[int, int]]
    """The height and width of each view, in the order that the VLM sees them."""
    external_camera: str
    orientation: Literal["upright"] = "upright"
    """Of the frames that a rollout takes, however the dataset stored them."""
    conventions: Conventions = Conventions()
    fps: float
    horizon: int
    actions: Range
    """Actions keep the dataset's units and conventions, the gripper's included."""
    relative: Relative | None = None
    action_names: list[str] = Field(default_factory=list)
    motion: Motion | None = None
    states: Range
    phrases: PhraseBook
    identity_width: int
    architecture: dict[str, Any]
    """The VLM's transformers config."""
    template: Template

    @property
    def views(self) -> Sequence[str]:
        return list(self.cameras)

    @property
    def is_libero(self) -> bool:
        return is_libero(len(self.actions), self.states.minimum, self.states.maximum)

    def description(self) -> dict[str, Any]:
        """What a robot's side needs to know, in plain values."""
        widths = len(self.actions), len(self.states)
        return self.model_dump(
            mode="json", include={"cameras", "external_camera", "fps", "horizon", "action_names", "motion"}
        ) | {
            "action_width": widths[0],
            "state_width": widths[1],
            "gripper": self.conventions.model_dump(mode="json")["gripper"],
            "is_libero": self.is_libero,
        }

    def normalise_state(self, state: np.ndarray) -> np.ndarray:
        """Held to training's range. Past it, Fourier features come round again, and high would pass for low."""
        return self.states.normalise(state.clip(self.states.minimum, self.states.maximum))

    def normalise_actions(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Chunks [..., H, A] that start in `state` [..., S], as the expert deals in them."""
        if self.relative is None:
            return self.actions.normalise(actions)
        return self.relative.offsets.normalise(actions - _origin(self.relative.joints, state[..., None, :], actions))

    def restore_actions(self, chunks: np.ndarray, state: np.ndarray) -> np.ndarray:
        """The inverse, within the range of the dataset's actions."""
        if self.relative is None:
            return self.actions.restore(chunks)
        actions = self.relative.offsets.restore(chunks) + _origin(self.relative.joints, state[..., None, :], chunks)
        return actions.clip(self.actions.minimum, self.actions.maximum).astype(np.float32)
