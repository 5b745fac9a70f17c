"""Describes the dimensions of an action or a state: their names, their units, and which of them are rotations.

Axes: T rows, D dimensions.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, Self

import numpy as np
from pydantic import Field

from objdream.core.config.schema import DimensionSetting, Strict
from objdream.core.data.names import ANGLE_WORDS, LENGTH_WORDS, QUATERNION_WORDS, named_kind, words_of
from objdream.core.data.topology import TURNS, find_quaternions, find_rotation_vectors, period_of, shortest_arc
from objdream.core.errors import ErrorCode, ObjDreamError, suggest

UNKNOWN = "unknown"
# The range of an unused dimension is only its noise. These minimum ranges apply even if all of a unit's are unused.
MIN_RANGES = {"rad": 0.5, "deg": 90 / np.pi, "mdeg": 90_000 / np.pi, "m": 0.1, "mm": 100.0}
MAX_METRES = 20  # Lengths with larger values than this are taken to be in millimetres.
MAX_TURNS = 1.5  # An angle's unit is the first in which its values stay within this many turns.
# A rotation's sign is chosen by its first component above these sizes. A unit quaternion has a component of at least
# 0.5, and a rotation vector of half a turn has one of at least 1.8.
LARGE_QUATERNION_COMPONENT = 0.4
LARGE_VECTOR_COMPONENT = 1.5

Role = Literal["action", "state"]


class Space(Strict):
    """A description of the dimensions of an action vector or a state vector.

    An empty `Space` has no names and no rotations.
    """

    names: list[str] = Field(default_factory=list)
    units: list[str] = Field(default_factory=list)
    angles: list[tuple[int, float]] = Field(default_factory=list)
    """The index and the period of each dimension that is an angle which wraps round."""
    quaternions: list[list[int]] = Field(default_factory=list)
    """The indices of the four dimensions of each quaternion."""
    rotation_vectors: list[list[int]] = Field(default_factory=list)
    """The indices of the three dimensions of each axis-angle that reaches half a turn, where its sign flips."""
    centre: list[float] = Field(default_factory=list)
    """A typical value of each dimension. Training uses the representation of a pose that is nearest to this."""

    @classmethod
    def measure(
        cls, episodes: Sequence[np.ndarray], names: Sequence[str], settings: Sequence[DimensionSetting], role: Role
    ) -> Self:
        """Measures the space from each episode's values [T, D]. The `settings` for this `role` take precedence.

        `names` are the dimensions' names, which are ignored unless there are D of them. `role` is "action" or "state".
        """
        values = np.concatenate(episodes).astype(np.float64)
        steps = np.concatenate([np.diff(episode, axis=0) for episode in episodes])
        width = values.shape[1]
        names = list(names) if len(names) == width else [""] * width
        selections = [(setting, select_dimensions(getattr(setting, role), names, role)) for setting in settings]
        units = _units(values, names)
        units |= {index: setting.unit for setting, chosen in selections if setting.unit for index in chosen}

        stated_quaternions = {
            index for setting, chosen in selections if setting.quaternion is not None for index in chosen
        }
        quaternions = [group for group in find_quaternions(values, steps, names) if not stated_quaternions & set(group)]
        quaternions += [chosen for setting, chosen in selections if setting.quaternion and chosen]
        if any(len(group) != 4 for group in quaternions):
            raise ObjDreamError(
                f"data.dimensions: a quaternion needs four {role} dimensions", ErrorCode.INVALID_SETTING
            )
        periods = {
            index: period_of(values[:, index], steps[:, index], names[index], units.get(index))
            for index in range(width)
        }
        stated_periods = {index for setting, chosen in selections if setting.period is not None for index in chosen}
        vectors = [group for group in find_rotation_vectors(values, steps, names) if not stated_periods & set(group)]
        periods |= {index: 0 for group in vectors for index in group}
        periods |= {
            index: setting.period for setting, chosen in selections if setting.period is not None for index in chosen
        }
        angles = [(index, period) for index, period in periods.items() if period]

        centre = np.median(values, axis=0)
        for index, period in angles:
            start, length = shortest_arc(values[:, index], period)
            middle = start + length / 2
            centre[index] = middle + period * np.round((centre[index] - middle) / period)
            units.setdefault(index, next((unit for unit, turn in TURNS.items() if np.isclose(turn, period)), UNKNOWN))
        for group in quaternions:
            mean = np.linalg.eigh(values[:, group].T @ values[:, group])[1][:, -1]
            centre[group] = mean * np.sign(mean[np.argmax(np.abs(mean) > LARGE_QUATERNION_COMPONENT)])
            units |= dict.fromkeys(group, "quaternion")
        for group in vectors:
            half_turn = values[np.linalg.norm(values[:, group], axis=1).argmax(), group]
            centre[group] = half_turn * np.sign(half_turn[np.argmax(np.abs(half_turn) > LARGE_VECTOR_COMPONENT)])
            units |= dict.fromkeys(group, "rad")
        unit_list = [units.get(index, UNKNOWN) for index in range(width)]
        return cls(
            names=names,
            units=unit_list,
            angles=angles,
            quaternions=quaternions,
            rotation_vectors=vectors,
            centre=centre.tolist(),
        )

    @cached_property
    def rotations(self) -> list[int]:
        """The dimensions that belong to a rotation, in which one pose has several representations."""
        return [*dict(self.angles), *(index for group in self.quaternions + self.rotation_vectors for index in group)]

    def label(self, index: int) -> str:
        """Returns a dimension's index and name for use in a message, such as "3 (yaw)"."""
        return f"{index} ({self.names[index]})" if self.names and self.names[index] else str(index)

    def nearest(self, values: np.ndarray, anchors: np.ndarray | None = None) -> np.ndarray:
        """Returns the representation of each pose in `values` [..., D] that is nearest to `anchors` [..., D].

        The default anchor is the space's centre.
        """
        return self.continuous(values[..., None, :], anchors)[..., 0, :] if self.rotations else values

    def continuous(self, values: np.ndarray, anchors: np.ndarray | None = None) -> np.ndarray:
        """Returns the trajectories `values` [..., T, D] with angles unwrapped and sign flips removed.

        Each trajectory starts in the representation that is nearest to `anchors` [..., D], or to the space's centre.
        """
        if not self.rotations:
            return values
        first = np.broadcast_to(self.centre if anchors is None else anchors, (*values.shape[:-2], values.shape[-1]))
        path = np.concatenate([first[..., None, :], values], axis=-2, dtype=np.float64)
        for index, period in self.angles:
            path[..., index] = np.unwrap(path[..., index], period=period)
        for group in self.quaternions:
            path[..., group] *= _signs(path[..., group])
        for group in self.rotation_vectors:
            turns = np.linalg.norm(path[..., group], axis=-1, keepdims=True).clip(1e-9)
            quaternions = np.concatenate([np.sin(turns / 2) / turns * path[..., group], np.cos(turns / 2)], axis=-1)
            path[..., group] *= np.where(_signs(quaternions) < 0, 1 - TURNS["rad"] / turns, 1)
        return path[..., 1:, :].astype(values.dtype)

    def typical_ranges(self, ranges: np.ndarray) -> np.ndarray:
        """Returns `ranges` [D], with each raised to at least the median non-zero range of comparable dimensions.

        For a unit in `MIN_RANGES`, those are the dimensions in that unit, and its minimum applies too. For any other
        unit, they are all the dimensions.
        The range of an unused joint would otherwise be only the size of its noise.
        """
        units = np.array(self.units or [UNKNOWN] * len(ranges))
        typical = np.zeros(len(ranges))
        for unit in set(units.tolist()):
            has_unit = units == unit
            peers = ranges[(ranges > 0) & (has_unit | (unit not in MIN_RANGES))]
            typical[has_unit] = max(np.median(peers) if peers.size else 0, MIN_RANGES.get(unit, 0))
        return np.maximum(ranges, typical)


def _signs(quaternions: np.ndarray) -> np.ndarray:
    """Returns the signs [..., T, 1] that put each of `quaternions` [..., T, 4] in its predecessor's hemisphere."""
    before = np.concatenate([quaternions[..., :1, :], quaternions[..., :-1, :]], axis=-2)
    return np.where((quaternions * before).sum(-1, keepdims=True) < 0, -1, 1).cumprod(-2)


def select_dimensions(chosen: Sequence[int | str], names: Sequence[str], role: Role) -> list[int]:
    """Returns the indices of the dimensions that a `data.dimensions` setting gives by name or by index.

    `chosen` is the setting's list, and `names` has every dimension's name. `role` is used only in error messages.
    """
    for key in chosen:
        if isinstance(key, str) and key not in names:
            hint = suggest(key, filter(None, names)) if any(names) else "give its index, since the dataset has no names"
            raise ObjDreamError(
                f"data.dimensions: the {role} has no dimension {key!r}: {hint}", ErrorCode.INVALID_SETTING
            )
        if isinstance(key, int) and not 0 <= key < len(names):
            raise ObjDreamError(
                f"data.dimensions: the {role} has no dimension {key}: count from 0 to {len(names) - 1}",
                ErrorCode.INVALID_SETTING,
            )
    return [names.index(key) if isinstance(key, str) else key for key in chosen]


def _units(values: np.ndarray, names: Sequence[str]) -> dict[int, str]:
    """Guesses units by dimension. Names tell angles from lengths, and the largest angle or length gives the unit."""
    words = [words_of(name) - ({"x", "y", "z"} if words_of(name) & {"rot", "rotation"} else set()) for name in names]
    kinds = list(map(named_kind, names))
    plain = [
        index for index in range(len(names)) if kinds[index] in (None, "delta") and not words[index] & QUATERNION_WORDS
    ]
    angles = [index for index in plain if words[index] & ANGLE_WORDS]
    lengths = [index for index in plain if words[index] & LENGTH_WORDS and index not in angles]
    largest = np.quantile(np.abs(values), 0.99, axis=0)
    widest = largest[angles].max(initial=0)
    unit = next((unit for unit, turn in TURNS.items() if widest <= MAX_TURNS * turn), UNKNOWN)
    # A joint that hardly moves has small values in any unit. If other joints have large values, it might not be
    # radians.
    others = largest[[index for index in plain if index not in angles and index not in lengths]]
    is_doubtful = unit == "rad" and others.size and np.median(others) > MAX_TURNS * TURNS["rad"]
    units = {} if is_doubtful else dict.fromkeys(angles, unit)
    return units | dict.fromkeys(lengths, "mm" if largest[lengths].max(initial=0) > MAX_METRES else "m")
