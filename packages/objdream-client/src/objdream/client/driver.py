"""Asynchronous execution: the next chunk is computed while the present one runs, and begins as that one goes on."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Mapping

import numpy as np

REMEMBERED_DELAYS = 10
FASTEST = 1.1  # of the policy's rate. A loop that runs faster would move the robot faster than it was shown
DROPS_IN_A_ROW = 3

log = logging.getLogger("objdream.client")


@dataclass
class _Pending:
    chunk: Future[np.ndarray]
    asked: float
    steps: int = 0  # control steps since
    used: int = 0  # of those, the ones that ran planned actions and did not hold


class Driver:
    """Call `step` at the policy's rate, and send what it returns to the robot.

    It never runs out of actions while a call takes at most half the horizon.
    """

    def __init__(self, rollout: Any, timeout: float = 2.0, simulated_delay: int | None = None) -> None:
        """`rollout` is remote or in-process. A chunk that takes over `timeout` seconds is dropped as out of date.

        A simulator has no clock: with `simulated_delay`, each chunk but the first arrives just that many steps late.
        """
        self.rollout, self.timeout, self.simulated_delay = rollout, timeout, simulated_delay
        description = rollout.policy.description
        self.horizon, self.fps, self.motion = description["horizon"], description["fps"], description["motion"]
        if not self.motion:
            raise ValueError(
                "this policy does not record how its robot moved: run `objdream train --stage 2 --restart`"
            )
        self.stalls = 0
        """Steps in which there was no action to run, so that the robot was held."""
        self._kinds = np.array(self.motion["kinds"])
        self._plan: deque[np.ndarray] = deque()
        self._delays: deque[int] = deque(maxlen=REMEMBERED_DELAYS)
        self._worker = ThreadPoolExecutor(1)
        self._pending: _Pending | None = None
        self._last: np.ndarray | None = None
        self._due, self._drops = 0.0, 0

    def step(self, images: Mapping[str, Any], state: Any) -> np.ndarray:
        """The action [A] for this control step. It waits for the policy only at first, and else only if it is early."""
        state = np.array(state, float)
        if self._last is None:
            started = time.monotonic()
            self._plan = self._limited(self.rollout.act(images, state), state)
            measured = math.ceil((time.monotonic() - started) * self.fps)
            self._delays.append(measured if self.simulated_delay is None else self.simulated_delay)
        self._keep_pace()
        self._collect(state)
        delay = min(max(self._delays), self.horizon // 2)  # training gives at most half a chunk
        if self._pending is None and len(self._plan) <= self.horizon - max(delay, self.horizon // 4, 1):
            # Copied, since a camera may write its next frame into the same memory.
            given = {camera: np.array(frame) for camera, frame in images.items()}, state
            committed = np.array(self._plan)[:delay] if delay and self._plan else None
            self._pending = _Pending(self._worker.submit(self.rollout.act, *given, committed), time.monotonic())
            self._collect(state)
        if self._pending:
            self._pending.steps += 1
            self._pending.used += bool(self._plan)
        self.stalls += not self._plan
        self._last = self._plan.popleft() if self._plan else self.hold()
        return self._last.copy()

    def hold(self) -> np.ndarray:
        """The action that keeps the robot as it is: targets and grippers as they were, and no movement."""
        if self._last is None or "unknown" in self._kinds:
            raise TimeoutError(
                "the policy's next actions are late, and none is known to hold this robot still: stop it yourself, or "
                "train with data.deltas set"
            )
        return np.where(self._kinds == "delta", np.float32(0), self._last)

    def _keep_pace(self) -> None:
        if self.simulated_delay is None:
            now, period = time.monotonic(), 1 / (FASTEST * self.fps)
            time.sleep(max(0, self._due - now))
            self._due = max(self._due, now - period / 2) + period  # a late step may be made up for by the next

    def _collect(self, state: np.ndarray) -> None:
        pending, simulated = self._pending, self.simulated_delay
        if pending is None or not (pending.chunk.done() if simulated is None else pending.steps >= simulated):
            return
        self._pending = None
        self._delays.append(pending.steps)
        # In a simulator, a late chunk would pass for a failure of the policy's.
        is_late = simulated is None and isinstance(pending.chunk.exception(), TimeoutError)
        chunk = None if is_late else pending.chunk.result()
        if chunk is not None and (simulated is not None or time.monotonic() - pending.asked <= self.timeout):
            self._plan, self._drops = self._limited(chunk[pending.used :], state), 0
            return
        self._drops += 1
        log.warning("A chunk took over %g s, and is dropped as out of date.", self.timeout)
        if self._drops >= DROPS_IN_A_ROW:
            raise TimeoutError(
                f"{self._drops} chunks in a row took over {self.timeout:g} s: the policy is too slow here"
            )

    def _limited(self, chunk: np.ndarray, state: np.ndarray) -> deque[np.ndarray]:
        """With no step larger than training had. An episode's first is measured from the `state`."""
        if not np.isfinite(chunk).all():
            raise ValueError("the policy's actions are not finite")
        largest, plan = np.array(self.motion["largest_change"]), []
        low, high = self._first_bounds(state) if self._last is None else (self._last - largest, self._last + largest)
        for action in chunk:
            plan.append(action.clip(low, high).astype(np.float32))
            low, high = plan[-1] - largest, plan[-1] + largest
        return deque(plan)

    def _first_bounds(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A target starts as near its joint as targets were in training, and a movement starts from rest."""
        high = np.where(self._kinds == "delta", self.motion["largest_change"], np.inf)
        low = -high
        for at, joint, least, most in self.motion["leads"]:
            low[at], high[at] = state[joint] + least, state[joint] + most
        return low, high

    def close(self) -> None:
        self._worker.shutdown(wait=False)

    def __enter__(self) -> Driver:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
