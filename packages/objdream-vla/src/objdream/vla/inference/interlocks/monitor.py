"""Watching one episode for faults, and the chunk that holds its robot still."""

from collections.abc import Sequence

import numpy as np

from objdream.core.config.schema import InterlocksConfig
from objdream.core.errors import ObjDreamError
from objdream.vla.inference.interlocks.cameras import FAULTS, CameraChecks, Glance, cells_of, sample
from objdream.vla.inference.interlocks.reasons import Interlock
from objdream.vla.inference.interlocks.states import FADING, Following, StateChecks, Step
from objdream.vla.spec.interlock_limits import InterlockLimits
from objdream.vla.spec.policy_spec import PolicySpec

HIDDEN_MARGIN = 1.25  # over the longest that an object was hidden in training
HIDDEN_SLACK_S = 0.5
# A view is flipped if its gripper is this far from its place, and this near once the flip is undone.
MISPLACED = 0.25  # of the picture
IN_PLACE = 0.1
MOST_OPPOSED = 0.03  # of the picture: how far the gripper may be seen to go one way while its state goes the other


class ObservationValidator:
    """What all the episodes of a policy are held to."""

    def __init__(self, spec: PolicySpec, limits: InterlockLimits) -> None:
        self.spec = spec
        self.limits = limits
        self.cameras = CameraChecks(spec.views, limits.cameras)
        self.states = StateChecks(spec, limits.state)
        self.longest_hidden = HIDDEN_MARGIN * np.array(limits.longest_hidden) + HIDDEN_SLACK_S * spec.fps


class InterlockMonitor:
    """An episode's history. Its arrays are replaced and never changed, so a shallow copy can try a call out."""

    def __init__(self, checks: ObservationValidator, enabled: InterlocksConfig) -> None:
        self.checks = checks
        self.enabled = enabled
        self.spans_episodes = False
        """For a client that never says when an episode ends: a jump, or a move while held, then starts a new one."""
        self._reset()

    def _reset(self) -> None:
        self.state: np.ndarray | None = None  # at the last call
        self.chunk: np.ndarray | None = None  # that the last call returned
        self.last_action: np.ndarray | None = None  # that the robot has run, as far as that is known
        self.reported: np.ndarray | None = None  # the same, with its angles as the robot gave them
        self.stride = self.checks.spec.replan  # how many actions of a chunk the caller was last seen to run
        self.steps = 0  # since the last call
        self.following: Following | None = None
        self.latched: Interlock | None = None  # a fault that a robot which holds still could not show again
        self.glance: Glance | None = None  # at the last call
        self.sound_glance: Glance | None = None  # at the last call without a camera's fault
        self.cells_at_change: np.ndarray | None = None  # [V, F], when the state last changed
        self.states_at_change: np.ndarray | None = None  # [V, S], when each picture last changed
        self.gripper: tuple[np.ndarray, np.ndarray] | None = None  # its place in the picture, as seen and by the state
        self.opposed = 0.0  # how far those two have lately gone opposite ways
        self.hidden_steps: np.ndarray | float = 0  # for each object

    def observe(self, frames: Sequence[np.ndarray], state: np.ndarray, sent: np.ndarray | None) -> Interlock | None:
        """Takes in a call's pictures and state, and the actions [k, A] that were `sent` since the last, if known."""
        canonical = self.checks.spec.motion.states.nearest(state)
        if self.enabled.state and (fault := self.checks.states.out_of_range(canonical)):
            self._note_last_action(sent)
            self.following = None  # the next state that is in range has nothing to be compared with
            return fault
        grids = np.array([sample(frame) for frame in frames])
        glance = Glance(grids, cells_of(grids))
        state_fault = self._follow(canonical, glance, sent)
        camera_fault = self._look(canonical, glance)
        self.state = canonical
        self.reported = state
        self.glance = glance
        return camera_fault or (state_fault if self.enabled.state else None)

    def _follow(self, state: np.ndarray, glance: Glance, sent: np.ndarray | None) -> Interlock | None:
        checks = self.checks.states
        if self.state is not None and self.chunk is not None and self.following:
            now = checks.spec.motion.states.nearest(state, self.state)
            if sent is None or len(sent):
                self._judge(self.following, self.state, now, self.chunk if sent is None else sent, sent)
            elif (now != self.state).any():  # nothing was sent, so a person may have moved the robot
                self.following = None
        else:
            self._note_last_action(sent)
        if self.following is None:
            self.following = checks.begin(state)
        if self.cells_at_change is None or not self.following.identical_steps:
            self.cells_at_change = glance.cells
        return self.latched or checks.stalled(self.following, np.abs(glance.cells - self.cells_at_change).max())

    def _judge(
        self, following: Following, before: np.ndarray, now: np.ndarray, actions: np.ndarray, sent: np.ndarray | None
    ) -> None:
        checks = self.checks.states
        moved = now - before
        changes = checks.changes(actions[0] if self.last_action is None else self.last_action, actions, before)
        strayed = checks.strayed(moved, changes[1:])
        has_moved = checks.has_moved(before, now).any()
        if self.spans_episodes and (strayed or (self.latched and has_moved)):
            self._reset()
            return
        self.steps = checks.steps_taken(before, now) if sent is None else len(sent)
        step = Step(moved, now, actions, self.steps, self.stride if sent is None else len(sent), changes)
        self.following = checks.advance(following, step, self.spans_episodes)
        self.latched = self.latched or strayed or checks.reversed(self.following)
        if sent is None and has_moved and not self.latched:
            # The caller has run the chunk as far as best explains the state, and as far as last time if that is open.
            gaps = (np.abs(changes[1:] - moved) / checks.steps).max(1)
            self.stride = 1 + int(
                (np.abs(np.arange(1 - self.stride, len(actions) + 1 - self.stride)) + 10 * gaps).argmin()
            )
        self._note_last_action(sent)

    def _note_last_action(self, sent: np.ndarray | None) -> None:
        if sent is not None and len(sent):
            self.last_action = sent[-1]
        elif sent is None and self.chunk is not None:
            self.last_action = self.chunk[self.stride - 1]

    def _look(self, state: np.ndarray, glance: Glance) -> Interlock | None:
        checks = self.checks.cameras
        since = state[None].repeat(len(glance.grids), 0)
        if self.glance and self.states_at_change is not None:
            is_same = (glance.grids == self.glance.grids).reshape(len(since), -1).all(1)
            since[is_same] = self.states_at_change[is_same]
        self.states_at_change = since
        fault = None
        if self.enabled.cameras:
            fault = checks.blank(glance) or checks.frozen(self.checks.states.travel(state, since))
        if self.enabled.wiring and not fault:
            fault = checks.wiring(glance, self.sound_glance)
        if not fault:
            self.sound_glance = glance
        return fault

    def locate_gripper(self, centre: np.ndarray) -> Interlock | None:
        """Takes in where the encoder sees the first gripper [2], which is a witness to both the view and the state."""
        weights = self.checks.limits.gripper_place
        if weights is None or self.state is None:
            return None
        place = np.append(self.state, 1) @ weights
        flip = self._flip(centre, place) if self.enabled.wiring else None
        if self.gripper and self.enabled.state and not flip:
            seen = centre - self.gripper[0]
            stated = place - self.gripper[1]
            longer = max(float(seen @ seen), float(stated @ stated), 1e-9) ** 0.5
            self.opposed = FADING * self.opposed + max(0, -float(seen @ stated) / longer)
            if self.opposed > MOST_OPPOSED:
                self.latched = Interlock("state_not_following", "the state moves against what the camera shows")
                return self.latched
        self.gripper = None if flip else (centre, place)
        return flip

    def _flip(self, centre: np.ndarray, place: np.ndarray) -> Interlock | None:
        for words, (reason, axes) in FAULTS.items() if np.abs(centre - place).max() > MISPLACED else ():
            if np.abs(np.where([1 in axes, 0 in axes], 1 - centre, centre) - place).max() < IN_PLACE:
                self.sound_glance = None
                return Interlock(reason, f"{self.checks.spec.external_camera} {words}")
        return None

    def sight(self, phrases: Sequence[str], is_visible: np.ndarray) -> Interlock | None:
        """Takes in which of the objects the encoder sees, bool [len(phrases)]."""
        self.hidden_steps = np.where(is_visible, 0, self.hidden_steps + self.steps)
        limits = self.checks.longest_hidden[: len(phrases)]
        if not (self.enabled.objects and limits.size and (self.hidden_steps > limits).any()):
            return None
        phrase = phrases[int(np.argmax(self.hidden_steps - limits))]
        return Interlock(
            "object_out_of_sight", f"{phrase!r} has been out of sight for longer than in any demonstration"
        )

    def holding_chunk(self, fault: Interlock, committed: np.ndarray) -> np.ndarray:
        """Returns [H, A]: the `committed` actions [k, A], and then ones that keep the robot where those leave it."""
        spec = self.checks.spec
        last = committed[-1] if len(committed) else self.last_action
        held = np.where(spec.motion.is_movement, 0, self._present_action() if last is None else last)
        if "unknown" in spec.motion.kinds or np.isnan(held).any():
            raise ObjDreamError(f"{fault.message}, and no action is known to hold this robot still: stop it")
        return np.concatenate([committed, np.tile(held, (spec.horizon - len(committed), 1))]).astype(np.float32)

    def _present_action(self) -> np.ndarray:
        """Returns [A]: the targets that the robot is at before any command. NaN where its state does not tell."""
        spec = self.checks.spec
        action = np.where(np.equal(spec.actions.minimum, spec.actions.maximum), spec.actions.minimum, np.nan)
        if self.state is None or self.reported is None:
            return action
        for at, joint, least, most in spec.motion.leads:
            if spec.motion.kinds[at] == "target":
                action[at] = self.state[joint] + np.clip(0, least, most)
        for at, joint, states, commands in self.checks.limits.state.grippers if self.checks.limits.state else ():
            action[at] = commands[int(np.abs(np.subtract(states, self.state[joint])).argmin())]
        return spec.motion.near(action[None], self.reported)[0]
