"""Keeping commands within what a robot's demonstrations did, by the description that its policy gives of it."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np


class StepLimits:
    def __init__(self, motion: Mapping[str, Any]) -> None:
        """Raises ValueError if the description does not say how to hold the robot still."""
        self.motion = motion
        kinds = np.array(motion["kinds"])
        if "unknown" in kinds:
            raise ValueError(
                f"action dimensions {np.flatnonzero(kinds == 'unknown').tolist()} are of an unknown kind, so nothing "
                "could hold this robot still: train stage 2 again with data.deltas or data.dimensions set"
            )
        self.is_movement = np.isin(kinds, ["delta", "velocity"])
        self.is_gripper = kinds == "gripper"
        self.largest = np.array(motion["largest_change"])
        self.actions = motion.get("actions", {})
        self.states = motion.get("states", {})

    def held(self, action: np.ndarray) -> np.ndarray:
        """Returns the action that keeps the robot where `action` leaves it."""
        return np.where(self.is_movement, np.float32(0), action)

    def resting(self, first: np.ndarray, state: np.ndarray, last: np.ndarray | None) -> np.ndarray:
        """Returns the action that holds a robot before it starts on `first`. It was `last` sent, if anything."""
        action = first.copy() if last is None else last.copy()
        joints = [at for at, *_ in self.motion["leads"] if not self.is_gripper[at]]
        action[joints] = self._start(first, state)[0][joints]
        return self.held(action)

    @property
    def reports_targets(self) -> bool:
        """Whether the state shows where each target that ever changes stands."""
        is_shown = np.isin(np.arange(len(self.largest)), [at for at, *_ in self.motion["leads"]])
        return bool((is_shown | self.is_movement | self.is_gripper | (self.largest == 0)).all())

    def limited(self, chunk: np.ndarray, last: np.ndarray | None, state: np.ndarray) -> list[np.ndarray]:
        """Returns `chunk` with no step larger than training had. Without a `last` action, it starts from `state`."""
        if not np.isfinite(chunk).all():
            raise ValueError("the policy's actions are not finite")
        if last is None:
            last, low, high = self._start(chunk[0], state)
        else:
            low, high = last - self.largest, last + self.largest
        plan = []
        for action in chunk:
            last = _nearest(action, last, self.actions).clip(low, high)
            for group in self.actions.get("quaternions", ()):
                last[group] /= np.linalg.norm(last[group])
            plan.append(last.astype(np.float32))
            low, high = last - self.largest, last + self.largest
        return plan

    def _start(self, first: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the action that the robot is at, and the least and the most that its first may be.

        A target starts as near its joint as targets were in training, and a movement starts from rest.
        """
        present = np.array(self.actions.get("centre") or first, float)
        high = np.where(self.is_movement, self.largest, np.inf)
        low = -high
        canonical = _nearest(state, np.array(self.states.get("centre") or state), self.states)
        wraps = dict(self.actions.get("angles", ()))
        for at, joint, least, most in self.motion["leads"]:
            # An angle is sent on the turn that the robot reports it on.
            reported = state[joint] if at in wraps else canonical[joint]
            low[at], high[at] = reported + least, reported + most
            present[at] = reported + np.clip(0, least, most)
        return present, low, high


def _nearest(values: np.ndarray, anchor: np.ndarray, space: Mapping[str, Any]) -> np.ndarray:
    """Returns the pose `values`, with its rotations written as near to `anchor` as they can be."""
    values = np.array(values, float)
    for at, period in space.get("angles", ()):
        values[at] -= period * np.round((values[at] - anchor[at]) / period)
    for group in space.get("quaternions", ()):
        if values[group] @ anchor[group] < 0:
            values[group] *= -1
    for group in space.get("rotation_vectors", ()):
        other = values[group] * (1 - 2 * np.pi / max(float(np.linalg.norm(values[group])), 1e-9))
        if np.linalg.norm(other - anchor[group]) < np.linalg.norm(values[group] - anchor[group]):
            values[group] = other
    return values
