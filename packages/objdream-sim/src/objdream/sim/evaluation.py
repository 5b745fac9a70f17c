"""Closed-loop evaluation on the tabletop."""

import json
import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from objdream.client import Driver
from objdream.core.config import QUANTISED, Gripper
from objdream.core.data.conventions import Conventions
from objdream.core.data.video import video_writer
from objdream.core.errors import ObjDreamError
from objdream.core.files import atomic
from objdream.core.progress import progress
from objdream.sim.report import write_report
from objdream.sim.tabletop import world as tabletop

VIDEOS = 50
GRIPPER = Gripper(open=0, closed=1)
_SCENES = 1  # a stream of its own: no seed gives a scene that `collect` could have made


@dataclass(frozen=True)
class Protocol:
    episodes: int
    seed: int
    backend: str
    precision: str
    replan: int | None
    delay: int | None
    control: str | None


@dataclass(frozen=True)
class Outcome:
    episode: int
    task: str
    instruction: str  # differs from the task under the wrong-instruction control
    success: bool
    steps: int
    stalls: int
    video: str | None


def evaluate_tabletop(policy: Any, run: Path, protocol: Protocol) -> dict[str, Any]:
    """`policy` is in this process, or a client."""
    if not set(policy.cameras) <= set(tabletop.CAMERAS) or policy.description["action_width"] != len(
        tabletop.ACTION_NAMES
    ):
        raise ObjDreamError("the policy was not trained on the tabletop: start from `objdream collect tabletop DIR`")
    replan = protocol.replan or max(1, policy.horizon // 2)
    if replan > policy.horizon:
        raise ObjDreamError(f"--replan is {replan}, and a chunk has only {policy.horizon} actions")
    ways = [protocol.backend, protocol.precision if protocol.precision in QUANTISED else None, protocol.control]
    ways += [None if protocol.delay is None else f"delay{protocol.delay}", f"seed{protocol.seed}"]
    folder, started, outcomes = run / "eval" / "-".join(filter(None, ["tabletop", *ways])), time.monotonic(), []
    with tabletop.Tabletop() as world, atomic(folder) as partial, progress("Evaluating", protocol.episodes) as advance:
        partial.mkdir()
        for number in range(protocol.episodes):
            outcomes.append(_episode(world, policy, protocol, replan, number, partial))
            advance(note=f"{sum(each.success for each in outcomes)} of {len(outcomes)} succeeded")
        successes = sum(each.success for each in outcomes)
        summary = {
            "success_rate": successes / len(outcomes),
            "interval_95": wilson_interval(successes, len(outcomes)),
            "successes": successes,
            **asdict(protocol),
            "replan": replan if protocol.delay is None else None,
            "stalls": sum(each.stalls for each in outcomes),
            "seconds": time.monotonic() - started,
        }
        rows = [asdict(each) for each in outcomes]
        (partial / "results.json").write_text(json.dumps(summary | {"outcomes": rows}, indent=1))
        write_report(partial / "report.html", summary, rows)
    return summary | {"report": folder / "report.html"}


def _episode(
    world: tabletop.Tabletop, policy: Any, protocol: Protocol, replan: int, number: int, folder: Path
) -> Outcome:
    rng = np.random.default_rng([_SCENES, protocol.seed, number])
    world.reset(rng)
    task = world.task
    instruction = task.instruction(task.distractors[0] if protocol.control == "wrong-instruction" else None)
    rollout = policy.start(instruction, seed=int(rng.integers(2**32)))  # with no phrases: those would be the truth
    driver = None if protocol.delay is None else Driver(rollout, simulated_delay=protocol.delay)
    film, conventions = [], Conventions(gripper=policy.description["gripper"])
    for step in range(tabletop.MAX_STEPS):
        images = world.images()
        film.append(np.concatenate(list(images.values()), axis=1))
        if world.succeeded():
            break
        if protocol.control == "blank-images":
            images = {camera: np.zeros_like(image) for camera, image in images.items()}
        if not driver and step % replan == 0:
            actions = rollout.act(images=images, state=world.state())
        action = driver.step(images, world.state()) if driver else actions[step % replan]
        world.step(conventions.with_gripper(action, GRIPPER))
    if driver:
        driver.close()

    video = f"episode_{number:03d}.mp4" if number < VIDEOS else None
    if video:
        with video_writer(folder / video, tabletop.FPS, film[0].shape[:2]) as write:
            for picture in film:
                write(picture)
    return Outcome(
        number, task.instruction(), instruction, world.succeeded(), len(film), driver.stalls if driver else 0, video
    )


def wilson_interval(successes: int, trials: int, z: float = 1.959964) -> tuple[float, float]:
    centre = (successes + z**2 / 2) / (trials + z**2)
    radius = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    return max(0.0, centre - radius), min(1.0, centre + radius)
