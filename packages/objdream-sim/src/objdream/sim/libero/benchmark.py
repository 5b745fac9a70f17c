"""The LIBERO benchmark: four suites of ten tasks, where each task is run from its fifty fixed initial states."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from objdream.core.data.conventions import LIBERO_GRIPPER
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.sim.environment import (
    EVALUATING,
    UNSHIFTED,
    BenchmarkEnv,
    Case,
    EnvObservation,
    Scene,
    Selection,
    require_widths,
    select,
)
from objdream.sim.libero.simulator import AGENT_VIEW, FPS, WRIST_VIEW, Simulator

OBJECT_SUITE = "libero_object"
MAX_STEPS = {"libero_spatial": 220, OBJECT_SUITE: 280, "libero_goal": 300, "libero_10": 520}
TASKS = 10
TRIALS = 50
SEED = 7
MISLABELLED_FPS = 10  # openpi's conversion of LIBERO declares this rate, although it has every 20 Hz step
REVISION = 2  # increase this when a change here affects episodes, so that stored ones are not reused


class Libero(BenchmarkEnv):
    """LIBERO as a benchmark. For a policy trained at under 10 Hz, each action is repeated for several steps."""

    gripper = LIBERO_GRIPPER
    libraries = ("hf-libero", "libero", "robosuite", "mujoco")

    def __init__(self, selection: Selection, policy: Mapping[str, Any], size: int | None = None) -> None:
        """Renders square images of `size` pixels, or by default of the size that the policy was trained on."""
        require_widths(policy, 7, 8, "LIBERO")
        external = policy["external_camera"]
        if len(policy["cameras"]) > 2:
            raise ObjDreamError(
                f"the policy has {len(policy['cameras'])} cameras, but LIBERO has only 2: "
                "train a policy with at most 2 cameras in data.cameras"
            )
        self.cameras = {name: AGENT_VIEW if name == external else WRIST_VIEW for name in policy["cameras"]}
        self.action_repeat = round(FPS / policy["fps"]) if policy["fps"] < MISLABELLED_FPS else 1
        self.selection = selection
        self.fps = FPS / self.action_repeat
        self.simulator = Simulator(size or policy["cameras"][external][0])
        self.initial_states = lru_cache(1)(lambda suite, task: self.simulator.suite(suite).get_task_init_states(task))

    def cases(self) -> list[list[Case]]:
        selection = self.selection
        trials = self.selection.episodes or TRIALS
        shifts = select("shift", selection.shifts, [UNSHIFTED, "layout"], [UNSHIFTED])
        suites = select("suite", selection.suites, list(MAX_STEPS))
        if "layout" in shifts and suites != [OBJECT_SUITE]:
            raise ObjDreamError(f"--shift layout shuffles the places of one suite: add --suite {OBJECT_SUITE}")
        if trials > TRIALS:
            raise ObjDreamError(
                f"--episodes counts for each task, and a task has only {TRIALS} initial states: lower --episodes"
            )
        if self.simulator.suite(suites[0]).n_tasks != TASKS:
            raise ObjDreamError(
                "the installed `libero` package has the wrong number of tasks, so it is probably LIBERO-Plus: "
                "add --python PATH, with a Python that has LIBERO",
                ErrorCode.NOT_INSTALLED,
            )
        tasks = select("task", selection.tasks, list(map(str, range(TASKS))))
        return [
            [Case(shift, suite, task, trial) for shift in shifts for trial in range(trials)]
            for suite in suites
            for task in tasks
        ]

    def reset(self, case: Case, previous_seed: int | None) -> Scene:
        self.load_initial_state(case)
        if case.shift == "layout":
            rng = np.random.default_rng([EVALUATING, self.selection.seed, int(case.task), case.trial])
            self.simulator.shuffle_places(rng)
        self.simulator.settle()
        instruction = self.simulator.suite(case.suite).get_task(int(case.task)).language
        return Scene(instruction, instruction, MAX_STEPS[case.suite] // self.action_repeat)

    def load_initial_state(self, case: Case) -> None:
        """Resets the simulator to the benchmark's fixed initial state for `case`."""
        # An initial state leaves the furniture where the reset put it. A seed for each trial makes that repeatable.
        self.simulator.reset(case.suite, int(case.task), SEED + case.trial)
        self.simulator.wrapper.set_init_state(self.initial_states(case.suite, int(case.task))[case.trial])

    def observe(self) -> EnvObservation:
        return EnvObservation({name: self.render(camera) for name, camera in self.cameras.items()}, {})

    def render(self, camera: str) -> np.ndarray:
        return self.simulator.render(camera)

    def state(self) -> np.ndarray:
        return self.simulator.state()

    def step(self, action: np.ndarray) -> bool:
        return self.simulator.step(action, self.action_repeat)

    def versions(self) -> dict[str, str]:
        return super().versions() | {"adapter": str(REVISION)}
