"""The LIBERO-Plus benchmark, which runs one trial of each of its 10,030 shifted tasks."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from libero.libero import benchmark
from libero.libero.envs import env_wrapper
from PIL import Image

from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.sim.environment import SHIFTS, Case, Scene, Selection, select
from objdream.sim.libero.benchmark import MAX_STEPS, Libero
from objdream.sim.libero.names import CATEGORIES, unshifted_instruction
from objdream.sim.libero.simulator import AGENT_VIEW

SIZE = 256  # LIBERO-Plus measures its blurs in pixels of an image of this size
NOISES = ("motion_blur", "gaussian_blur", "zoom_blur", "fog", "glass_blur")  # each has ten severities


class LiberoPlus(Libero):
    """LIBERO-Plus as a benchmark. `--episodes` picks evenly spaced tasks from each suite and shift."""

    def __init__(self, selection: Selection, policy: Mapping[str, Any]) -> None:
        listing = Path(benchmark.__file__).with_name("task_classification.json")
        if not listing.exists():
            raise ObjDreamError(
                "the installed `libero` package is not LIBERO-Plus: "
                "add --python PATH, with a Python that has LIBERO-Plus",
                ErrorCode.NOT_INSTALLED,
            )
        # LIBERO-Plus loads its initial states in a way that needs the default of torch before 2.6.
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
        super().__init__(selection, policy, SIZE)
        self.listed = json.loads(listing.read_bytes())

    def cases(self) -> list[list[Case]]:
        select("task", self.selection.tasks, [])
        cases = []
        for suite in select("suite", self.selection.suites, list(MAX_STEPS)):
            for shift in select("shift", self.selection.shifts, SHIFTS):
                tasks = [task["id"] - 1 for task in self.listed[suite] if CATEGORIES[task["category"]] == shift]
                count = min(len(tasks), self.selection.episodes or len(tasks))
                cases += [[Case(shift, suite, str(tasks[n * len(tasks) // count]), 0)] for n in range(count)]
        return cases

    def reset(self, case: Case, previous_seed: int | None) -> Scene:
        self.load_initial_state(case)
        self.simulator.settle()
        task = self.simulator.suite(case.suite).get_task(int(case.task))
        instruction = unshifted_instruction(task.name)
        return Scene(
            instruction,
            task.language if case.shift == "language" else instruction,
            MAX_STEPS[case.suite] // self.action_repeat,
        )

    def render(self, camera: str) -> np.ndarray:
        frame = super().render(camera)
        noise = self.simulator.wrapper.noise
        if camera != AGENT_VIEW or not noise:
            return frame
        # LIBERO-Plus's wrapper corrupts robosuite's image, which is upside down, so the image is flipped here too.
        corrupt = getattr(env_wrapper, NOISES[(noise - 1) // 10])
        corrupted = corrupt(Image.fromarray(frame[::-1]), severity=(noise - 1) % 10 + 1)
        return np.ascontiguousarray(corrupted[::-1], np.uint8)
