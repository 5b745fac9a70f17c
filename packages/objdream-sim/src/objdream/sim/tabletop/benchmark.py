"""The tabletop as a benchmark. A trial has the same underlying scene under every shift."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from objdream.core.config.schema import Gripper
from objdream.core.errors import ObjDreamError
from objdream.sim.environment import (
    EVALUATING,
    SHIFTS,
    UNSHIFTED,
    BenchmarkEnv,
    Case,
    EnvObservation,
    Scene,
    Selection,
    require_widths,
    select,
)
from objdream.sim.tabletop import shifts
from objdream.sim.tabletop.simulator import (
    ABSOLUTE_ACTION_NAMES,
    ACTION_NAMES,
    CAMERAS,
    EXTERNAL_CAMERA,
    FPS,
    MAX_STEPS,
    STATE_NAMES,
    Tabletop,
)

TRIALS = 50


class TabletopBenchmark(BenchmarkEnv):
    """Evaluates a policy on the tabletop, with or without distribution shifts."""

    gripper = Gripper(open=0, closed=1)
    libraries = ("mujoco",)
    fps = FPS

    def __init__(self, selection: Selection, policy: Mapping[str, Any]) -> None:
        if not policy["cameras"].keys() <= CAMERAS.keys():
            raise ObjDreamError(
                "the policy was not trained on the tabletop: start from `objdream collect tabletop DIR`"
            )
        require_widths(policy, len(ACTION_NAMES), len(STATE_NAMES), "the tabletop")
        self.selection = selection
        self.cameras = list(policy["cameras"])
        self.simulator = Tabletop()
        self.is_absolute = tuple(policy["action_names"]) == ABSOLUTE_ACTION_NAMES
        model = self.simulator.model
        arrays = [getattr(model, name) for name in shifts.ALTERED]
        arrays += [getattr(model.vis.headlight, name) for name in shifts.ALTERED_HEADLIGHT]
        self.originals = [(array, array.copy()) for array in arrays]

    def cases(self) -> list[list[Case]]:
        select("suite", self.selection.suites, [])
        select("task", self.selection.tasks, [])
        selected = select("shift", self.selection.shifts, [UNSHIFTED, *SHIFTS], [UNSHIFTED])
        return [
            [Case(shift, "", "", trial)] for shift in selected for trial in range(self.selection.episodes or TRIALS)
        ]

    def reset(self, case: Case, previous_seed: int | None) -> Scene:
        for array, original in self.originals:
            array[:] = original
        rng = np.random.default_rng([EVALUATING, self.selection.seed, case.trial])
        # Each shift draws from a separate generator, so that it does not alter the underlying scene.
        shift_rng = rng.spawn(len(SHIFTS) + 1)[(*SHIFTS, UNSHIFTED).index(case.shift)]
        change = shifts.CHANGES.get(case.shift)
        self.simulator.reset(rng, (lambda simulator: change(simulator, shift_rng)) if change else None)
        self.corrupt = shifts.corruption(shift_rng) if case.shift == "noise" else None
        task = self.simulator.task
        instruction = task.instruction()
        self.phrases = {}
        if case.shift == "language":
            instruction, phrases = shifts.reworded(task.target, task.destination, shift_rng)
            self.phrases = dict(zip((task.target, task.destination), phrases, strict=True))
        wrong = task.instruction(task.distractors[0])
        return Scene(task.instruction(), instruction, MAX_STEPS, wrong_instruction=wrong, continues_after_success=True)

    def observe(self) -> EnvObservation:
        images = {camera: self.simulator.render(camera) for camera in self.cameras}
        if self.corrupt and EXTERNAL_CAMERA in images:
            images[EXTERNAL_CAMERA] = self.corrupt(images[EXTERNAL_CAMERA])
        return EnvObservation(
            images, {self.phrases.get(name, name): mask for name, mask in self.simulator.masks().items()}
        )

    def state(self) -> np.ndarray:
        return self.simulator.state()

    def step(self, action: np.ndarray) -> bool:
        self.simulator.step(action - self.is_absolute * self.simulator.state() * [1, 1, 1, 0])
        return self.simulator.succeeded()
