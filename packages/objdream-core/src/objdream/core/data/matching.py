"""Checks that all the recordings for one policy use the same column order and the same units."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.space import Role, Space, select_dimensions
from objdream.core.errors import ErrorCode, ObjDreamError

OTHER_UNITS = 20  # Units differ if one dimension is this many times as large. Degrees are 57 times radians.
MOSTLY_OTHER_UNITS = 8  # Units also differ if most dimensions are this many times as large.
FACTORS = (180 / np.pi, 100, 255, 1000)  # The conversion factors between common units.
FACTOR_TOLERANCE = 0.05
CERTAIN_RATIO = FACTORS[-1] / 3  # An idle joint does not explain a ratio as large as this.
IDLE = 0.05  # A dimension is idle if its range is below this fraction of a typical range.
SMOOTH = 10  # A dimension shows motion, and not only noise, if its range is this many times its mean step.
# A column is misplaced if its range overlaps that of its counterpart by less than the first fraction, and that of
# another column by more than the second.
POOR_OVERLAP = 0.2
GOOD_OVERLAP = 0.6
ROLES: tuple[Role, ...] = ("state", "action")


def match_columns(first: Dataset, other: Dataset) -> Dataset:
    """Returns `other` with its named columns in the order that `first` has.

    Raises an error if the values suggest different units, or if the orders differ and the names do not show how.
    """
    for role in ROLES:
        wanted = list(getattr(first, f"{role}_names"))
        names = list(getattr(other, f"{role}_names"))
        is_matched = bool(wanted) and sorted(wanted) == sorted(names) and len(set(names)) == len(names)
        moved = [name for name in {*names} & {*wanted} if names.index(name) != wanted.index(name)]
        if is_matched and names != wanted:
            order = [names.index(name) for name in wanted]
            field = f"{role}s"
            episodes = [replace(episode, **{field: getattr(episode, field)[:, order]}) for episode in other]
            other = replace(other, episodes=episodes, **{f"{role}_names": wanted})  # type: ignore[arg-type]
        elif not is_matched and moved:
            raise ObjDreamError(
                f"{first.path} and {other.path} have {role} dimension {min(moved)} in different places, and "
                "their dimensions do not have the same names: train a separate policy on each",
                ErrorCode.INVALID_DATASET,
            )
        labels = str(first.path), str(other.path)
        _check_units(first, first.episodes, other.episodes, role, labels)
        if not is_matched:
            _check_order(first.episodes, other.episodes, role, labels)
    return other


def check_sessions(dataset: Dataset) -> None:
    """Raises an error if some episodes' states are so much larger than others' that their units probably differ."""
    moving = [episode for episode in dataset if len(episode) > 1 and np.ptp(episode.states, axis=0).any()]
    if len(moving) < 2 or moving[0].states.shape[1] < 3:
        return
    sizes = np.array([np.median(np.abs(episode.states[[0, len(episode) // 2, -1]]).max(0)) for episode in moving])
    order = sizes.argsort()
    ratios = sizes[order[1:]] / np.where(sizes[order[:-1]] > 0, sizes[order[:-1]], np.inf)
    if ratios.max() > OTHER_UNITS:
        small, large = ([moving[position] for position in part] for part in np.split(order, [ratios.argmax() + 1]))
        labels = f"episode {small[0].index}", f"episode {large[0].index} of {dataset.path}"
        _check_units(dataset, small, large, "state", labels)


def _check_units(
    dataset: Dataset, first: Sequence[Episode], second: Sequence[Episode], role: Role, labels: tuple[str, str]
) -> None:
    """Raises an error if two groups of episodes seem to use different units. `labels` names the two groups."""
    names = list(getattr(dataset, f"{role}_names"))
    sizes, ranges, steps = np.stack([_extent(episodes, role) for episodes in (first, second)], axis=1)
    names = names or [""] * sizes.shape[1]
    compared = (ranges > 0).all(0) & (sizes > 0).all(0)
    for setting in dataset.settings.dimensions:  # A unit that a setting gives applies to all the datasets.
        compared[select_dimensions(getattr(setting, role), names, role)] &= setting.unit is None
    for small, large in (0, 1), (1, 0):
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.where(compared, np.minimum(sizes[large] / sizes[small], ranges[large] / ranges[small]), 0)
            is_converted = np.isclose((sizes[large] / sizes[small])[:, None], FACTORS, rtol=FACTOR_TOLERANCE).any(1)
        # A joint that one task leaves idle has a small range in any unit, so its ratio proves nothing.
        is_used = is_converted | (ratios > CERTAIN_RATIO) | (ranges[small] > IDLE * np.quantile(ranges[small], 0.75))
        one_differs = ((ratios > OTHER_UNITS) & is_used & (ranges[small] > SMOOTH * steps[small])).any()
        most_differ = compared.sum() > 2 and 2 * (ratios > MOSTLY_OTHER_UNITS).sum() > compared.sum()
        if one_differs or most_differ:
            index = int(ratios.argmax())
            label = Space(names=names).label(index)
            raise ObjDreamError(
                f"{role} dimension {label} is {ratios[index]:.0f} times as large in {labels[large]} "
                f"as in {labels[small]}, so their units probably differ: convert both to one unit or, if the units are "
                "the same, give that dimension's unit in data.dimensions",
                ErrorCode.INVALID_DATASET,
            )


def _check_order(first: Sequence[Episode], second: Sequence[Episode], role: Role, labels: tuple[str, str]) -> None:
    """Raises an error if columns seem to be in different orders, because they have each other's ranges of values."""
    low, high = np.quantile(_values(first, role), [0.01, 0.99], 0)
    other_low, other_high = np.quantile(_values(second, role), [0.01, 0.99], 0)
    shared = np.minimum(high[:, None], other_high) - np.maximum(low[:, None], other_low)
    overlap = shared.clip(0) / (np.maximum(high[:, None], other_high) - np.minimum(low[:, None], other_low) + 1e-12)
    misplaced = np.flatnonzero((overlap.diagonal() < POOR_OVERLAP) & (overlap.max(1) > GOOD_OVERLAP))
    if len(misplaced) > 1 and (elsewhere := int(overlap[misplaced[0]].argmax())) in misplaced:
        raise ObjDreamError(
            f"{role} dimension {misplaced[0]} of {labels[0]} has the values of dimension {elsewhere} of {labels[1]}, "
            "which suggests that their columns are in different orders: give them the same names in both datasets, "
            "or train a separate policy on each",
            ErrorCode.INVALID_DATASET,
        )


def _values(episodes: Sequence[Episode], role: Role) -> np.ndarray:
    return np.concatenate([getattr(episode, f"{role}s") for episode in episodes])


def _extent(episodes: Sequence[Episode], role: Role) -> np.ndarray:
    """Returns each dimension's largest magnitude, range and mean step, as [3, D], ignoring outliers."""
    values = _values(episodes, role)
    low, high = np.quantile(values, [0.01, 0.99], axis=0)
    steps = np.abs(np.diff(values.clip(low, high), axis=0, append=values[-1:])).mean(0)
    return np.stack([np.maximum(-low, high), high - low, steps])
