"""The Meta-World MT50 benchmark: 50 tasks in four tiers of difficulty, each with random placements."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.sim.environment import UNSHIFTED, Case, Scene, select
from objdream.sim.gym import GymnasiumBenchmark
from objdream.sim.metaworld.simulator import MAX_STEPS, STATE_WIDTH, Simulator
from objdream.sim.metaworld.tasks import load_tasks

TRIALS = 10


class MetaWorld(GymnasiumBenchmark):
    """MT50 as a benchmark, whose suites are the tiers."""

    libraries = ("metaworld", "mujoco", "lerobot")
    has_tiers = True
    env: Simulator

    def make_env(self, stock_rendering: bool = False, **others: Any) -> Simulator:
        if others or not isinstance(stock_rendering, bool):
            raise ObjDreamError("Meta-World takes only --env-arg stock_rendering=true or false")
        return Simulator(self._policy["cameras"][self._policy["external_camera"]][0], stock_rendering)

    def read_images(self, observation: Any) -> np.ndarray:
        return self.env.render()

    def read_state(self, observation: Any) -> np.ndarray:
        return observation[:STATE_WIDTH]

    def read_instruction(self, observation: Any, info: Mapping[str, Any]) -> str:
        return load_tasks()[str(self.env.task)].instruction

    def read_max_steps(self) -> int:
        return MAX_STEPS

    def cases(self) -> list[list[Case]]:
        selection = self._selection
        tasks = load_tasks()
        select("shift", selection.shifts, [UNSHIFTED])
        tiers = select("suite", selection.suites, sorted({task.tier for task in tasks.values()}))
        groups = [
            [Case(UNSHIFTED, tasks[name].tier, name, trial) for trial in range(selection.episodes or TRIALS)]
            for name in select("task", selection.tasks, list(tasks))
            if tasks[name].tier in tiers
        ]
        if not groups:
            raise ObjDreamError("no such --task is in such a --suite: leave one option out", ErrorCode.NOT_FOUND)
        self.reset(groups[0][0], None)  # finds a mismatch with the policy before any episode runs
        return groups

    def reset(self, case: Case, previous_seed: int | None) -> Scene:
        self.env.load(case.task)
        return super().reset(case, previous_seed)._replace(task=case.task)
