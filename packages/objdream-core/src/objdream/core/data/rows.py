"""Concatenates the actions and states of a dataset's episodes, and removes glitches from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

# A glitch is a value that is far from the usual ones, brief and rare.
GLITCH_SPREADS = 10  # Its distance from the usual range is over this many times that range's width.
GLITCH_ROWS = 2  # It lasts for at most this many rows.
GLITCH_FRACTION = 0.001  # It affects at most this fraction of rows, so a gripper pulse in every episode is no glitch.


@dataclass(frozen=True)
class Rows:
    """The actions and states of several episodes, concatenated along the time axis."""

    actions: np.ndarray  # [frames, A]
    states: np.ndarray  # [frames, S]
    bounds: np.ndarray  # [episodes + 1]: the first row of each episode, followed by the number of rows

    @classmethod
    def join(cls, actions: Sequence[np.ndarray], states: Sequence[np.ndarray]) -> Self:
        """Concatenates the actions [T, A] and the states [T, S] of each episode."""
        return cls(np.concatenate(actions), np.concatenate(states), np.cumsum([0, *map(len, actions)]))

    def without_glitches(self) -> Self:
        """Returns a copy in which each glitch is clipped to its dimension's usual range.

        A glitch is a rare value far outside that range (see `find_glitches`).
        It would otherwise distort the normalisation statistics and the robot's limits.
        """
        return type(self)(_clip_glitches(self.actions), _clip_glitches(self.states), self.bounds)

    @cached_property
    def episodes(self) -> np.ndarray:
        """The position in the dataset of each row's episode, int [frames]."""
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))

    @cached_property
    def transitions(self) -> np.ndarray:
        """The indices of the rows that are followed by another row of the same episode."""
        return np.flatnonzero(self.episodes[1:] == self.episodes[:-1])

    def state_changes(self) -> np.ndarray:
        """Returns the change of the state [transitions, S] from each row in `transitions` to the next row."""
        return self.states[self.transitions + 1] - self.states[self.transitions]

    def later_indices(self, steps: int | np.ndarray) -> np.ndarray:
        """Returns, for each row, the index of the row that is `steps` later, clipped to its episode's last row."""
        return np.minimum(np.arange(len(self.actions)) + steps, self.bounds[self.episodes + 1] - 1)

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """Returns each episode's part of `values` [frames, ...]."""
        return np.split(values, self.bounds[1:-1])


def _usual(values: np.ndarray) -> np.ndarray:
    """Returns each dimension's usual range [2, D]: its 1st to 99th percentile, or narrower in a short dataset."""
    tail = min(0.1, max(0.01, (GLITCH_ROWS + 1) / len(values)))
    return np.quantile(values, [tail, 1 - tail], axis=0).astype(values.dtype)


def _clip_glitches(values: np.ndarray) -> np.ndarray:
    return np.where(find_glitches(values), values.clip(*_usual(values)), values)


def find_glitches(values: np.ndarray) -> np.ndarray:
    """Returns a bool mask [frames, D] of the values that lie over ten times the usual range's width outside it.

    Nothing is marked in a dimension in which such values last for more than two rows, or occur in more than two rows
    and more than 0.1% of the rows. The usual range is about the 1st to the 99th percentile.
    """
    low, high = _usual(values)
    is_far = (np.maximum(values - high, low - values) > GLITCH_SPREADS * (high - low)) & (high > low)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(is_far, ((0, GLITCH_ROWS), (0, 0))), GLITCH_ROWS + 1, 0)
    is_brief = ~windows.all(-1).any(0)
    is_rare = is_far.sum(0) <= max(GLITCH_ROWS, GLITCH_FRACTION * len(values))
    return is_far & is_brief & is_rare


def correlations(first: np.ndarray, second: np.ndarray, about_zero: bool = False) -> np.ndarray:
    """Returns the absolute correlation [D, E] between each column of `first` [T, D] and of `second` [T, E].

    With `about_zero`, the columns' means are not subtracted, so the result is the absolute cosine similarity.
    """
    first, second = (values.astype(np.float64) for values in (first, second))
    if len(first) and not about_zero:
        first, second = (values - values.mean(0) for values in (first, second))
    lengths = np.outer(np.linalg.norm(first, axis=0), np.linalg.norm(second, axis=0))
    return np.abs(first.T @ second) / np.maximum(lengths, 1e-300)
