"""LIBERO-Plus's protocol: one trial of each of its 10,030 shifted tasks."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from libero.libero import benchmark
from libero.libero.envs import env_wrapper
from PIL import Image

from objdream.core.errors import ObjDreamError
from objdream.sim.environment import SHIFTS, Case, Scene, Selection, chosen
from objdream.sim.libero.names import CATEGORIES, unshifted_instruction
from objdream.sim.libero.simulator import AGENT_VIEW
from objdream.sim.libero.world import LIMITS, Libero

SIZE = 256  # its blurs are measured in pixels
NOISES = ("motion_blur", "gaussian_blur", "zoom_blur", "fog", "glass_blur")  # each of ten severities


class LiberoPlus(Libero):
    def __init__(self, selection: Selection, policy: Mapping[str, Any]) -> None:
        listing = Path(benchmark.__file__).with_name("task_classification.json")
        if not listing.exists():
            raise ObjDreamError("the `libero` that is installed here is not LIBERO-Plus: name that one's with --python")
        # It reads its own initial states as torch did before 2.6.
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
        super().__init__(selection, policy, SIZE)
        self.listed = json.loads(listing.read_bytes())

    def cases(self) -> list[list[Case]]:
        chosen("task", self.selection.tasks, [])
        cases = []
        for suite in chosen("suite", self.selection.suites, list(LIMITS)):
            for shift in chosen("shift", self.selection.shifts, SHIFTS):
                tasks = [each["id"] - 1 for each in self.listed[suite] if CATEGORIES[each["category"]] == shift]
                count = min(len(tasks), self.selection.episodes or len(tasks))
                cases += [[Case(shift, suite, str(tasks[n * len(tasks) // count]), 0)] for n in range(count)]
        return cases

    def reset(self, case: Case, previous: int | None) -> Scene:
        self.begin(case)
        self.simulator.settle()
        task = self.simulator.suite(case.suite).get_task(int(case.task))
        plain = unshifted_instruction(task.name)
        return Scene(plain, task.language if case.shift == "language" else plain, LIMITS[case.suite] // self.hold)

    def render(self, camera: str) -> np.ndarray:
        frame, noise = super().render(camera), self.simulator.wrapper.noise
        if camera != AGENT_VIEW or not noise:
            return frame
        # Its wrapper would do this at every step, to the picture as robosuite has it: upside down.
        corrupt = getattr(env_wrapper, NOISES[(noise - 1) // 10])
        corrupted = corrupt(Image.fromarray(frame[::-1]), severity=(noise - 1) % 10 + 1)
        return np.ascontiguousarray(corrupted[::-1], np.uint8)
