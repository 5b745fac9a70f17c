"""The tabletop as a benchmark. Under every shift, a trial starts from the same scene."""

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
    chosen,
    require_fit,
)
from objdream.sim.tabletop import shifts
from objdream.sim.tabletop import world as tabletop

TRIALS = 50


class TabletopBenchmark(BenchmarkEnv):
    gripper = Gripper(open=0, closed=1)
    libraries = ("mujoco",)
    fps = tabletop.FPS

    def __init__(self, selection: Selection, policy: Mapping[str, Any]) -> None:
        if not policy["cameras"].keys() <= tabletop.CAMERAS.keys():
            raise ObjDreamError(
                "the policy was not trained on the tabletop: start from `objdream collect tabletop DIR`"
            )
        require_fit(policy, len(tabletop.ACTION_NAMES), len(tabletop.STATE_NAMES), "the tabletop")
        self.selection, self.cameras, self.world = selection, list(policy["cameras"]), tabletop.Tabletop()
        self.is_absolute = tuple(policy["action_names"]) == tabletop.ABSOLUTE_ACTION_NAMES
        model = self.world.model
        arrays = [getattr(model, name) for name in shifts.ALTERED]
        arrays += [getattr(model.vis.headlight, name) for name in shifts.ALTERED_HEADLIGHT]
        self.originals = [(array, array.copy()) for array in arrays]

    def cases(self) -> list[list[Case]]:
        chosen("suite", self.selection.suites, [])
        chosen("task", self.selection.tasks, [])
        kinds = chosen("shift", self.selection.shifts, [UNSHIFTED, *SHIFTS], [UNSHIFTED])
        return [[Case(shift, "", "", trial)] for shift in kinds for trial in range(self.selection.episodes or TRIALS)]

    def reset(self, case: Case, previous: int | None) -> Scene:
        for array, original in self.originals:
            array[:] = original
        rng = np.random.default_rng([EVALUATING, self.selection.seed, case.trial])
        own, change = rng.spawn(len(SHIFTS) + 1)[(*SHIFTS, UNSHIFTED).index(case.shift)], shifts.CHANGES.get(case.shift)
        self.world.reset(rng, (lambda world: change(world, own)) if change else None)
        self.corrupt = shifts.corruption(own) if case.shift == "noise" else None
        task = self.world.task
        instruction, self.phrases = task.instruction(), {}
        if case.shift == "language":
            instruction, phrases = shifts.reworded(task.target, task.destination, own)
            self.phrases = dict(zip((task.target, task.destination), phrases, strict=True))
        wrong = task.instruction(task.distractors[0])
        return Scene(task.instruction(), instruction, tabletop.MAX_STEPS, wrong_instruction=wrong, lingers=True)

    def look(self) -> EnvObservation:
        images = {camera: self.world.render(camera) for camera in self.cameras}
        if self.corrupt and tabletop.EXTERNAL_CAMERA in images:
            images[tabletop.EXTERNAL_CAMERA] = self.corrupt(images[tabletop.EXTERNAL_CAMERA])
        return EnvObservation(images, {self.phrases.get(name, name): mask for name, mask in self.world.masks().items()})

    def state(self) -> np.ndarray:
        return self.world.state()

    def step(self, action: np.ndarray) -> bool:
        self.world.step(action - self.is_absolute * self.world.state() * [1, 1, 1, 0])
        return self.world.succeeded()
