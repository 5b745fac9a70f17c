"""Runs a policy asynchronously: the next action chunk is computed while the robot runs the current chunk."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Mapping, NamedTuple

import numpy as np

from objdream.client.connection import Interlock
from objdream.client.limits import StepLimits

DELAY_HISTORY = 10
# The highest allowed ratio of the control loop's rate to the dataset's rate. A faster loop would speed up the robot.
MAX_RATE_FACTOR = 1.1
LONG_PAUSE_S = 0.5
LONG_PAUSE_STEPS = 3  # This applies to a robot whose rate is so low that half a second is a normal gap.
FIRST_CALL_TIMEOUT_S = 120  # The first call may load the parser. Waiting is safe, since the robot has no command yet.

log = logging.getLogger("objdream.client")


class _CallResult(NamedTuple):
    """One call's action chunk, the interlock that holds the robot if any, and whether the task is finished."""

    chunk: np.ndarray
    interlock: Interlock | None
    done: bool


@dataclass
class _PendingCall:
    """A policy call that is running in the background."""

    answer: Future[_CallResult]
    start_time: float
    elapsed_steps: int = 0
    """The number of control steps since the call started."""
    executed_steps: int = 0
    """The number of those steps in which the robot ran a planned action, and was not held still."""


class Driver:
    """A controller that turns a policy's action chunks into one action for each control step.

    Call `step` at the policy's rate, and send its result to the robot. The driver never runs out of actions as long as
    a policy call takes no longer than the robot needs to run half a chunk. After an interlock or the end of the task,
    the driver holds the robot still until you call `resume`. After an error, every later step raises the same error.
    """

    def __init__(
        self, rollout: Any, timeout: float = 2.0, simulated_delay: int | None = None, speed: float = 1.0
    ) -> None:
        """Takes a remote or in-process `rollout`. `step` raises TimeoutError if a chunk takes over `timeout` seconds.

        The first chunk is allowed `FIRST_CALL_TIMEOUT_S` instead, as long as the server answers pings. With a `speed`
        below 1, the robot takes the same path more slowly. `simulated_delay` is for simulators, which do not run in
        real time: each chunk after the first then arrives exactly that many steps after it was requested, and there is
        no timeout.
        """
        if not 0 < speed <= 1:
            raise ValueError(f"speed must be over 0 and at most 1, but it is {speed}")
        self.rollout = rollout
        self.timeout = timeout
        self.simulated_delay = simulated_delay
        self.speed = speed
        description = rollout.policy.description
        self.horizon = description["horizon"]
        self.fps = description["fps"]
        self.limits = StepLimits(description["motion"])
        self.stalls = 0
        """The number of steps in which the robot was held still because the next chunk was late."""
        self.interlock: Interlock | None = None
        """The cause for which the policy holds the robot still, or None if it does not."""
        self.done = False
        """Whether the policy has said that its task is finished."""
        self._failure: BaseException | None = None
        self._plan: deque[np.ndarray] = deque()
        self._delays: deque[int] = deque(maxlen=DELAY_HISTORY)
        self._pending: _PendingCall | None = None
        self._sent: list[np.ndarray] = []  # The actions that have run since the last policy call.
        self._is_starting = True
        self._goal = np.zeros(self.limits.largest_change.shape, np.float32)  # The planned action that is running.
        self._previous_goal = self._goal
        self._goal_remaining = 0.0  # The fraction of `_goal` that has not run yet.
        self._command: np.ndarray | None = None  # The action that `step` last returned.
        self._last_step_time = 0.0
        self._next_step_time = 0.0

    def step(self, images: Mapping[str, Any], state: Any) -> np.ndarray:
        """Returns the action [A] for this control step.

        This waits for the policy only in the first step, after `resume`, and after a pause between steps of over 0.5 s
        or 3 control periods, whichever is longer. It also sleeps briefly if the caller's loop runs over 10% faster than
        the policy's rate.
        """
        if self._failure:
            raise self._failure
        try:
            self._command = self._step(images, np.array(state, float))
        except BaseException as error:
            self._failure = error
            raise
        self._last_step_time = time.monotonic()
        return self._command.copy()

    def hold(self) -> np.ndarray:
        """Returns the action that keeps the robot still: the last targets and gripper commands, and no movement.

        Raises ValueError before the first `step`.
        """
        if self._command is None:
            raise ValueError("the robot has not been sent an action yet, so there is none to hold: call step first")
        return self.limits.hold_action(self._command)

    def resume(self) -> None:
        """Continues after an interlock or `done`. If the cause is still there, the next step holds the robot again."""
        self.interlock = None
        self.done = False
        self._is_starting = True

    def _step(self, images: Mapping[str, Any], state: np.ndarray) -> np.ndarray:
        pause = max(LONG_PAUSE_S, LONG_PAUSE_STEPS / self.fps)
        self._is_starting |= self.simulated_delay is None and time.monotonic() - self._last_step_time > pause
        if self._is_starting and not (self.interlock or self.done):
            self._plan_from_scratch(images, state)
        self._keep_pace()
        # One control step runs the fraction `speed` of a planned action, so it may span two planned actions.
        movement = np.zeros_like(self._goal)
        remaining = self.speed
        while remaining > 1e-9:
            if self._goal_remaining < 1e-9:
                next_action = self._next_action(images, state)
                self._previous_goal = self._goal
                self._goal = next_action
                self._goal_remaining = 1.0
            fraction = min(remaining, self._goal_remaining)
            self._goal_remaining -= fraction
            remaining -= fraction
            movement = movement + np.float32(fraction) * self._goal
        # A target is interpolated between two planned actions, but a gripper command takes effect at once.
        change = self._goal - self._previous_goal
        target = self._goal - np.float32(self._goal_remaining) * ~self.limits.is_gripper * change
        return np.where(self.limits.is_movement, movement, target)

    def _plan_from_scratch(self, images: Mapping[str, Any], state: np.ndarray) -> None:
        """Waits for a new plan from the present observation, and drops any earlier plan as out of date.

        The plan is left empty if the policy reports an interlock or `done`, or if the call took over `timeout` seconds.
        """
        if self._pending:
            self._wait_for_result(self._pending, self.timeout)
        pending = self._request_chunk(images, state, None)
        answer = self._wait_for_result(pending, FIRST_CALL_TIMEOUT_S if self._command is None else self.timeout)
        seconds = time.monotonic() - pending.start_time
        self._pending = None
        self._is_starting = False
        self._goal_remaining = 0.0
        self._update_status(answer)
        if self.interlock or self.done:
            self._goal = self._first_hold(answer, state) if self._command is None else self.hold()
            self._plan.clear()
            return
        plan = self.limits.limit_chunk(answer.chunk, None, state)
        self._goal = self.limits.resting_action(plan[0], state, self._command)
        self._plan = deque(plan if self._command is None else self.limits.limit_chunk(answer.chunk, self._goal, state))
        if self.simulated_delay is not None:
            self._delays.append(self.simulated_delay)
        elif seconds <= self.timeout:
            self._delays.append(math.ceil(seconds * self.fps * self.speed))
        else:  # The call took so long that the scene may have changed.
            self._plan.clear()

    def _first_hold(self, answer: _CallResult, state: np.ndarray) -> np.ndarray:
        """Returns the action that holds the robot still, when it has not been sent any action yet."""
        if self.interlock:  # The policy's chunk already holds the robot, and allows for a faulty state.
            return self.limits.hold_action(answer.chunk[0])
        if not self.limits.reports_targets:
            raise ValueError("the task is already finished, and no action is known to hold this robot where it is")
        return self.limits.resting_action(answer.chunk[0], state, None)

    def _wait_for_result(self, pending: _PendingCall, max_wait: float) -> _CallResult:
        """Waits for a call's result, and returns it.

        Raises TimeoutError `max_wait` seconds after the call started, or sooner if the server stops answering pings.
        With `simulated_delay` there is no time limit.
        """
        is_alive = getattr(self.rollout.policy, "is_alive", lambda _: True)
        while self.simulated_delay is None and not wait([pending.answer], self.timeout / 10).done:
            if time.monotonic() - pending.start_time > max_wait or not is_alive(0.9 * self.timeout):
                raise self._timeout_error(pending.start_time)
        return pending.answer.result()

    def _timeout_error(self, start_time: float) -> TimeoutError:
        waited = time.monotonic() - start_time
        return TimeoutError(f"the policy gave no answer in {waited:.1f} s: it may be frozen or too slow")

    def _next_action(self, images: Mapping[str, Any], state: np.ndarray) -> np.ndarray:
        """Returns the next planned action, or a holding action if there is none. Requests a chunk when one is due."""
        self._receive_chunk(state)
        # In training, at most half a chunk is committed.
        delay = min(max(self._delays, default=0), self.horizon // 2)
        is_due = len(self._plan) <= self.horizon - max(delay, self.horizon // 4, 1)
        if self._pending is None and is_due and not (self.interlock or self.done):
            committed = np.array(self._plan)[:delay] if delay and self._plan else None
            self._pending = self._request_chunk(images, state, committed)
            self._receive_chunk(state)
        if self.interlock or self.done:
            return self.limits.hold_action(self._goal)
        if self._pending:
            self._pending.elapsed_steps += 1
            self._pending.executed_steps += bool(self._plan)
        self.stalls += not self._plan
        self._sent.append(self._plan.popleft() if self._plan else self.limits.hold_action(self._goal))
        return self._sent[-1]

    def _request_chunk(
        self, images: Mapping[str, Any], state: np.ndarray, committed: np.ndarray | None
    ) -> _PendingCall:
        """Starts a policy call in a background thread.

        `committed` holds the planned actions [k, A] that the new chunk must start with, or is None.
        """
        # The frames are copied, since a camera may write its next frame into the same memory.
        frames = {camera: np.array(frame) for camera, frame in images.items()}
        self.rollout.sent = np.reshape(self._sent, (-1, len(self._goal)))
        self._sent = []
        answer: Future[_CallResult] = Future()

        def call() -> None:
            try:
                chunk = self.rollout.act(frames, state, committed)
                interlock = getattr(self.rollout, "interlock", None)
                done = getattr(self.rollout, "done", False)
                answer.set_result(_CallResult(chunk, interlock, done))
            except BaseException as error:
                answer.set_exception(error)

        # The thread is a daemon, so that a call which never returns cannot keep the robot's program from ending.
        threading.Thread(target=call, daemon=True).start()
        return _PendingCall(answer, time.monotonic())

    def _keep_pace(self) -> None:
        """Sleeps if the caller's loop runs too fast."""
        if self.simulated_delay is None:
            now = time.monotonic()
            period = 1 / (MAX_RATE_FACTOR * self.fps)
            time.sleep(max(0, self._next_step_time - now))
            # After a late step, the next step may come up to half a period early.
            self._next_step_time = max(self._next_step_time, now - period / 2) + period

    def _receive_chunk(self, state: np.ndarray) -> None:
        """Replaces the plan with the requested chunk, if that chunk has arrived.

        The actions that ran during the call are skipped, and `interlock` and `done` are updated. Raises TimeoutError if
        the chunk is overdue.
        """
        pending = self._pending
        if pending is None:
            return
        if self.simulated_delay is None and not pending.answer.done():
            if time.monotonic() - pending.start_time > self.timeout:
                raise self._timeout_error(pending.start_time)
        elif self.simulated_delay is None or pending.elapsed_steps >= self.simulated_delay:
            answer = pending.answer.result()
            self._pending = None
            self._delays.append(pending.elapsed_steps)
            self._plan = deque(self.limits.limit_chunk(answer.chunk[pending.executed_steps :], self._goal, state))
            self._update_status(answer)

    def _update_status(self, answer: _CallResult) -> None:
        self.done = answer.done
        self.interlock = None if answer.done else answer.interlock
        if self.interlock:
            log.warning("The robot is held still: %s.", self.interlock.message)
        elif self.done:
            log.info("The task is finished, and the robot is held still.")

    def close(self) -> None:
        """Ends the episode, so that any later `step` raises an error. The connection to a server stays open."""
        self._failure = self._failure or ValueError("this driver is closed")

    def __enter__(self) -> Driver:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
