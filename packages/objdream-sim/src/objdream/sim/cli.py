"""`objdream collect` and `objdream eval`."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from objdream.core.cli import PATH, Options, Result, command

TEACHERS = {
    "tabletop": "objdream.sim.tabletop.demonstrator:TabletopExpert",
    "libero": "objdream.sim.libero.demonstrator:LiberoExpert",
}
WORLDS = {
    "tabletop": "objdream.sim.tabletop.benchmark:TabletopBenchmark",
    "libero": "objdream.sim.libero.world:Libero",
    "libero-plus": "objdream.sim.libero.plus:LiberoPlus",
    "robotwin": "objdream.sim.robotwin:RoboTwin",
}


def _simulator_options(function: Callable[..., Result]) -> Callable[..., Result]:
    seeds, seconds = click.IntRange(0, 2**32 - 1), click.FloatRange(0, 86_400, min_open=True)
    for option in (
        click.option("--timeout", "timeout_s", type=seconds, default=300, help="Seconds until a simulator has hung."),
        click.option("--python", default=sys.executable, metavar="PATH", help="Of the simulator's own environment."),
        click.option("--workers", type=click.IntRange(1, 256), help="Simulators at once.  [default: one a core, to 8]"),
        click.option("--seed", type=seeds, default=0, show_default=True, help="Picks the scenes."),
    ):
        function = option(function)
    return function


@command("collect")
@click.argument("world", type=click.Choice(list(TEACHERS)))
@click.argument("folder", type=PATH, metavar="DIR")
@click.option("--episodes", type=click.IntRange(1, 10**6), default=100, show_default=True, help="How many to record.")
@click.option("--absolute", is_flag=True, help="On the tabletop: record targets, and not moves.")
@click.option("--pause", type=click.FloatRange(0, 60), default=0, help="On the tabletop: seconds of one pause in each.")
@_simulator_options
def collect(
    options: Options, world: str, folder: Path, episodes: int, absolute: bool, pause: float, seed: int, **hosting: Any
) -> Result:
    """Record scripted demonstrations as a LeRobot dataset, with a boxes file. Run again, it resumes.

    \b
    Examples:
      objdream collect tabletop my_dataset --episodes 200
      objdream collect libero object_suite
    """
    if world != "tabletop" and (absolute or pause):
        raise click.UsageError("--absolute and --pause are for the tabletop")
    from objdream.sim import collection
    from objdream.sim.worker import Hosting

    options.check_settings()
    style = (absolute, pause) if world == "tabletop" else ()
    return collection.collect(TEACHERS[world], style, folder, episodes, seed, Hosting(**hosting))


@command("eval")
@click.argument("world", type=click.Choice(list(WORLDS)))
@click.option(
    "--episodes", type=click.IntRange(1, 10**5), help="For each shift and task.  [default: 50, or the protocol's]"
)
@click.option(
    "--shift",
    "shifts",
    multiple=True,
    metavar="NAME",
    help="none, camera, robot, layout, language, light, background, noise, or all for those seven; in RoboTwin, easy "
    "or hard. Repeatable.",
)
@click.option("--suite", "suites", multiple=True, metavar="NAME", help="Such as libero_object. Repeatable.")
@click.option("--task", "tasks", multiple=True, metavar="NAME", help="LIBERO's number or RoboTwin's name. Repeatable.")
@click.option("--robotwin", type=click.Path(True, file_okay=False, path_type=Path), help="RoboTwin's checkout.")
@click.option("--backend", type=click.Choice(["torch", "onnx", "trt"]), default="torch", show_default=True)
@click.option("--server", metavar="URL", help="Evaluate a running server, in place of the run's policy.")
@click.option("--delay", type=click.IntRange(0), help="Execute asynchronously, with each chunk so many steps late.")
@click.option("--replan", type=click.IntRange(1), help="Actions to run from each chunk.  [default: the policy's]")
@click.option(
    "--control",
    type=click.Choice(["blank-images", "wrong-instruction"]),
    help="Show the policy black pictures, or tell it to move another object. The score should collapse.",
)
@_simulator_options
def evaluate(
    options: Options,
    world: str,
    episodes: int | None,
    shifts: tuple[str, ...],
    suites: tuple[str, ...],
    tasks: tuple[str, ...],
    robotwin: Path | None,
    backend: str,
    server: str | None,
    delay: int | None,
    replan: int | None,
    control: str | None,
    seed: int,
    **hosting: Any,
) -> Result:
    """Measure closed-loop success, and write a report with videos. Run again, it resumes.

    \b
    Examples:
      objdream eval tabletop --shift none --shift all --backend onnx
      objdream eval libero --suite libero_object --episodes 10
      objdream eval libero-plus --python plus/bin/python --server ws://127.0.0.1:8000
    """
    if replan and delay is not None:
        raise click.UsageError("give --replan or --delay, not both: asynchronous execution replans as chunks arrive")
    if server and (backend != "torch" or options.overrides()):
        raise click.UsageError("a server has its own back end and settings: give those to `objdream serve`")
    if (world == "robotwin") != bool(robotwin):
        raise click.UsageError("--robotwin names RoboTwin's checkout: give it for that world, and for no other")
    from objdream.client import Client
    from objdream.core.plugins import load_plugin
    from objdream.sim import evaluation
    from objdream.sim.environment import SHIFTS, Selection
    from objdream.sim.episode import Protocol
    from objdream.sim.worker import Hosting

    shifts = tuple(each for name in shifts for each in (SHIFTS if name == "all" else [name]))
    selection = Selection(episodes, seed, shifts, suites, tasks, str(robotwin.resolve()) if robotwin else "")
    connect: Callable[[], Any]
    if server:
        connect, backend, precision = lambda: Client(server), "server", "auto"
    else:
        run = options.open_trained_run()
        policy = load_plugin("policies", "objdream").from_run(run, backend)
        connect, precision = lambda: nullcontext(policy), run.config.precision
    protocol = Protocol(world, seed, backend, precision, replan, delay, control)
    return evaluation.evaluate(WORLDS[world], selection, protocol, connect, options.folder, Hosting(**hosting))
