"""`Motion`, the description of a robot that is measured from its demonstrations.

Axes: K steps, A action width, S state width.
"""

from functools import lru_cache
from typing import Self

import numpy as np
from pydantic import Field

from objdream.core.config.schema import Kind, Strict
from objdream.core.data.dataset import Dataset
from objdream.core.data.kinds import copied_states, followed_states, measure_gains, measure_kinds
from objdream.core.data.rows import Rows
from objdream.core.data.space import Space

MOVEMENTS = ("delta", "velocity")


class Motion(Strict):
    """A description of a robot: what each action and state dimension means, and how actions changed.

    It is measured from the demonstrations and saved with the policy. Training, the interlocks and the driver all read
    it. A "target" is a position that a joint should reach. A "movement" is a delta or a velocity.
    """

    kinds: list[Kind]
    """The kind of each action dimension."""
    largest_change: list[float]
    """The largest recorded change of each action dimension from one step to the next.

    For a delta or a velocity, an episode's first action counts as a change from zero.
    """
    leads: list[tuple[int, int, float, float]]
    """For each action that a joint follows: action index, state index, and the least and greatest action - state."""
    gains: list[tuple[int, int, float]] = Field(default_factory=list)
    """For each movement that the state reflects: action index, state index, and state change per unit of action."""
    copies: list[int] = Field(default_factory=list)
    """The action dimensions that were recorded as copies of the state. Each is learnt from the next row."""
    actions: Space = Space()
    states: Space = Space()

    @classmethod
    @lru_cache(4)
    def measure(cls, dataset: Dataset) -> Self:
        """Measures the description from a dataset. The settings that the dataset was opened with take precedence."""
        stored_actions = [episode.actions for episode in dataset]
        stored_states = [episode.states for episode in dataset]
        actions = Space.measure(stored_actions, dataset.action_names, dataset.settings.dimensions, "action")
        states = Space.measure(stored_states, dataset.state_names, dataset.settings.dimensions, "state")
        motion = cls(kinds=[], largest_change=[], leads=[], actions=actions, states=states)
        motion = motion.model_copy(update={"copies": copied_states(motion.rows(dataset))})
        rows = motion.rows(dataset)
        followed = followed_states(rows, actions, states)
        kinds = measure_kinds(dataset, rows, actions, followed)
        pairs = [(index, joint) for index, joint in followed.items() if kinds[index] in ("target", "gripper")]
        # An action's angle may be a whole turn away from the state's angle. These provisional leads record that offset.
        gaps = {pair: _median_lead(dataset, *pair) for pair in pairs}
        motion = motion.model_copy(update={"kinds": kinds, "leads": [(*pair, gap, gap) for pair, gap in gaps.items()]})

        rows = motion.rows(dataset)  # Each target angle is now on the same turn as its joint.
        values = rows.actions.astype(np.float64)
        changes = [
            values[rows.transitions + 1] - values[rows.transitions],
            values[rows.bounds[:-1]] * motion.is_movement,
        ]
        ahead = {(index, joint): values[:, index] - rows.states[:, joint] for index, joint in pairs}
        limits = {
            "largest_change": np.abs(np.concatenate(changes)).max(0).tolist(),
            "leads": [(*pair, float(lead.min()), float(lead.max())) for pair, lead in ahead.items()],
            "gains": measure_gains(rows, np.flatnonzero(motion.is_movement).tolist()),
        }
        return motion.model_copy(update=limits)

    @property
    def is_movement(self) -> np.ndarray:
        """A bool mask [A] of the deltas and velocities, which add up along a chunk."""
        return np.array([kind in MOVEMENTS for kind in self.kinds])

    @property
    def grippers(self) -> list[int]:
        """The indices of the action dimensions that drive grippers."""
        return [index for index, kind in enumerate(self.kinds) if kind == "gripper"]

    @property
    def joints(self) -> dict[int, int]:
        """Maps the index of each target to the index of the state dimension that follows it."""
        return {index: joint for index, joint, _, _ in self.leads if self.kinds[index] == "target"}

    def rows(self, dataset: Dataset) -> Rows:
        """Returns the actions and states for training and normalisation, with angles unwrapped and outliers clipped."""
        return self.unwrapped_rows(dataset).without_glitches()

    def unwrapped_rows(self, dataset: Dataset) -> Rows:
        """Returns the dataset's rows with rotations made continuous.

        An action dimension that only repeats the state of its own row (`copies`) is taken from the next row.
        """
        states = [self.states.continuous(episode.states) for episode in dataset]
        actions = [self.near(episode.actions, path[0]) for episode, path in zip(dataset, states, strict=True)]
        rows = Rows.join(actions, states)
        rows.actions[:, self.copies] = rows.actions[:, self.copies][rows.later_indices(1)]
        return rows

    def near(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Returns `actions` [..., K, A] with angles unwrapped and sign flips removed.

        An angle that a joint follows starts on the same turn as that joint in `state` [..., S], apart from any whole
        turns that separated them in the recordings. Other rotations start nearest to `self.actions.centre`.
        """
        if not self.actions.rotations:
            return actions
        anchors = np.tile(self.actions.centre, (*state.shape[:-1], 1))
        periods = dict(self.actions.angles)
        for index, joint, min_lead, max_lead in self.leads:
            if index in periods and periods[index] == dict(self.states.angles).get(joint):
                turns = round((min_lead + max_lead) / 2 / periods[index])
                anchors[..., index] = state[..., joint] + periods[index] * turns
        return self.actions.continuous(actions, anchors)

    def path(self, actions: np.ndarray) -> np.ndarray:
        """Returns the trajectory of `actions` [..., K, A]. Movements are summed, and other dimensions are unchanged."""
        return np.where(self.is_movement, actions.cumsum(-2, np.float64), actions)


def _median_lead(dataset: Dataset, action_index: int, state_index: int) -> float:
    """Returns the median difference between an action dimension and a state dimension, as they were recorded."""
    leads = [episode.actions[:, action_index] - episode.states[:, state_index] for episode in dataset]
    return float(np.median(np.concatenate(leads)))
