"""Draws simulated first frames with their true boxes, for `bench_grounding.py`. It runs in the simulator's Python."""

from typing import Any

import numpy as np

from objdream.core.data.masks import BOX, mask_geometry
from objdream.core.data.phrases import GRIPPER

# An instruction, a uint8 frame [H, W, 3], and the true box of each phrase.
Scene = tuple[str, np.ndarray, dict[str, list[float]]]


def _scene(instruction: str, frame: np.ndarray, masks: dict[str, np.ndarray], least_pixels: int) -> Scene | None:
    """Returns the scene, or None if `objdream collect` would reject it because an object is hidden."""
    if min(map(np.count_nonzero, masks.values())) < least_pixels:
        return None
    sides = np.tile(frame.shape[1::-1], 2)
    return (
        instruction,
        frame,
        {name: (mask_geometry(mask)[BOX] * sides).round().tolist() for name, mask in masks.items()},
    )


class ClutteredTabletop:
    """The tabletop under its layout shift, which puts five objects and three destinations on the table."""

    def __init__(self) -> None:
        from objdream.sim.tabletop.simulator import Tabletop

        self.simulator = Tabletop()

    def draw(self, task: int, number: int, rng: np.random.Generator) -> Scene | None:
        from objdream.sim.tabletop import expert, shifts
        from objdream.sim.tabletop.simulator import EXTERNAL_CAMERA

        simulator = self.simulator
        simulator.reset(rng, lambda simulator: shifts.layout(simulator, rng))
        frame = simulator.render(EXTERNAL_CAMERA)
        return _scene(simulator.task.instruction(), frame, simulator.masks(), expert.MIN_VISIBLE_PIXELS)


class Libero:
    """One of LIBERO's suites. In every second scene of the Object suite, the objects' places are shuffled."""

    def __init__(self, suite: str, size: int) -> None:
        from objdream.sim.libero.simulator import Simulator

        self.suite = suite
        self.simulator: Any = Simulator(size, initialization_noise="default")

    def draw(self, task: int, number: int, rng: np.random.Generator) -> Scene | None:
        from objdream.sim.libero import benchmark, expert
        from objdream.sim.libero.simulator import AGENT_VIEW, HAND

        simulator = self.simulator
        simulator.reset(self.suite, task, int(rng.integers(2**32)))
        if self.suite == benchmark.OBJECT_SUITE and number % 2:
            simulator.shuffle_places(rng)
        simulator.settle()
        # A task can also name a region, such as a side of the table, which has no body.
        bodies = [name for name in simulator.env.obj_of_interest if name in simulator.env.model.instances_to_ids]
        kinds = [name.rpartition("_")[0] for name in bodies]
        phrases = [kind if kinds.count(kind) == 1 else name for kind, name in zip(kinds, bodies, strict=True)]
        names = {phrase.replace("_", " "): name for phrase, name in zip(phrases, bodies, strict=True)}
        masks = simulator.masks(names | {GRIPPER: HAND})
        instruction = simulator.suite(self.suite).get_task(task).language
        return _scene(instruction, simulator.render(AGENT_VIEW), masks, expert.MIN_VISIBLE_PIXELS)
