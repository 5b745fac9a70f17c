"""Measures how well the interlocks of a run's policy work.

By default, a tabletop policy runs in closed loop, and is not told which actions were run. The report says how often
each fault is caught in time, how often the robot is held without a fault, and whether `done` is right. With
`--replay`, the recordings of any robot are played to the policy, and the report has the holds and the checks' time.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from machine import hardware, json_option, show
from objdream.core import open_dataset
from objdream.core.data.dataset import Dataset
from objdream.sim.environment import SHIFTS, Case, Selection
from objdream.sim.tabletop.benchmark import TabletopBenchmark
from objdream.sim.tabletop.simulator import CAMERAS, MAX_STEPS
from objdream.vla import Policy, Rollout

FRONT, WRIST = CAMERAS
DEADLINE_S = 0.5
Observation = dict[str, np.ndarray]  # each camera's frame, and "state"
# A fault corrupts an observation. Its arguments are the true observations now and when the fault began.
Fault = Callable[[Observation, Observation], Observation]


def _camera_faults(name: str, camera: str) -> dict[str, Fault]:
    return {
        f"{name} black": lambda now, _: now | {camera: 0 * now[camera]},
        f"{name} frozen": lambda now, then: now | {camera: then[camera]},
        f"{name} upside down": lambda now, _: now | {camera: now[camera][::-1]},
        f"{name} turned": lambda now, _: now | {camera: now[camera][::-1, ::-1]},
        f"{name} BGR": lambda now, _: now | {camera: now[camera][..., ::-1]},
    }


FAULTS: dict[str, Fault] = {
    **_camera_faults("front", FRONT),
    **_camera_faults("wrist", WRIST),
    "cameras swapped": lambda now, _: now | {FRONT: now[WRIST], WRIST: now[FRONT]},
    "state frozen": lambda now, then: now | {"state": then["state"]},
    "state backwards": lambda now, then: now | {"state": 2 * then["state"] - now["state"]},
    "everything frozen": lambda _, then: then,
}


class Ending(NamedTuple):
    """How and when an episode ended."""

    step: int
    reason: str | None  # the reason of the interlock that ended the episode
    success: bool
    done: bool  # whether the policy reported `done` within a second of the success
    done_early: bool  # whether the policy reported `done` before the success


def play(policy: Policy, world: TabletopBenchmark, case: Case, fault: Fault | None = None, begins: int = 0) -> Ending:
    """Runs an episode until a hold. Without a `fault`, it ends at `done` or a second after its success."""
    scene = world.reset(case, None)
    task = world.simulator.task
    # The parser has its own tests, and would take most of the time.
    rollout = policy.start(scene.instruction, [*world.phrases.values()] or [task.target, task.destination], case.trial)
    replan = policy.description["replan"]
    succeeded_at = None
    done_early = False
    for step in range(MAX_STEPS):
        if step % replan == 0 or step == begins:
            images = world.simulator.images()
            now = images | {FRONT: world.corrupt(images[FRONT]) if world.corrupt else images[FRONT]}
            now["state"] = world.state()
        if step == begins:
            then = now
        if step % replan == 0:
            shown = fault(now, then) if fault and step >= begins else now
            chunk = rollout.act({camera: shown[camera] for camera in CAMERAS}, shown["state"])
            done_early |= rollout.done and succeeded_at is None
            if not fault and succeeded_at is not None and (rollout.done or step - succeeded_at >= world.fps):
                break
            if rollout.interlock:
                return Ending(step, rollout.interlock.reason, succeeded_at is not None, False, done_early)
        if world.step(chunk[step % replan]) and succeeded_at is None:
            succeeded_at = step
    return Ending(step, None, succeeded_at is not None, succeeded_at is not None and rollout.done, done_early)


@cache
def length(policy: Policy, world: TabletopBenchmark, case: Case) -> int:
    """Returns how many steps the episode takes without a fault. A fault may begin in any of those steps."""
    return play(policy, world, case).step


def caught(policy: Policy, world: TabletopBenchmark, name: str, episodes: int) -> Counter[str]:
    """Injects the fault `name` into episodes, and counts the holds by reason. Late or absent ones are `missed`."""
    deadline = max(DEADLINE_S * world.fps, policy.description["replan"])
    rng = np.random.default_rng([world.selection.seed, list(FAULTS).index(name)])
    reasons = Counter[str]()
    for case in (Case("none", "", "", trial) for trial in range(episodes)):
        begins = int(rng.integers(length(policy, world, case)))
        ending = play(policy, world, case, FAULTS[name], begins)
        reasons[ending.reason if ending.reason and 0 <= ending.step - begins <= deadline else "missed"] += 1
    return reasons


def sound(policy: Policy, world: TabletopBenchmark, shifts: list[str], episodes: int) -> dict[str, Any]:
    """Runs episodes without a fault under each shift, and counts successes, false holds and reports of `done`."""
    endings = [
        (shift, play(policy, world, Case(shift, "", "", trial))) for shift in shifts for trial in range(episodes)
    ]
    return {
        "episodes": len(endings),
        "successes": sum(ending.success for _, ending in endings),
        "holds": Counter(f"{shift}: {ending.reason}" for shift, ending in endings if ending.reason),
        "done": sum(ending.done for _, ending in endings),
        "done_too_early": sum(ending.done_early for _, ending in endings),
    }


def replayed(policy: Policy, dataset: Dataset) -> Iterator[tuple[Rollout, float]]:
    """Yields the rollout after each call on the recordings, and the seconds that its checks took."""
    replan = policy.description["replan"]
    for episode in dataset:
        rollout = policy.start(episode.instruction, seed=0)
        monitor = policy.start(episode.instruction).monitor
        views = zip(*map(episode.stream, policy.cameras), strict=True)
        for frames, state in zip(islice(views, 0, None, replan), episode.states[::replan], strict=True):
            chunk = rollout.act(dict(zip(policy.cameras, frames, strict=True)), state)
            started = time.perf_counter()
            monitor.observe(frames, state.astype(float), None)
            monitor.observe_objects(rollout.phrases, np.ones(len(rollout.phrases), bool))
            monitor.record_chunk(chunk)
            yield rollout, time.perf_counter() - started


@click.command(help=__doc__)
@click.argument("run", type=click.Path(exists=True, path_type=Path))
@click.option("--replay", type=click.Path(exists=True), help="A dataset to replay, in place of the tabletop.")
@click.option("--faults", type=int, default=20, show_default=True, help="Episodes with each fault.")
@click.option("--sound", "unshifted", type=int, default=200, show_default=True, help="Episodes without a fault.")
@click.option("--shifted", type=int, default=30, show_default=True, help="Episodes under each shift.")
@click.option("--seed", type=int, default=7, show_default=True)
@json_option
def main(run: Path, replay: str | None, faults: int, unshifted: int, shifted: int, seed: int, as_json: bool) -> None:
    policy = Policy.load(run)
    result: dict[str, Any] = {"hardware": hardware(policy.device)}
    if replay:
        calls = [
            (rollout.interlock, seconds)
            for rollout, seconds in replayed(policy, open_dataset(replay, skip_faulty=True))
        ]
        result["calls"] = len(calls)
        result["holds"] = Counter(interlock.message for interlock, _ in calls if interlock)
        result["checks_ms"] = 1000 * np.median([seconds for _, seconds in calls])
    else:
        world = TabletopBenchmark(Selection(seed=seed), policy.description)
        result["faults"] = {name: caught(policy, world, name, faults) for name in FAULTS}
        result["sound"] = sound(policy, world, ["none"], unshifted)
        result["shifted"] = sound(policy, world, list(SHIFTS), shifted)
    show(result, as_json)


if __name__ == "__main__":
    main()
