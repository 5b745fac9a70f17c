"""LIBERO's standard protocol: four suites of ten tasks, each from its fifty fixed initial states."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from objdream.core.data.conventions import LIBERO_GRIPPER
from objdream.core.errors import ObjDreamError
from objdream.sim.environment import (
    EVALUATING,
    UNSHIFTED,
    BenchmarkEnv,
    Case,
    EnvObservation,
    Scene,
    Selection,
    chosen,
    require_fit,
)
from objdream.sim.libero.simulator import AGENT_VIEW, FPS, WRIST_VIEW, Simulator

OBJECT_SUITE = "libero_object"
LIMITS = {"libero_spatial": 220, OBJECT_SUITE: 280, "libero_goal": 300, "libero_10": 520}  # steps
TASKS, TRIALS, SEED = 10, 50, 7
MISLABELLED_FPS = 10  # openpi's conversion says so, and has every step
REVISION = 2  # raised when this adapter changes what a policy meets, so that kept episodes are not mixed in


class Libero(BenchmarkEnv):
    gripper = LIBERO_GRIPPER
    libraries = ("hf-libero", "libero", "robosuite", "mujoco")

    def __init__(self, selection: Selection, policy: Mapping[str, Any], size: int | None = None) -> None:
        """Pictures have the `size` that the policy was trained on, unless one is given."""
        require_fit(policy, 7, 8, "LIBERO")
        external = policy["external_camera"]
        if len(policy["cameras"]) > 2:
            raise ObjDreamError(f"the policy has {len(policy['cameras'])} cameras, and LIBERO has 2")
        self.cameras = {name: AGENT_VIEW if name == external else WRIST_VIEW for name in policy["cameras"]}
        self.hold = round(FPS / policy["fps"]) if policy["fps"] < MISLABELLED_FPS else 1
        self.selection, self.fps = selection, FPS / self.hold
        self.simulator = Simulator(size or policy["cameras"][external][0])
        self.initial_states = lru_cache(1)(lambda suite, task: self.simulator.suite(suite).get_task_init_states(task))

    def cases(self) -> list[list[Case]]:
        selection, trials = self.selection, self.selection.episodes or TRIALS
        shifts = chosen("shift", selection.shifts, [UNSHIFTED, "layout"], [UNSHIFTED])
        suites = chosen("suite", selection.suites, list(LIMITS))
        if "layout" in shifts and suites != [OBJECT_SUITE]:
            raise ObjDreamError(f"--shift layout shuffles the places of one suite: add --suite {OBJECT_SUITE}")
        if trials > TRIALS:
            raise ObjDreamError(f"--episodes counts for each task, and a task has only {TRIALS} initial states")
        if self.simulator.suite(suites[0]).n_tasks != TASKS:
            raise ObjDreamError("the `libero` that is installed here is LIBERO-Plus: name LIBERO's with --python")
        tasks = chosen("task", selection.tasks, list(map(str, range(TASKS))))
        return [
            [Case(shift, suite, task, trial) for shift in shifts for trial in range(trials)]
            for suite in suites
            for task in tasks
        ]

    def reset(self, case: Case, previous: int | None) -> Scene:
        self.begin(case)
        if case.shift == "layout":
            rng = np.random.default_rng([EVALUATING, self.selection.seed, int(case.task), case.trial])
            self.simulator.shuffle_places(rng)
        self.simulator.settle()
        instruction = self.simulator.suite(case.suite).get_task(int(case.task)).language
        return Scene(instruction, instruction, LIMITS[case.suite] // self.hold)

    def begin(self, case: Case) -> None:
        # An initial state leaves the furniture where the reset drew it. Seeding each trial makes that resumable.
        self.simulator.reset(case.suite, int(case.task), SEED + case.trial)
        self.simulator.wrapper.set_init_state(self.initial_states(case.suite, int(case.task))[case.trial])

    def look(self) -> EnvObservation:
        return EnvObservation({name: self.render(camera) for name, camera in self.cameras.items()}, {})

    def render(self, camera: str) -> np.ndarray:
        return self.simulator.render(camera)

    def state(self) -> np.ndarray:
        return self.simulator.state()

    def step(self, action: np.ndarray) -> bool:
        return self.simulator.step(action, self.hold)

    def versions(self) -> dict[str, str]:
        return super().versions() | {"adapter": str(REVISION)}
