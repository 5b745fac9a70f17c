"""Making sure that the recordings which train one policy mean the same by each column."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.space import Role, Space, select
from objdream.core.errors import ObjDreamError

OTHER_UNITS = 20  # the ratio of sizes from which one dimension cannot be in the same unit: degrees are 57 times radians
MOSTLY_OTHER_UNITS = 8  # the same, if most dimensions have it
FACTORS = (180 / np.pi, 100, 255, 1000)  # between the usual units
IDLE = 0.05  # of a typical range
SMOOTH = 10  # a dimension really moves if its range is so many times its mean step
ROLES: tuple[Role, ...] = ("state", "action")


def in_columns_of(first: Dataset, other: Dataset) -> Dataset:
    """Returns `other` with its columns in the order of `first`'s, where names tell. Refuses what else differs."""
    for role in ROLES:
        wanted = list(getattr(first, f"{role}_names"))
        own = list(getattr(other, f"{role}_names"))
        is_matched = bool(wanted) and sorted(wanted) == sorted(own) and len(set(own)) == len(own)
        if is_matched and own != wanted:
            order = [own.index(name) for name in wanted]
            field = f"{role}s"
            episodes = [replace(episode, **{field: getattr(episode, field)[:, order]}) for episode in other]
            other = replace(other, episodes=episodes, **{f"{role}_names": wanted})  # type: ignore[arg-type]
        elif not is_matched and (
            moved := [name for name in {*own} & {*wanted} if own.index(name) != wanted.index(name)]
        ):
            raise ObjDreamError(
                f"{first.path} and {other.path} have {role} dimension {min(moved)} in different places, among "
                "dimensions that differ: train them apart"
            )
        where = str(first.path), str(other.path)
        _check_units(first, first.episodes, other.episodes, role, where)
        if not is_matched:
            _check_order(first.episodes, other.episodes, role, where)
    return other


def check_sessions(dataset: Dataset) -> None:
    """Refuses a dataset that was merged from sessions in different units."""
    moving = [episode for episode in dataset if len(episode) > 1 and np.ptp(episode.states, axis=0).any()]
    if len(moving) < 2 or moving[0].states.shape[1] < 3:
        return
    sizes = np.array([np.median(np.abs(episode.states[[0, len(episode) // 2, -1]]).max(0)) for episode in moving])
    order = sizes.argsort()
    ratios = sizes[order[1:]] / np.where(sizes[order[:-1]] > 0, sizes[order[:-1]], np.inf)
    if ratios.max() > OTHER_UNITS:
        small, large = ([moving[at] for at in part] for part in np.split(order, [ratios.argmax() + 1]))
        where = f"episode {small[0].index}", f"episode {large[0].index} of {dataset.path}"
        _check_units(dataset, small, large, "state", where)


def _check_units(
    dataset: Dataset, first: Sequence[Episode], second: Sequence[Episode], role: Role, where: tuple[str, str]
) -> None:
    names = list(getattr(dataset, f"{role}_names"))
    sizes, ranges, steps = np.stack([_extent(episodes, role) for episodes in (first, second)], axis=1)
    names = names or [""] * sizes.shape[1]
    compared = (ranges > 0).all(0) & (sizes > 0).all(0)
    for setting in dataset.settings.dimensions:  # a unit that is given holds for all the datasets
        compared[select(getattr(setting, role), names, role)] &= setting.unit is None
    for small, large in (0, 1), (1, 0):
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.where(compared, np.minimum(sizes[large] / sizes[small], ranges[large] / ranges[small]), 0)
            is_converted = np.isclose((sizes[large] / sizes[small])[:, None], FACTORS, rtol=0.05).any(1)
        # An arm that one task leaves idle drifts by little beside its other joints, in whatever unit.
        is_used = is_converted | (ratios > FACTORS[-1] / 3) | (ranges[small] > IDLE * np.quantile(ranges[small], 0.75))
        is_one = ((ratios > OTHER_UNITS) & is_used & (ranges[small] > SMOOTH * steps[small])).any()
        if is_one or (compared.sum() > 2 and 2 * (ratios > MOSTLY_OTHER_UNITS).sum() > compared.sum()):
            at = int(ratios.argmax())
            raise ObjDreamError(
                f"{role} dimension {Space(names=names).label(at)} is {ratios[at]:.0f} times as large in {where[large]} "
                f"as in {where[small]}, so their units differ: convert one, or if they do not, give that dimension's "
                "unit in data.dimensions"
            )


def _check_order(first: Sequence[Episode], second: Sequence[Episode], role: Role, where: tuple[str, str]) -> None:
    """Without names, columns are out of order if some have the ranges of other columns, and not of their own."""
    (low, high), (other_low, other_high) = (np.quantile(_values(own, role), [0.01, 0.99], 0) for own in (first, second))
    shared = np.minimum(high[:, None], other_high) - np.maximum(low[:, None], other_low)
    overlap = shared.clip(0) / (np.maximum(high[:, None], other_high) - np.minimum(low[:, None], other_low) + 1e-12)
    strays = np.flatnonzero((overlap.diagonal() < 0.2) & (overlap.max(1) > 0.6))
    if len(strays) > 1 and (elsewhere := int(overlap[strays[0]].argmax())) in strays:
        raise ObjDreamError(
            f"{role} dimension {strays[0]} of {where[0]} has the values of dimension {elsewhere} of {where[1]}, so "
            "their columns are in different orders: give them the same names, or train them apart"
        )


def _values(episodes: Sequence[Episode], role: Role) -> np.ndarray:
    return np.concatenate([getattr(episode, f"{role}s") for episode in episodes])


def _extent(episodes: Sequence[Episode], role: Role) -> np.ndarray:
    """Returns [3, D]: each dimension's largest size, its range and its mean step, all but for outliers."""
    values = _values(episodes, role)
    low, high = np.quantile(values, [0.01, 0.99], axis=0)
    steps = np.abs(np.diff(values.clip(low, high), axis=0, append=values[-1:])).mean(0)
    return np.stack([np.maximum(-low, high), high - low, steps])
