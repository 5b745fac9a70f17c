"""What the numbers of an action or a state are: their names, their units, and which of them wrap round.

Axes: T rows, D dimensions.
"""

import re
from collections.abc import Sequence
from itertools import combinations
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field

from objdream.core.config import DimensionSetting, Strict
from objdream.core.errors import ObjDreamError, suggest

UNKNOWN = "unknown"
TURNS = {"rad": 2 * np.pi, "deg": 360.0}
# A dimension that is never used has the range of its jitter. These stand in where all of a unit's are like that.
LEAST_RANGES = {"rad": 0.5, "deg": 90 / np.pi, "m": 0.1, "mm": 100.0}
LONGEST_M = 20  # a robot that goes further counts in millimetres
NEAR_THE_WRAP = 0.03  # of a turn
SWITCH_LEVELS = 3  # what has no more distinct values than this is no angle
UNIT_NORM = 0.02  # how far a stored quaternion's length may be from 1
MOST_SEARCHED = 16  # columns, among which a quaternion is looked for in any order

ANGLE_WORDS = {"roll", "pitch", "yaw", "theta", "angle", "heading", "euler", "rpy", "rx", "ry", "rz"}
LENGTH_WORDS = {"x", "y", "z", "dx", "dy", "dz"}
QUATERNION_WORDS = {"quat", "quaternion", "qx", "qy", "qz", "qw"}
ROTATION_VECTOR_WORDS = {"rx", "ry", "rz", "rotvec", "axis"}
VELOCITY_WORDS = {"vel", "velocity", "velocities", "speed", "twist", "vx", "vy", "vz", "wx", "wy", "wz"}
DELTA_WORDS = {"delta", "deltas", "dx", "dy", "dz", "drx", "dry", "drz", "droll", "dpitch", "dyaw"}
GRIPPER_WORDS = {"gripper", "grip", "jaw"}

Role = Literal["action", "state"]


def words_of(name: str) -> set[str]:
    """Returns {"left", "wrist", "roll"} for "leftWrist_roll"."""
    return {word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


class Space(Strict):
    """The dimensions of an action or of a state. An empty one has no names, and nothing in it wraps."""

    names: list[str] = Field(default_factory=list)
    units: list[str] = Field(default_factory=list)
    angles: list[tuple[int, float]] = Field(default_factory=list)
    """Each dimension that wraps round, with its period."""
    quaternions: list[list[int]] = Field(default_factory=list)
    """The four dimensions of each."""
    rotation_vectors: list[list[int]] = Field(default_factory=list)
    """The three dimensions of each axis-angle that comes to half a turn, where it changes sign."""
    centre: list[float] = Field(default_factory=list)
    """A typical value. Of all the ways to write a pose, training takes the one that is nearest to this."""

    @classmethod
    def measure(
        cls, episodes: Sequence[np.ndarray], names: Sequence[str], settings: Sequence[DimensionSetting], role: Role
    ) -> Self:
        """Takes each episode's values [T, D]. What the `settings` say of this `role` replaces what is measured."""
        values = np.concatenate(episodes).astype(np.float64)
        steps = np.concatenate([np.diff(episode, axis=0) for episode in episodes])
        width = values.shape[1]
        names = list(names) if len(names) == width else [""] * width
        given = [(setting, select(getattr(setting, role), names, role)) for setting in settings]
        units = _units(values, names)
        units |= {at: setting.unit for setting, chosen in given if setting.unit for at in chosen}

        refused = {at for setting, chosen in given if setting.quaternion is not None for at in chosen}
        quaternions = [group for group in _quaternions(values, steps, names) if not refused & set(group)]
        quaternions += [chosen for setting, chosen in given if setting.quaternion and chosen]
        if any(len(group) != 4 for group in quaternions):
            raise ObjDreamError(f"data.dimensions: a quaternion needs four {role} dimensions")
        periods = {at: _period(values[:, at], steps[:, at], names[at], units.get(at)) for at in range(width)}
        stated = {at for setting, chosen in given if setting.period is not None for at in chosen}
        vectors = [group for group in _rotation_vectors(values, steps, names) if not stated & set(group)]
        periods |= {at: 0 for group in vectors for at in group}
        periods |= {at: setting.period for setting, chosen in given if setting.period is not None for at in chosen}
        angles = [(at, period) for at, period in periods.items() if period]

        centre = np.median(values, axis=0)
        for at, period in angles:
            start, length = _arc(values[:, at], period)
            middle = start + length / 2
            centre[at] = middle + period * np.round((centre[at] - middle) / period)
            units.setdefault(at, next((unit for unit, turn in TURNS.items() if np.isclose(turn, period)), UNKNOWN))
        for group in quaternions:
            mean = np.linalg.eigh(values[:, group].T @ values[:, group])[1][:, -1]
            centre[group] = mean * np.sign(mean[np.argmax(np.abs(mean) > 0.4)])  # some component is at least a half
            units |= dict.fromkeys(group, "quaternion")
        for group in vectors:
            half_turn = values[np.linalg.norm(values[:, group], axis=1).argmax(), group]
            centre[group] = half_turn * np.sign(half_turn[np.argmax(np.abs(half_turn) > 1.5)])
            units |= dict.fromkeys(group, "rad")
        listed = [units.get(at, UNKNOWN) for at in range(width)]
        rotations: dict[str, Any] = {"angles": angles, "quaternions": quaternions, "rotation_vectors": vectors}
        return cls(names=names, units=listed, centre=centre.tolist(), **rotations)

    @property
    def rotations(self) -> list[int]:
        """The dimensions in which one pose can be written in several ways."""
        return [*dict(self.angles), *(at for group in self.quaternions + self.rotation_vectors for at in group)]

    def label(self, at: int) -> str:
        """Returns a dimension as a message names it."""
        return f"{at} ({self.names[at]})" if self.names and self.names[at] else str(at)

    def nearest(self, values: np.ndarray, anchors: np.ndarray | None = None) -> np.ndarray:
        """Returns the poses `values` [..., D] as they are written nearest to `anchors` [..., D], or to the centre."""
        return self.continuous(values[..., None, :], anchors)[..., 0, :]

    def continuous(self, values: np.ndarray, anchors: np.ndarray | None = None) -> np.ndarray:
        """Returns the paths `values` [..., T, D] without wraps or changes of sign, starting as `nearest` would."""
        if not self.rotations:
            return values
        first = np.broadcast_to(self.centre if anchors is None else anchors, (*values.shape[:-2], values.shape[-1]))
        path = np.concatenate([first[..., None, :], values], axis=-2, dtype=np.float64)
        for at, period in self.angles:
            path[..., at] = np.unwrap(path[..., at], period=period)
        for group in self.quaternions:
            path[..., group] *= _signs(path[..., group])
        for group in self.rotation_vectors:
            turns = np.linalg.norm(path[..., group], axis=-1, keepdims=True).clip(1e-9)
            quaternions = np.concatenate([np.sin(turns / 2) / turns * path[..., group], np.cos(turns / 2)], axis=-1)
            path[..., group] *= np.where(_signs(quaternions) < 0, 1 - TURNS["rad"] / turns, 1)
        return path[..., 1:, :].astype(values.dtype)

    def typical_ranges(self, ranges: np.ndarray) -> np.ndarray:
        """Returns `ranges` [D], each raised to the typical one of its unit: an unused joint's is only its jitter."""
        units = np.array(self.units or [UNKNOWN] * len(ranges))
        typical = np.zeros(len(ranges))
        for unit in set(units.tolist()):
            own = units == unit
            peers = ranges[(ranges > 0) & (own | (unit not in LEAST_RANGES))]
            typical[own] = max(np.median(peers) if peers.size else 0, LEAST_RANGES.get(unit, 0))
        return np.maximum(ranges, typical)


def _signs(quaternions: np.ndarray) -> np.ndarray:
    """Returns [..., T, 1]: the sign that puts each of `quaternions` [..., T, 4] beside the one before it."""
    before = np.concatenate([quaternions[..., :1, :], quaternions[..., :-1, :]], axis=-2)
    return np.where((quaternions * before).sum(-1, keepdims=True) < 0, -1, 1).cumprod(-2)


def select(chosen: Sequence[int | str], names: Sequence[str], role: Role) -> list[int]:
    """Returns the index of each dimension that a setting names."""
    for key in chosen:
        if isinstance(key, str) and key not in names:
            hint = suggest(key, filter(None, names)) if any(names) else "give its index, since the dataset has no names"
            raise ObjDreamError(f"data.dimensions: the {role} has no dimension {key!r}: {hint}")
        if isinstance(key, int) and not 0 <= key < len(names):
            raise ObjDreamError(f"data.dimensions: the {role} has no dimension {key}: count from 0 to {len(names) - 1}")
    return [names.index(key) if isinstance(key, str) else key for key in chosen]


def _units(values: np.ndarray, names: Sequence[str]) -> dict[int, str]:
    """A name tells an angle from a length, and the largest value among its like tells the unit."""
    words = [words_of(name) - ({"x", "y", "z"} if words_of(name) & {"rot", "rotation"} else set()) for name in names]
    plain = [at for at, own in enumerate(words) if not own & (VELOCITY_WORDS | QUATERNION_WORDS | GRIPPER_WORDS)]
    angles = [at for at in plain if words[at] & ANGLE_WORDS]
    lengths = [at for at in plain if words[at] & LENGTH_WORDS and at not in angles]
    largest = np.quantile(np.abs(values), 0.99, axis=0)
    units = dict.fromkeys(angles, "deg" if largest[angles].max(initial=0) > 1.5 * TURNS["rad"] else "rad")
    return units | dict.fromkeys(lengths, "mm" if largest[lengths].max(initial=0) > LONGEST_M else "m")


def _period(values: np.ndarray, steps: np.ndarray, name: str, unit: str | None) -> float:
    """Returns the period of an angle [T] that wraps in the recordings, or that comes so near that it may. Else 0."""
    if words_of(name) & (VELOCITY_WORDS | DELTA_WORDS | GRIPPER_WORDS) or len(np.unique(values)) <= SWITCH_LEVELS:
        return 0
    for period in [turn for own, turn in TURNS.items() if unit in (None, own)]:
        turned = np.abs((steps + period / 2) % period - period / 2)
        if np.count_nonzero(turned > period / 4) > 2:  # but for a glitch, only a switch or a velocity changes so fast
            continue
        for start in -period / 2, 0:
            low = (values.min() - start) / period
            high = (values.max() - start) / period
            if low < -NEAR_THE_WRAP / 10 or high > 1 + NEAR_THE_WRAP / 10:
                continue
            # Many things are near zero, so only a name makes that a place to wrap.
            is_near = high > 1 - NEAR_THE_WRAP or (low < NEAR_THE_WRAP and bool(start or unit))
            if (np.abs(steps) > 0.75 * period).any() or (is_near and _arc(values, period)[1] <= period / 2):
                return period
    return 0


def _arc(values: np.ndarray, period: float) -> tuple[float, float]:
    """Returns the start and the length of the shortest arc that holds all the angles."""
    ordered = np.sort(values % period)
    gaps = np.diff(ordered, prepend=ordered[-1] - period)
    return float(ordered[gaps.argmax()]), float(period - gaps.max())


def _rotation_vectors(values: np.ndarray, steps: np.ndarray, names: Sequence[str]) -> list[list[int]]:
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


def _quaternions(values: np.ndarray, steps: np.ndarray, names: Sequence[str]) -> list[list[int]]:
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
