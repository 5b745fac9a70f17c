"""Asynchronous execution: the next chunk is computed while the present one runs, and begins as that one goes on."""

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

REMEMBERED_DELAYS = 10
FASTEST = 1.1  # of the policy's rate. A loop that runs faster would move the robot faster than it was shown
LONG_PAUSE_S = 0.5
LONG_PAUSE_STEPS = 3  # for a robot so slow that half a second is no pause
FIRST_CALL_S = 120  # which may load the parser, while the robot has not yet been sent anything

log = logging.getLogger("objdream.client")


class _Answer(NamedTuple):
    chunk: np.ndarray
    interlock: Interlock | None
    done: bool


@dataclass
class _Pending:
    answer: Future[_Answer]
    asked: float
    steps: int = 0  # control steps since
    used: int = 0  # of those, the ones that ran planned actions and did not hold


class Driver:
    """Call `step` at the policy's rate, and send what it returns to the robot.

    It never runs out of actions while a call takes at most half the horizon. It holds the robot still from an interlock
    or the end of the task until `resume`. After an error it raises that error at every step.
    """

    def __init__(
        self, rollout: Any, timeout: float = 2.0, simulated_delay: int | None = None, speed: float = 1.0
    ) -> None:
        """`rollout` is remote or in-process. A policy that gives no chunk in `timeout` seconds has failed.

        With a `speed` below 1, the robot takes the same path more slowly. A simulator has no clock: with
        `simulated_delay`, each chunk but the first arrives just that many steps late.
        """
        if not 0 < speed <= 1:
            raise ValueError(f"speed must be over 0 and at most 1, and is {speed}")
        self.rollout = rollout
        self.timeout = timeout
        self.simulated_delay = simulated_delay
        self.speed = speed
        description = rollout.policy.description
        self.horizon = description["horizon"]
        self.fps = description["fps"]
        self.limits = StepLimits(description["motion"])
        self.stalls = 0
        """Steps in which the next chunk was late, so that the robot was held."""
        self.interlock: Interlock | None = None
        """Why the policy has had the robot held, if it has."""
        self.done = False
        """Whether the policy has said that its task is finished."""
        self._failure: BaseException | None = None
        self._plan: deque[np.ndarray] = deque()
        self._delays: deque[int] = deque(maxlen=REMEMBERED_DELAYS)
        self._pending: _Pending | None = None
        self._sent: list[np.ndarray] = []  # since the last call
        self._is_starting = True
        self._origin = np.zeros(self.limits.largest.shape, np.float32)  # the planned action before `_goal`
        self._goal = self._origin  # the planned action that is being run
        self._left = 0.0  # the fraction of it that is still to run
        self._command: np.ndarray | None = None  # what `step` last returned
        self._stepped = 0.0
        self._due = 0.0

    def step(self, images: Mapping[str, Any], state: Any) -> np.ndarray:
        """Returns the action [A] for this control step. It waits for the policy only when it starts, or is early."""
        if self._failure:
            raise self._failure
        try:
            self._command = self._step(images, np.array(state, float))
        except BaseException as error:
            self._failure = error
            raise
        self._stepped = time.monotonic()
        return self._command.copy()

    def hold(self) -> np.ndarray:
        """Returns the action that keeps the robot as it is: targets and grippers as they were, and no movement."""
        if self._command is None:
            raise ValueError("the robot has been sent no action yet, so it needs none to hold it")
        return self.limits.held(self._command)

    def resume(self) -> None:
        """Ask the policy again after an interlock or `done`. If their cause remains, the next step holds again."""
        self.interlock = None
        self.done = False
        self._is_starting = True

    def _step(self, images: Mapping[str, Any], state: np.ndarray) -> np.ndarray:
        pause = max(LONG_PAUSE_S, LONG_PAUSE_STEPS / self.fps)
        self._is_starting |= self.simulated_delay is None and time.monotonic() - self._stepped > pause
        if self._is_starting and not (self.interlock or self.done):
            self._start(images, state)
        self._keep_pace()
        movement = np.zeros_like(self._goal)
        remaining = self.speed
        while remaining > 1e-9:
            if self._left < 1e-9:
                self._origin, self._goal = self._goal, self._next(images, state)
                self._left = 1.0
            part = min(remaining, self._left)
            self._left -= part
            remaining -= part
            movement = movement + np.float32(part) * self._goal
        target = self._goal - np.float32(self._left) * ~self.limits.is_gripper * (self._goal - self._origin)
        return np.where(self.limits.is_movement, movement, target)

    def _start(self, images: Mapping[str, Any], state: np.ndarray) -> None:
        """Plan from the present observation alone: whatever was planned earlier is out of date."""
        if self._pending:
            self._await(self._pending, self.timeout)
        pending = self._ask(images, state, None)
        answer = self._await(pending, FIRST_CALL_S if self._command is None else self.timeout)
        seconds = time.monotonic() - pending.asked
        self._pending = None
        self._is_starting = False
        self._left = 0.0
        self._heed(answer)
        if self.interlock or self.done:
            self._goal = self._first_hold(answer, state) if self._command is None else self.hold()
            self._plan.clear()
            return
        plan = self.limits.limited(answer.chunk, None, state)
        self._goal = self.limits.resting(plan[0], state, self._command)
        self._plan = deque(plan if self._command is None else self.limits.limited(answer.chunk, self._goal, state))
        if self.simulated_delay is not None:
            self._delays.append(self.simulated_delay)
        elif seconds <= self.timeout:
            self._delays.append(math.ceil(seconds * self.fps * self.speed))
        else:  # the scene may have changed since those pictures
            self._plan.clear()

    def _first_hold(self, answer: _Answer, state: np.ndarray) -> np.ndarray:
        """Returns the action that holds a robot which has been sent none."""
        if self.interlock:  # the policy has worked that out, and knows whether the state can be trusted
            return self.limits.held(answer.chunk[0])
        if not self.limits.reports_targets:
            raise ValueError("the task is already finished, and no action is known to hold this robot where it is")
        return self.limits.resting(answer.chunk[0], state, None)

    def _await(self, pending: _Pending, patience: float) -> _Answer:
        """Returns a call's answer. Past `timeout`, it waits only for a server that shows signs of life."""
        is_alive = getattr(self.rollout.policy, "is_alive", lambda _: True)
        while self.simulated_delay is None and not wait([pending.answer], self.timeout / 10).done:
            if time.monotonic() - pending.asked > patience or not is_alive(0.9 * self.timeout):
                raise self._silence()
        return pending.answer.result()

    def _silence(self) -> TimeoutError:
        return TimeoutError(f"the policy gave no answer in {self.timeout:g} s: it is frozen, or too slow here")

    def _next(self, images: Mapping[str, Any], state: np.ndarray) -> np.ndarray:
        """Returns the next planned action, or else one that holds."""
        self._collect(state)
        delay = min(max(self._delays, default=0), self.horizon // 2)  # training gives at most half a chunk
        is_due = len(self._plan) <= self.horizon - max(delay, self.horizon // 4, 1)
        if self._pending is None and is_due and not (self.interlock or self.done):
            committed = np.array(self._plan)[:delay] if delay and self._plan else None
            self._pending = self._ask(images, state, committed)
            self._collect(state)
        if self.interlock or self.done:
            return self.limits.held(self._goal)
        if self._pending:
            self._pending.steps += 1
            self._pending.used += bool(self._plan)
        self.stalls += not self._plan
        self._sent.append(self._plan.popleft() if self._plan else self.limits.held(self._goal))
        return self._sent[-1]

    def _ask(self, images: Mapping[str, Any], state: np.ndarray, committed: np.ndarray | None) -> _Pending:
        # Copied, since a camera may write its next frame into the same memory.
        frames = {camera: np.array(frame) for camera, frame in images.items()}
        self.rollout.sent = np.reshape(self._sent, (-1, len(self._goal)))
        self._sent = []
        answer: Future[_Answer] = Future()

        def call() -> None:
            try:
                chunk = self.rollout.act(frames, state, committed)
                flags = getattr(self.rollout, "interlock", None), getattr(self.rollout, "done", False)
                answer.set_result(_Answer(chunk, *flags))
            except BaseException as error:
                answer.set_exception(error)

        # A daemon, so that a call which never returns cannot keep the robot's program from ending.
        threading.Thread(target=call, daemon=True).start()
        return _Pending(answer, time.monotonic())

    def _keep_pace(self) -> None:
        if self.simulated_delay is None:
            now = time.monotonic()
            period = 1 / (FASTEST * self.fps)
            time.sleep(max(0, self._due - now))
            self._due = max(self._due, now - period / 2) + period  # a late step may be made up for by the next

    def _collect(self, state: np.ndarray) -> None:
        """Take the pending chunk if it has arrived."""
        pending = self._pending
        if pending is None:
            return
        if self.simulated_delay is None and not pending.answer.done():
            if time.monotonic() - pending.asked > self.timeout:
                raise self._silence()
        elif self.simulated_delay is None or pending.steps >= self.simulated_delay:
            answer = pending.answer.result()
            self._pending = None
            self._delays.append(pending.steps)
            self._plan = deque(self.limits.limited(answer.chunk[pending.used :], self._goal, state))
            self._heed(answer)

    def _heed(self, answer: _Answer) -> None:
        self.done = answer.done
        self.interlock = None if answer.done else answer.interlock
        if self.interlock:
            log.warning("The robot is held still: %s.", self.interlock.message)
        elif self.done:
            log.info("The task is finished, and the robot is held still.")

    def close(self) -> None:
        self._failure = self._failure or ValueError("this driver is closed")

    def __enter__(self) -> Driver:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
