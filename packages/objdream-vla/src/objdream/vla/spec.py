"""All that a policy carries beside its weights, so that a rollout can match training."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np

from objdream.core.config import Strict
from objdream.core.phrases import PhraseBook
from objdream.vla.vlm import Template

MAX_NORMALISED = 10.0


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


class PolicySpec(Strict):
    cameras: dict[str, tuple[int, int]]
    """The height and width of each view, in the order that the VLM sees them."""
    external_camera: str
    orientation: Literal["upright"] = "upright"
    fps: float
    horizon: int
    actions: Range
    """Actions keep the dataset's units and conventions, the gripper's included."""
    states: Range
    phrases: PhraseBook
    identity_width: int
    architecture: dict[str, Any]
    """The VLM's transformers config."""
    template: Template

    @property
    def views(self) -> Sequence[str]:
        return list(self.cameras)
