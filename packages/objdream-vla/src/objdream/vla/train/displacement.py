"""Augmentation that moves the empty gripper off a demonstration's path, with the actions that bring it back.

Demonstrations are always well aimed, so from them alone a policy could learn to grasp whenever its hand is low. A
displaced sample differs from a real one in its state and its gripper's geometry alone, and waits with the grasp until
it is back.
Axes: B batch, H horizon, A action width, S state width.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from objdream.core.data.dataset import Dataset
from objdream.core.data.masks import CENTRE
from objdream.core.storage.annotations import Annotation
from objdream.vla.spec.policy_spec import PolicySpec

SPREAD = 0.8  # the standard deviation of a displacement, in the demonstrations' largest steps
ROUNDING = 0.2  # This is added before the steps of the way back are rounded, so that a short way takes one step.
RESTING = 0.1  # A gripper is resting if its command is within this fraction of its range of the initial one.
UNEXPLAINED = 0.1  # A linear map of the state may leave this fraction of the gripper's variance in the picture.


def fit_place(states: np.ndarray, centres: np.ndarray) -> np.ndarray | None:
    """Fits an affine map [S + 1, 2] from `states` [T, S] to a gripper's `centres` [T, 2] in the picture.

    It returns None if T is under 10 (S + 1), or if the map leaves `UNEXPLAINED` or more of either coordinate's
    variance.
    """
    inputs = np.column_stack([states, np.ones(len(states))])
    if len(inputs) < 10 * inputs.shape[1]:
        return None
    weights = np.linalg.lstsq(inputs, centres, rcond=None)[0]
    return weights if ((centres - inputs @ weights).var(0) < UNEXPLAINED * centres.var(0)).all() else None


class Displacer(NamedTuple):
    """The augmentation that displaces samples, with the measured maps between actions, states and the picture."""

    spec: PolicySpec
    to_state: np.ndarray  # [A, S]: the change of state for a unit of each action. Zero for one that is not displaced
    to_action: np.ndarray  # [S, A]: its pseudo-inverse
    to_picture: np.ndarray  # [S, 2]: the shift of the gripper's centre for a unit of each state
    resting: np.ndarray  # the gripper's command at the start of an episode, when it holds nothing

    @classmethod
    def measure(cls, spec: PolicySpec, dataset: Dataset, annotations: Mapping[int, Annotation]) -> Self | None:
        """Measures how actions change the state, and how the state moves the gripper in the picture.

        It returns None unless the policy has relative actions that move the state, and the robot has one gripper, whose
        position in the picture `fit_place` can predict from the state.
        """
        if spec.relative is None or not spec.motion.grippers or spec.phrases.grippers != 1:
            return None
        to_state = np.zeros((len(spec.actions), len(spec.states)))
        to_state[list(spec.relative.joints), list(spec.relative.joints.values())] = 1
        for dimension, joint, gain in spec.motion.gains:
            to_state[dimension, joint] = gain * (dimension in spec.relative.deltas)
        to_state[:, spec.motion.states.rotations] = 0
        states = []
        centres = []
        for episode in dataset:
            annotation = annotations[episode.index]
            frames, tracks = np.nonzero(annotation.trusted & annotation.visible & annotation.is_gripper)
            states.append(spec.motion.states.nearest(episode.states[frames]))
            centres.append(annotation.geometry[frames, tracks, CENTRE])
        weights = fit_place(np.concatenate(states), np.concatenate(centres))
        if weights is None or not to_state.any():
            return None
        resting = np.median([episode.actions[0, spec.motion.grippers] for episode in dataset], axis=0)
        return cls(spec, to_state, np.linalg.pinv(to_state), weights[:-1], resting)

    def is_resting(self, actions: np.ndarray) -> np.ndarray:
        """Returns for each of `actions` [..., A] whether its gripper command is near the one that episodes start with.

        Such a gripper is assumed to hold nothing. The tolerance is the fraction `RESTING` of the command's range.
        """
        grippers = self.spec.motion.grippers
        spans = np.subtract(self.spec.actions.maximum, self.spec.actions.minimum)[grippers]
        return (np.abs(actions[..., grippers] - self.resting) <= RESTING * spans).all(-1)

    def __call__(
        self, chunks: np.ndarray, action_mask: np.ndarray, states: np.ndarray, draws: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns `chunks` [B, H, A] and `action_mask` [B, H] as they are after a displacement, and the states' shifts.

        `draws` [B, A] are standard normal for a sample to displace, whose gripper must be resting, and otherwise zero.
        """
        spec = self.spec
        grippers = spec.motion.grippers
        unit = spec.largest_steps()
        displaced = states + SPREAD * unit * draws @ self.to_state
        shifts = displaced.clip(spec.states.minimum, spec.states.maximum) - states
        shifts *= self.to_state.any(0) & draws.any(1, keepdims=True)
        displacement = shifts @ self.to_action
        needed = np.round(np.abs(displacement / np.where(unit > 0, unit, np.inf)).max(1, keepdims=True) + ROUNDING)

        steps = np.arange(chunks.shape[1])
        acts = ~self.is_resting(chunks)
        first = np.where(acts.any(1), acts.argmax(1), len(steps))[:, None]
        delay = (needed - first).clip(0).astype(int)
        source = np.where(steps < first, steps, np.maximum(steps - delay, first)).clip(max=steps[-1])
        path = np.take_along_axis(spec.motion.path(chunks), source[..., None], 1)
        waiting = (steps >= first) & (steps < first + delay)
        path[..., grippers] = np.where(waiting[..., None], self.resting, path[..., grippers])
        path += displacement[:, None] * (1 - (steps + 1) / needed.clip(1)).clip(0)[..., None]
        actions = np.where(spec.motion.is_movement, np.diff(path, axis=1, prepend=displacement[:, None]), path)
        return actions, np.take_along_axis(action_mask, source, 1), shifts
