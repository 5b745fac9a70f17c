"""What the numbers of an action or a state are: their names, their units, and which of them wrap round.

Axes: T rows, D dimensions.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field

from objdream.core.config.schema import DimensionSetting, Strict
from objdream.core.data.names import ANGLE_WORDS, LENGTH_WORDS, QUATERNION_WORDS, named_kind, words_of
from objdream.core.data.topology import TURNS, find_quaternions, find_rotation_vectors, period_of, shortest_arc
from objdream.core.errors import ObjDreamError, suggest

UNKNOWN = "unknown"
# A dimension that is never used has the range of its jitter. These stand in where all of a unit's are like that.
LEAST_RANGES = {"rad": 0.5, "deg": 90 / np.pi, "mdeg": 90_000 / np.pi, "m": 0.1, "mm": 100.0}
LONGEST_M = 20  # a robot that goes further counts in millimetres

Role = Literal["action", "state"]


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
        quaternions = [group for group in find_quaternions(values, steps, names) if not refused & set(group)]
        quaternions += [chosen for setting, chosen in given if setting.quaternion and chosen]
        if any(len(group) != 4 for group in quaternions):
            raise ObjDreamError(f"data.dimensions: a quaternion needs four {role} dimensions")
        periods = {at: period_of(values[:, at], steps[:, at], names[at], units.get(at)) for at in range(width)}
        stated = {at for setting, chosen in given if setting.period is not None for at in chosen}
        vectors = [group for group in find_rotation_vectors(values, steps, names) if not stated & set(group)]
        periods |= {at: 0 for group in vectors for at in group}
        periods |= {at: setting.period for setting, chosen in given if setting.period is not None for at in chosen}
        angles = [(at, period) for at, period in periods.items() if period]

        centre = np.median(values, axis=0)
        for at, period in angles:
            start, length = shortest_arc(values[:, at], period)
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

    @cached_property
    def rotations(self) -> list[int]:
        """The dimensions in which one pose can be written in several ways."""
        return [*dict(self.angles), *(at for group in self.quaternions + self.rotation_vectors for at in group)]

    def label(self, at: int) -> str:
        """Returns a dimension as a message names it."""
        return f"{at} ({self.names[at]})" if self.names and self.names[at] else str(at)

    def nearest(self, values: np.ndarray, anchors: np.ndarray | None = None) -> np.ndarray:
        """Returns the poses `values` [..., D] as they are written nearest to `anchors` [..., D], or to the centre."""
        return self.continuous(values[..., None, :], anchors)[..., 0, :] if self.rotations else values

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
    kinds = list(map(named_kind, names))
    plain = [at for at, own in enumerate(words) if kinds[at] in (None, "delta") and not own & QUATERNION_WORDS]
    angles = [at for at in plain if words[at] & ANGLE_WORDS]
    lengths = [at for at in plain if words[at] & LENGTH_WORDS and at not in angles]
    largest = np.quantile(np.abs(values), 0.99, axis=0)
    widest = largest[angles].max(initial=0)
    unit = next((unit for unit, turn in TURNS.items() if widest <= 1.5 * turn), UNKNOWN)
    # A joint that is hardly used has small values in any unit, and the other joints then show that it is no radians.
    others = largest[[at for at in plain if at not in angles and at not in lengths]]
    is_doubtful = unit == "rad" and others.size and np.median(others) > 1.5 * TURNS["rad"]
    units = {} if is_doubtful else dict.fromkeys(angles, unit)
    return units | dict.fromkeys(lengths, "mm" if largest[lengths].max(initial=0) > LONGEST_M else "m")
