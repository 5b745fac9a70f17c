"""Finds the dimensions that hold rotations: angles that wrap, rotation vectors and quaternions.

The functions take `values` for T rows, and `steps`, the changes from row to row within episodes.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from objdream.core.data.names import QUATERNION_WORDS, ROTATION_VECTOR_WORDS, named_kind, words_of

TURNS = {"rad": 2 * np.pi, "deg": 360.0, "mdeg": 360_000.0}  # The size of a whole turn in each unit.
NEAR_THE_WRAP = 0.03  # An angle within this fraction of a turn of its wrap point may wrap when the policy runs.
SWITCH_LEVELS = 3  # A dimension with at most this many distinct values is not an angle.
UNIT_NORM = 0.02  # A stored quaternion's squared length may differ from 1 by this much.
UNIT_NORM_ROWS = 0.98  # A quaternion has unit length in more than this fraction of the rows.
SAMPLED_ROWS = 200
MAX_SEARCHED = 16  # Among at most this many dimensions, every combination of four is tried as a quaternion.
MAX_GLITCHES = 2  # An angle may change by over a quarter turn in at most this many steps.
WRAP_JUMP = 0.75  # A step of more than this fraction of a turn is a wrap.
FLIP_JUMP = 1.9  # A step of this many times a vector's length is a sign flip. An exact flip gives 2.
COMPONENT_JUMP = 0.5  # In a sign flip, a rotation vector's component jumps if it changes by more radians than this.
MAX_UNFOLDED = 1.5 * np.pi  # The greatest length of a rotation vector that was recorded past half a turn.
ROUNDING = 1e-3


def period_of(values: np.ndarray, steps: np.ndarray, name: str, unit: str | None) -> float:
    """Returns the period of a dimension [T] that is an angle which wraps or nearly wraps. Otherwise returns 0.

    `steps` holds the changes of `values` from row to row within episodes. `unit` is the dimension's unit, or None to
    try every angle unit. A dimension whose `name` implies a velocity, a delta or a gripper gives 0.
    """
    if named_kind(name) or len(np.unique(values)) <= SWITCH_LEVELS:
        return 0
    for period in [turn for turn_unit, turn in TURNS.items() if unit in (None, turn_unit)]:
        turned = np.abs((steps + period / 2) % period - period / 2)
        if np.count_nonzero(turned > period / 4) > MAX_GLITCHES:  # Only a switch or a velocity changes so fast.
            continue
        has_wrapped = (np.abs(steps) > WRAP_JUMP * period).any()
        # If recordings in [-pi, pi] and in [0, 2 pi] were joined, one pose appears twice, a whole turn apart.
        is_joined = -period / 2 - ROUNDING <= values.min() < 0 and period / 2 < values.max() <= period + ROUNDING
        is_apart = np.ptp(values) > period / 2 >= shortest_arc(values, period)[1]
        if is_joined and (is_apart or has_wrapped):
            return period
        for start in -period / 2, 0:
            low = (values.min() - start) / period
            high = (values.max() - start) / period
            if low < -NEAR_THE_WRAP / 10 or high > 1 + NEAR_THE_WRAP / 10:
                continue
            # Many quantities are near zero, so zero counts as a wrap point only for a known angle.
            is_near = high > 1 - NEAR_THE_WRAP or (low < NEAR_THE_WRAP and bool(start or unit))
            if has_wrapped or (is_near and shortest_arc(values, period)[1] <= period / 2):
                return period
    return 0


def shortest_arc(values: np.ndarray, period: float) -> tuple[float, float]:
    """Returns the start and the length of the shortest arc that holds all the angles."""
    ordered = np.sort(values % period)
    gaps = np.diff(ordered, prepend=ordered[-1] - period)
    return float(ordered[gaps.argmax()]), float(period - gaps.max())


def find_rotation_vectors(values: np.ndarray, steps: np.ndarray, names: Sequence[str]) -> list[list[int]]:
    """Returns each group of three adjacent dimensions of `values` [T, D] that is an axis-angle near half a turn.

    `steps` holds the changes of `values` from row to row within episodes, and `names` the dimensions' names. A group
    counts if its names mark it as a rotation vector, or if it has no names and its sign flips.

    Three Euler angles can have a combined length above pi, although no single one of them exceeds pi.
    """
    found: list[list[int]] = []
    for start in range(len(names) - 2):
        group = [start, start + 1, start + 2]
        words = [words_of(names[index]) for index in group]
        longest = np.linalg.norm(values[:, group], axis=1).max()
        is_unfolded = np.pi + ROUNDING < np.abs(values[:, group]).max() and longest < MAX_UNFOLDED and all(words)
        reaches_half_turn = np.pi * (1 - 2 * NEAR_THE_WRAP) < longest < np.pi + ROUNDING
        if not (is_unfolded or reaches_half_turn) or (found and start in found[-1]):
            continue
        # In a sign flip, several components jump at once. Euler angles wrap one at a time.
        flips = steps[np.linalg.norm(steps[:, group], axis=1) > FLIP_JUMP * np.pi][:, group]
        is_named = all(name_words & ROTATION_VECTOR_WORDS for name_words in words)
        if is_named or (not any(words) and ((np.abs(flips) > COMPONENT_JUMP).sum(1) > 1).any()):
            found.append(group)
    return found


def find_quaternions(values: np.ndarray, steps: np.ndarray, names: Sequence[str]) -> list[list[int]]:
    """Returns the groups of four dimensions of `values` [T, D] that are unit quaternions.

    `steps` holds the changes of `values` from row to row within episodes, and `names` the dimensions' names. Unless its
    names mark it as a quaternion, a group is rejected if it is constant, or if three of its dimensions already have
    unit length and its sign never flips. That rules out a unit vector, or a sine and a cosine, beside zeros.
    """
    squares = values[np.linspace(0, len(values) - 1, min(len(values), SAMPLED_ROWS), dtype=int)] ** 2

    def is_unit(group: Sequence[int]) -> bool:
        return bool((np.abs(squares[:, group].sum(1) - 1) < UNIT_NORM).mean() > UNIT_NORM_ROWS)

    def is_named(group: Sequence[int]) -> bool:
        return all(words_of(names[index]) & (QUATERNION_WORDS | {"orientation"}) for index in group)

    def is_certain(group: Sequence[int]) -> bool:
        """Returns false for a unit vector, or a sine and a cosine, beside zeros. Their signs never flip."""
        jumps = (np.linalg.norm(steps[:, group], axis=1) > FLIP_JUMP).any()
        flips = jumps and (np.ptp(squares[:, group], 0) > 0).sum() > 1
        return is_named(group) or flips or not any(map(is_unit, map(list, combinations(group, 3))))

    small = np.flatnonzero(squares.max(0) < 1 + UNIT_NORM).tolist()
    candidates = [list(range(index, index + 4)) for index in small if set(range(index, index + 4)) <= set(small)]
    named = [index for index in small if is_named([index])]
    for pool in named, small:
        if len(pool) <= MAX_SEARCHED:
            candidates += map(list, combinations(pool, 4))
    found: list[list[int]] = []
    for group in sorted(filter(is_unit, candidates), key=lambda group: not is_named(group)):
        moves = np.ptp(squares[:, group], axis=0).any()
        if (is_named(group) or moves) and is_certain(group) and not any(set(group) & set(other) for other in found):
            found.append(group)
    return found
