"""Watching one episode for faults, and choosing the actions that hold its robot still."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from objdream.core.config.schema import InterlocksConfig
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.vla.inference.interlocks.cameras import CameraChecks, summarise
from objdream.vla.inference.interlocks.reasons import InterlockFault
from objdream.vla.inference.interlocks.states import StateChecks
from objdream.vla.inference.interlocks.trackers import (
    CameraTracker,
    CommandTracker,
    GripperTracker,
    StateTracker,
    VisibilityTracker,
    find_flip,
)
from objdream.vla.spec.interlock_limits import InterlockLimits
from objdream.vla.spec.policy_spec import PolicySpec

# An object is allowed to be hidden for this multiple of the longest time in training, plus this many seconds.
HIDDEN_MARGIN = 1.25
HIDDEN_SLACK_S = 0.5


class ObservationValidator:
    """The checks and limits of a policy's interlocks. They never change, so all episodes of the policy share them."""

    def __init__(self, spec: PolicySpec, limits: InterlockLimits) -> None:
        self.spec = spec
        self.limits = limits
        self.cameras = CameraChecks(spec.views, limits.cameras)
        self.states = StateChecks(spec, limits.state)
        self.max_hidden_steps = HIDDEN_MARGIN * np.array(limits.longest_hidden) + HIDDEN_SLACK_S * spec.fps


class InterlockMonitor:
    """The interlocks of one episode. It gives each observation to the trackers, and returns the first fault found."""

    def __init__(self, validator: ObservationValidator, enabled: InterlocksConfig) -> None:
        self.validator = validator
        self.enabled = enabled
        self.is_active = enabled.cameras or enabled.wiring or enabled.state or enabled.objects
        """Whether any interlock is on. If none is, the monitor does no work."""
        self.spans_episodes = False
        """Set this for a client that never says when an episode ends.

        A new episode is then assumed when the state jumps, or when the robot moves during a fault that would
        otherwise last until the episode ends.
        """
        self._start_episode()

    def _start_episode(self) -> None:
        self.commands = CommandTracker(executed_steps=self.validator.spec.replan)
        self.states = StateTracker(self.validator.states)
        self.cameras = CameraTracker(self.validator.cameras, self.validator.states)
        self.gripper = GripperTracker()
        self.visibility = VisibilityTracker(self.validator.max_hidden_steps)

    def copy(self) -> Self:
        """Returns a monitor that can observe a call without changing this one, in case the call fails."""
        if not self.is_active:
            return self
        other = copy.copy(self)
        other.commands = copy.copy(self.commands)
        other.states = copy.copy(self.states)
        other.cameras = copy.copy(self.cameras)
        other.gripper = copy.copy(self.gripper)
        other.visibility = copy.copy(self.visibility)
        return other

    def observe(
        self, frames: Sequence[np.ndarray], state: np.ndarray, sent: np.ndarray | None
    ) -> InterlockFault | None:
        """Records a call's frames and state, and returns the first fault that they show, or None.

        `sent` has the actions [k, A] that the robot has run since the last call, if they are known.
        """
        if not self.is_active:
            return None
        canonical = self.validator.spec.motion.states.nearest(state)
        if self.enabled.state and (fault := self.validator.states.check_range(canonical)):
            self.commands.update_last_action(sent)
            self.states.response = None  # the next state that is in range has nothing to be compared with
            return fault
        summary = summarise(frames)
        is_new_episode = self.states.compare_with_commands(canonical, self.commands, sent, self.spans_episodes)
        if is_new_episode:
            self._start_episode()
        state_fault = self.states.observe(canonical, state, summary.cells)
        camera_fault = self.cameras.observe(summary, canonical, self.enabled)
        return camera_fault or (state_fault if self.enabled.state else None)

    def observe_gripper(self, centre: np.ndarray) -> InterlockFault | None:
        """Compares `centre` [2], where the encoder sees the first gripper, with the position that the state predicts.

        Returns a fault if the camera is flipped, or if the state moves the wrong way. The second fault lasts until the
        episode ends. Returns None if the policy has no map from the state to the image (`gripper_place`).
        """
        weights = self.validator.limits.gripper_place
        if weights is None or self.states.state is None:
            return None
        predicted = np.append(self.states.state, 1) @ weights
        if self.enabled.wiring and (fault := find_flip(centre, predicted, self.validator.spec.external_camera)):
            self.cameras.last_good = None
            self.gripper.positions = None
            return fault
        if self.enabled.state and (fault := self.gripper.observe(centre, predicted)):
            self.states.latched_fault = fault
            return fault
        return None

    def observe_objects(self, phrases: Sequence[str], is_visible: np.ndarray) -> InterlockFault | None:
        """Records which objects are visible, and returns a fault if one has been hidden for too long.

        `is_visible` is bool [len(phrases)], from the encoder. The limit is `validator.max_hidden_steps`.
        """
        if not self.enabled.objects:
            return None
        return self.visibility.observe(phrases, is_visible, self.states.elapsed_steps)

    def record_chunk(self, actions: np.ndarray) -> None:
        """Remembers the chunk [H, A] that a call returned, to compare the next state with it."""
        if self.is_active:
            self.commands.chunk = actions.copy()

    def holding_chunk(self, fault: InterlockFault, committed: np.ndarray) -> np.ndarray:
        """Returns a chunk [H, A] that runs the `committed` actions [k, A], and then keeps the robot where it is.

        Raises an error if an action's kind is unknown, or if neither an earlier command nor the state gives the value
        that holds a dimension.
        """
        spec = self.validator.spec
        last = committed[-1] if len(committed) else self.commands.last_action
        held = np.where(spec.motion.is_movement, 0, self._action_from_state() if last is None else last)
        if "unknown" in spec.motion.kinds or np.isnan(held).any():
            raise ObjDreamError(
                f"{fault.message}, and no action is known to hold this robot still: stop the robot",
                ErrorCode.INVALID_OBSERVATION,
            )
        return np.concatenate([committed, np.tile(held, (spec.horizon - len(committed), 1))]).astype(np.float32)

    def _action_from_state(self) -> np.ndarray:
        """Returns the action [A] that keeps the present state, with NaN for a dimension that the state lacks."""
        spec = self.validator.spec
        state = self.states.state
        action = np.where(np.equal(spec.actions.minimum, spec.actions.maximum), spec.actions.minimum, np.nan)
        if state is None or self.states.reported_state is None:
            return action
        for dimension, joint, lead in self.validator.states.target_joints:
            action[dimension] = state[joint] + lead
        if limits := self.validator.limits.state:
            for dimension, joint, openings, commands in limits.grippers:
                action[dimension] = commands[int(np.abs(np.subtract(openings, state[joint])).argmin())]
        return spec.motion.near(action[None], self.states.reported_state)[0]
