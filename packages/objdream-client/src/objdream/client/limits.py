"""Limits a robot's commands to the step sizes that its demonstrations had."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np


class StepLimits:
    """The limits on how much each action dimension may change in one control step."""

    def __init__(self, motion: Mapping[str, Any]) -> None:
        """Takes `motion` from the policy's description.

        Raises ValueError if any action dimension is of unknown kind, because no action is then known to hold the robot
        still.
        """
        self.motion = motion
        kinds = np.array(motion["kinds"])
        if "unknown" in kinds:
            raise ValueError(
                f"action dimensions {np.flatnonzero(kinds == 'unknown').tolist()} are of an unknown kind, so nothing "
                "could hold this robot still: train stage 2 again with data.deltas or data.dimensions set"
            )
        self.is_movement = np.isin(kinds, ["delta", "velocity"])
        self.is_gripper = kinds == "gripper"
        self.largest_change = np.array(motion["largest_change"])
        self.actions = motion.get("actions", {})
        self.states = motion.get("states", {})

    def hold_action(self, action: np.ndarray) -> np.ndarray:
        """Returns the action that keeps the robot still after it has run `action`.

        Deltas and velocities become zero. Targets and gripper commands stay as they are.
        """
        return np.where(self.is_movement, np.float32(0), action)

    def resting_action(self, first: np.ndarray, state: np.ndarray, last: np.ndarray | None) -> np.ndarray:
        """Returns the action that keeps the robot still before it runs the action `first`.

        `last` is the action that the robot was last sent, or None if it has been sent none.
        """
        action = first.copy() if last is None else last.copy()
        joints = [index for index, *_ in self.motion["leads"] if not self.is_gripper[index]]
        action[joints] = self._first_step_bounds(first, state)[0][joints]
        return self.hold_action(action)

    @property
    def reports_targets(self) -> bool:
        """Whether the state gives the present position of every target dimension that changed in training.

        A target dimension commands an absolute position, and is not a delta, a velocity or a gripper command.
        """
        is_in_state = np.isin(np.arange(len(self.largest_change)), [index for index, *_ in self.motion["leads"]])
        return bool((is_in_state | self.is_movement | self.is_gripper | (self.largest_change == 0)).all())

    def limit_chunk(self, chunk: np.ndarray, last: np.ndarray | None, state: np.ndarray) -> list[np.ndarray]:
        """Returns the actions of `chunk`, limited so that no step is larger than the largest step in training.

        The first step is measured from the action `last`. If `last` is None, that step is measured from `state`. Raises
        ValueError if any action is NaN or infinite.
        """
        if not np.isfinite(chunk).all():
            raise ValueError("the policy's actions are not finite")
        if last is None:
            last, low, high = self._first_step_bounds(chunk[0], state)
        else:
            low = last - self.largest_change
            high = last + self.largest_change
        plan = []
        for action in chunk:
            last = _nearest_equivalent(action, last, self.actions).clip(low, high)
            for group in self.actions.get("quaternions", ()):
                last[group] /= np.linalg.norm(last[group])
            plan.append(last.astype(np.float32))
            low = last - self.largest_change
            high = last + self.largest_change
        return plan

    def _first_step_bounds(self, first: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the action that matches the robot's present pose, and the lower and upper bounds of its first action.

        A joint's first target must be as near to that joint as targets were in training. A delta or a velocity is
        limited as if the previous one had been zero.
        """
        present = np.array(self.actions.get("centre") or first, float)
        high = np.where(self.is_movement, self.largest_change, np.inf)
        low = -high
        canonical = _nearest_equivalent(state, np.array(self.states.get("centre") or state), self.states)
        periods = dict(self.actions.get("angles", ()))
        for index, joint, min_lead, max_lead in self.motion["leads"]:
            # An angle that wraps is commanded in the same revolution in which the robot reports it.
            reported = state[joint] if index in periods else canonical[joint]
            low[index] = reported + min_lead
            high[index] = reported + max_lead
            present[index] = reported + np.clip(0, min_lead, max_lead)
        return present, low, high


def _nearest_equivalent(values: np.ndarray, anchor: np.ndarray, space: Mapping[str, Any]) -> np.ndarray:
    """Returns the same pose as `values`, with each rotation in the equivalent form that is nearest to `anchor`.

    `space` lists the dimensions that are `angles`, `quaternions` and `rotation_vectors`.
    """
    values = np.array(values, float)
    for index, period in space.get("angles", ()):
        values[index] -= period * np.round((values[index] - anchor[index]) / period)
    for group in space.get("quaternions", ()):
        if values[group] @ anchor[group] < 0:
            values[group] *= -1
    for group in space.get("rotation_vectors", ()):
        other = values[group] * (1 - 2 * np.pi / max(float(np.linalg.norm(values[group])), 1e-9))
        if np.linalg.norm(other - anchor[group]) < np.linalg.norm(values[group] - anchor[group]):
            values[group] = other
    return values
