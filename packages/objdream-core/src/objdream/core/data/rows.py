"""A dataset's actions and states as training takes them: episode after episode, and without glitches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

GLITCH_SPREADS = 10  # how far outside a dimension's usual values a glitch lies, in widths of those
GLITCH_ROWS = 2  # it is also brief
GLITCH_SHARE = 0.001  # and rare: a gripper's one pulse an episode is none


@dataclass(frozen=True)
class Rows:
    actions: np.ndarray  # [frames, A]
    states: np.ndarray  # [frames, S]
    bounds: np.ndarray  # [episodes + 1]: each episode's first row, and the end

    @classmethod
    def join(cls, actions: Sequence[np.ndarray], states: Sequence[np.ndarray]) -> Self:
        return cls(np.concatenate(actions), np.concatenate(states), np.cumsum([0, *map(len, actions)]))

    def without_glitches(self) -> Self:
        """A glitch takes the nearest usual value. It would otherwise set the scale, and the limits of a robot."""
        actions, states = (
            np.where(glitches(values), values.clip(*_usual(values)), values) for values in (self.actions, self.states)
        )
        return type(self)(actions, states, self.bounds)

    @cached_property
    def episodes(self) -> np.ndarray:
        """[frames]: the position of each row's episode."""
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))

    @cached_property
    def stepping(self) -> np.ndarray:
        """The rows that have a next one in their episode."""
        return np.flatnonzero(self.episodes[1:] == self.episodes[:-1])

    def later(self, steps: int | np.ndarray) -> np.ndarray:
        """Returns for each row the one so many `steps` on, or else its episode's last."""
        return np.minimum(np.arange(len(self.actions)) + steps, self.bounds[self.episodes + 1] - 1)

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """Returns each episode's part of `values` [frames, ...]."""
        return np.split(values, self.bounds[1:-1])


def _usual(values: np.ndarray) -> np.ndarray:
    """Returns [2, D]: the 1st and 99th percentiles, and in a short dataset further in."""
    tail = min(0.1, max(0.01, (GLITCH_ROWS + 1) / len(values)))
    return np.quantile(values, [tail, 1 - tail], axis=0).astype(values.dtype)


def glitches(values: np.ndarray) -> np.ndarray:
    """Returns bool [frames, D]."""
    low, high = _usual(values)
    wild = (np.maximum(values - high, low - values) > GLITCH_SPREADS * (high - low)) & (high > low)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(wild, ((0, GLITCH_ROWS), (0, 0))), GLITCH_ROWS + 1, 0)
    return wild & ~windows.all(-1).any(0) & (wild.sum(0) <= max(GLITCH_ROWS, GLITCH_SHARE * len(values)))


def correlations(first: np.ndarray, second: np.ndarray, about_zero: bool = False) -> np.ndarray:
    """Returns the size [D, E] of the correlation between each of `first` [T, D] and each of `second` [T, E]."""
    first, second = (values.astype(np.float64) for values in (first, second))
    if len(first) and not about_zero:
        first, second = (values - values.mean(0) for values in (first, second))
    lengths = np.outer(np.linalg.norm(first, axis=0), np.linalg.norm(second, axis=0))
    return np.abs(first.T @ second) / np.maximum(lengths, 1e-300)
