"""How a dataset's robot moved, from which a client keeps it from jerking and knows how to hold it still."""

import re
from collections.abc import Collection
from typing import Literal, Self

import numpy as np

from objdream.core.config import Strict
from objdream.core.data.conventions import is_libero
from objdream.core.data.dataset import Dataset
from objdream.core.data.rows import all_rows, followed_states, gripper_dimensions
from objdream.core.errors import ObjDreamError

MOVES = 0.6  # the correlation with a state's change from which an action counts as a movement

Kind = Literal["target", "delta", "unknown"]


class Motion(Strict):
    kinds: list[Kind]
    """Of each action dimension. Repeating a target holds the robot still, and so does a delta of zero."""
    largest_change: list[float]
    """From one action to the next."""
    leads: list[tuple[int, int, float, float]]
    """For each target of a joint: its action and state dimensions, and the least and most that it was ahead."""

    @classmethod
    def measure(cls, dataset: Dataset, deltas: Collection[int] | None = None) -> Self:
        """`deltas` says which action dimensions are such, where that cannot be seen."""
        actions, states = (values.astype(np.float64) for values in all_rows(dataset))
        width, starts = actions.shape[1], np.cumsum([0, *map(len, dataset)])[:-1]
        if not all(0 <= each < width for each in deltas or ()):
            raise ObjDreamError(f"data.deltas must count from 0 within an action, which has {width}")
        rows = np.setdiff1d(np.arange(len(actions) - 1), starts - 1)  # those with a next in their episode
        followed, grippers = followed_states(dataset), gripper_dimensions(dataset)
        moves, sets = (
            _best_correlation(actions[rows], states[rows + 1] - states[rows]),
            _best_correlation(actions, states),
        )

        names = [*dataset.action_names, *[""] * width]
        moving = {at for at in range(width) if re.search(r"(\b|_)(vel|velocity|delta)(\b|_)", names[at].casefold())}
        moving |= set(range(6)) if is_libero(width, states.min(0), states.max(0)) else set()
        # Where actions and states list the same joints, those that hardly moved are targets as most of the others are.
        paired = sum(at == joint and at not in moving for at, joint in followed.items())
        if width == states.shape[1] and 2 * paired > np.count_nonzero(np.ptp(actions, axis=0)):
            followed = {at: at for at in range(width)} | followed

        def kind(at: int, values: np.ndarray) -> Kind:
            if deltas is not None:
                return "delta" if at in deltas else "target"
            if at in moving:
                return "delta"
            if at in followed or at in grippers:
                return "target"
            if moves[at] > max(MOVES, sets[at]) and values.min() <= 0 <= values.max():
                return "delta"
            is_switch = at == width - 1 and len(np.unique(values)) == 2  # where a gripper usually is
            return "target" if is_switch or not np.ptp(values) else "unknown"

        kinds = [kind(at, values) for at, values in enumerate(actions.T)]
        changes = [actions[rows + 1] - actions[rows], actions[starts] * (np.array(kinds) == "delta")]
        ahead = {
            pair: actions[:, pair[0]] - states[:, pair[1]] for pair in followed.items() if kinds[pair[0]] == "target"
        }
        leads = [(*pair, each.min(), each.max()) for pair, each in ahead.items()]
        return cls(kinds=kinds, largest_change=np.abs(np.concatenate(changes)).max(0).tolist(), leads=leads)


def _best_correlation(actions: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[A]: the size of each action dimension's strongest correlation with any of the `others`."""
    if not len(actions):
        return np.zeros(actions.shape[1])
    first, second = ((each - each.mean(0)) / np.maximum(each.std(0), 1e-12) for each in (actions, others))
    return np.abs(first.T @ second / len(actions)).max(1)
