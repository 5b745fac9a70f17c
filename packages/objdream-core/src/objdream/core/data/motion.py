"""The one description of a robot: what each number of its actions and states is, and how it moved.

It is measured from the demonstrations and stored with the policy. Training, the interlocks and the driver all read it.
Axes: K steps, A action width, S state width.
"""

from functools import lru_cache
from typing import Self

import numpy as np
from pydantic import Field

from objdream.core.config.schema import Kind, Strict
from objdream.core.data.dataset import Dataset
from objdream.core.data.kinds import carried_out, copied_states, followed_states, measure_kinds
from objdream.core.data.rows import Rows
from objdream.core.data.space import Space

MOVEMENTS = ("delta", "velocity")


class Motion(Strict):
    kinds: list[Kind]
    """Of each action dimension."""
    largest_change: list[float]
    """From one action to the next."""
    leads: list[tuple[int, int, float, float]]
    """For each target of a joint: its action and state dimensions, and the least and most that it was ahead."""
    gains: list[tuple[int, int, float]] = Field(default_factory=list)
    """For each movement that the state shows: its action and state dimensions, and the change for a unit of it."""
    copies: list[int] = Field(default_factory=list)
    """The action dimensions that were recorded as copies of the state. Each is learnt from the next row."""
    actions: Space = Space()
    states: Space = Space()

    @classmethod
    @lru_cache(4)
    def measure(cls, dataset: Dataset) -> Self:
        """The settings that the dataset was opened with replace what would be measured."""
        stored_actions = [episode.actions for episode in dataset]
        stored_states = [episode.states for episode in dataset]
        actions = Space.measure(stored_actions, dataset.action_names, dataset.settings.dimensions, "action")
        states = Space.measure(stored_states, dataset.state_names, dataset.settings.dimensions, "state")
        motion = cls(kinds=[], largest_change=[], leads=[], actions=actions, states=states)
        motion = motion.model_copy(update={"copies": copied_states(motion.rows(dataset))})
        rows = motion.rows(dataset)
        followed = followed_states(rows, actions, states)
        kinds = measure_kinds(dataset, rows, actions, followed)
        pairs = [(at, joint) for at, joint in followed.items() if kinds[at] in ("target", "gripper")]
        # An action may count its angle from another zero than the state does, a whole turn away.
        gaps = {
            pair: float(
                np.median(np.concatenate([own.actions[:, pair[0]] - own.states[:, pair[1]] for own in dataset]))
            )
            for pair in pairs
        }
        motion = motion.model_copy(update={"kinds": kinds, "leads": [(*pair, gap, gap) for pair, gap in gaps.items()]})

        rows = motion.rows(dataset)  # now with each angle's target beside its joint
        values = rows.actions.astype(np.float64)
        changes = [values[rows.stepping + 1] - values[rows.stepping], values[rows.bounds[:-1]] * motion.is_movement]
        ahead = {(at, joint): values[:, at] - rows.states[:, joint] for at, joint in pairs}
        limits = {
            "largest_change": np.abs(np.concatenate(changes)).max(0).tolist(),
            "leads": [(*pair, float(lead.min()), float(lead.max())) for pair, lead in ahead.items()],
            "gains": carried_out(rows, np.flatnonzero(motion.is_movement).tolist()),
        }
        return motion.model_copy(update=limits)

    @property
    def is_movement(self) -> np.ndarray:
        """bool [A]: the deltas and velocities, which add up along a chunk."""
        return np.array([kind in MOVEMENTS for kind in self.kinds])

    @property
    def grippers(self) -> list[int]:
        return [at for at, kind in enumerate(self.kinds) if kind == "gripper"]

    @property
    def joints(self) -> dict[int, int]:
        """The state dimension of each target that a joint follows."""
        return {at: joint for at, joint, _, _ in self.leads if self.kinds[at] == "target"}

    def rows(self, dataset: Dataset) -> Rows:
        """Returns the actions and states to train on and to take statistics from."""
        return self.unwrapped_rows(dataset).without_glitches()

    def unwrapped_rows(self, dataset: Dataset) -> Rows:
        states = [self.states.continuous(episode.states) for episode in dataset]
        actions = [self.near(episode.actions, own[0]) for episode, own in zip(dataset, states, strict=True)]
        rows = Rows.join(actions, states)
        rows.actions[:, self.copies] = rows.actions[:, self.copies][rows.later(1)]
        return rows

    def near(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Returns `actions` [..., K, A] without wraps, and with each angle on the turn that `state` [..., S] is on."""
        if not self.actions.rotations:
            return actions
        anchors = np.tile(self.actions.centre, (*state.shape[:-1], 1))
        periods = dict(self.actions.angles)
        for at, joint, least, most in self.leads:
            if at in periods and periods[at] == dict(self.states.angles).get(joint):
                anchors[..., at] = state[..., joint] + periods[at] * round((least + most) / 2 / periods[at])
        return self.actions.continuous(actions, anchors)

    def path(self, actions: np.ndarray) -> np.ndarray:
        """Returns where `actions` [..., K, A] lead: movements are summed, and the others are as they were."""
        return np.where(self.is_movement, actions.cumsum(-2, np.float64), actions)
