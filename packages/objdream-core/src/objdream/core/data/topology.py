"""Finding the dimensions in which one pose can be written in several ways. Axes: T rows, D dimensions."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from objdream.core.data.names import QUATERNION_WORDS, ROTATION_VECTOR_WORDS, named_kind, words_of

TURNS = {"rad": 2 * np.pi, "deg": 360.0, "mdeg": 360_000.0}
NEAR_THE_WRAP = 0.03  # of a turn
SWITCH_LEVELS = 3  # what has no more distinct values than this is no angle
UNIT_NORM = 0.02  # how far a stored quaternion's length may be from 1
MOST_SEARCHED = 16  # columns, among which a quaternion is looked for in any order


def period_of(values: np.ndarray, steps: np.ndarray, name: str, unit: str | None) -> float:
    """Returns the period of an angle [T] that wraps in the recordings, or that comes so near that it may. Else 0."""
    if named_kind(name) or len(np.unique(values)) <= SWITCH_LEVELS:
        return 0
    for period in [turn for own, turn in TURNS.items() if unit in (None, own)]:
        turned = np.abs((steps + period / 2) % period - period / 2)
        if np.count_nonzero(turned > period / 4) > 2:  # but for a glitch, only a switch or a velocity changes so fast
            continue
        # Recordings of both conventions, joined, have one pose a whole turn apart.
        is_joined = -period / 2 - 1e-3 <= values.min() < 0 and period / 2 < values.max() <= period + 1e-3
        is_apart = np.ptp(values) > period / 2 >= shortest_arc(values, period)[1]
        if is_joined and (is_apart or (np.abs(steps) > 0.75 * period).any()):
            return period
        for start in -period / 2, 0:
            low = (values.min() - start) / period
            high = (values.max() - start) / period
            if low < -NEAR_THE_WRAP / 10 or high > 1 + NEAR_THE_WRAP / 10:
                continue
            # Many things are near zero, so only a name makes that a place to wrap.
            is_near = high > 1 - NEAR_THE_WRAP or (low < NEAR_THE_WRAP and bool(start or unit))
            if (np.abs(steps) > 0.75 * period).any() or (is_near and shortest_arc(values, period)[1] <= period / 2):
                return period
    return 0


def shortest_arc(values: np.ndarray, period: float) -> tuple[float, float]:
    """Returns the start and the length of the shortest arc that holds all the angles."""
    ordered = np.sort(values % period)
    gaps = np.diff(ordered, prepend=ordered[-1] - period)
    return float(ordered[gaps.argmax()]), float(period - gaps.max())


def find_rotation_vectors(values: np.ndarray, steps: np.ndarray, names: Sequence[str]) -> list[list[int]]:
    """Returns the runs of three dimensions that are an axis-angle near half a turn.

    Euler angles pass pi in their length together, and none does so alone.
    """
    found: list[list[int]] = []
    for start in range(len(names) - 2):
        group = [start, start + 1, start + 2]
        words = [words_of(names[at]) for at in group]
        longest = np.linalg.norm(values[:, group], axis=1).max()
        is_unfolded = np.pi + 1e-3 < np.abs(values[:, group]).max() and longest < 1.5 * np.pi and all(words)
        if not (is_unfolded or np.pi * (1 - 2 * NEAR_THE_WRAP) < longest < np.pi + 1e-3) or (
            found and start in found[-1]
        ):
            continue
        # At a change of sign, more than one of the three jumps, which no Euler angles do together.
        flips = steps[np.linalg.norm(steps[:, group], axis=1) > 1.9 * np.pi][:, group]
        is_named = all(own & ROTATION_VECTOR_WORDS for own in words)
        if is_named or (not any(words) and ((np.abs(flips) > 0.5).sum(1) > 1).any()):
            found.append(group)
    return found


def find_quaternions(values: np.ndarray, steps: np.ndarray, names: Sequence[str]) -> list[list[int]]:
    """Returns the groups of four dimensions whose length is always 1."""
    squares = values[np.linspace(0, len(values) - 1, min(len(values), 200), dtype=int)] ** 2

    def is_unit(group: Sequence[int]) -> bool:
        return bool((np.abs(squares[:, group].sum(1) - 1) < UNIT_NORM).mean() > 0.98)

    def is_named(group: Sequence[int]) -> bool:
        return all(words_of(names[at]) & (QUATERNION_WORDS | {"orientation"}) for at in group)

    def is_certain(group: Sequence[int]) -> bool:
        """A unit vector, or a sine and a cosine, also has length 1 beside zeros. Its sign matters, and never jumps."""
        flips = (np.linalg.norm(steps[:, group], axis=1) > 1.9).any() and (np.ptp(squares[:, group], 0) > 0).sum() > 1
        return is_named(group) or flips or not any(map(is_unit, map(list, combinations(group, 3))))

    small = np.flatnonzero(squares.max(0) < 1 + UNIT_NORM).tolist()
    candidates = [list(range(at, at + 4)) for at in small if set(range(at, at + 4)) <= set(small)]
    named = [at for at in small if is_named([at])]
    for pool in named, small:
        if len(pool) <= MOST_SEARCHED:
            candidates += map(list, combinations(pool, 4))
    found: list[list[int]] = []
    for group in sorted(filter(is_unit, candidates), key=lambda group: not is_named(group)):
        moves = np.ptp(squares[:, group], axis=0).any()
        if (is_named(group) or moves) and is_certain(group) and not any(set(group) & set(other) for other in found):
            found.append(group)
    return found
