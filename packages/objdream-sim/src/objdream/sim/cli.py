"""The commands `objdream collect` and `objdream eval`."""

import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from objdream.core.cli import PATH, Options, Result, command
from objdream.core.errors import ErrorCode, ObjDreamError, suggest
from objdream.core.plugins import load_plugin, plugin_names

# Simulators are named and not imported, because they run in worker processes, which may use another Python.
EXPERTS = {
    "tabletop": "objdream.sim.tabletop.expert:TabletopExpert",
    "libero": "objdream.sim.libero.expert:LiberoExpert",
    "metaworld": "objdream.sim.metaworld.expert:MetaWorldExpert",
}
BENCHMARKS = {
    "tabletop": "objdream.sim.tabletop.benchmark:TabletopBenchmark",
    "libero": "objdream.sim.libero.benchmark:Libero",
    "libero-plus": "objdream.sim.libero.plus:LiberoPlus",
    "metaworld": "objdream.sim.metaworld.benchmark:MetaWorld",
    "robotwin": "objdream.sim.robotwin:RoboTwin",
}
EPISODES = 100
METAWORLD_EPISODES = 50
GYMNASIUM_BENCHMARK = "objdream.sim.gym:RegisteredEnvBenchmark"
PLUGIN_BENCHMARK = "objdream.sim.environment:open_plugin"


def _simulator_options(function: Callable[..., Result]) -> Callable[..., Result]:
    """Adds the options that `collect` and `eval` have in common."""
    for option in (
        click.option(
            "--timeout",
            "timeout_s",
            type=click.FloatRange(0, 86_400, min_open=True),
            default=300,
            help="Stop with an error if a simulator gives no answer for this many seconds.",
        ),
        click.option(
            "--python",
            default=sys.executable,
            metavar="PATH",
            help="The Python of the virtual environment in which the simulator is installed.",
        ),
        click.option(
            "--workers",
            type=click.IntRange(1, 256),
            help="The number of simulators that run in parallel.  [default: one for each core, up to 8]",
        ),
        click.option(
            "--seed",
            type=click.IntRange(0, 2**32 - 1),
            default=0,
            show_default=True,
            help="The seed from which the scenes are drawn.",
        ),
    ):
        function = option(function)
    return function


@command("collect")
@click.argument("environment", type=click.Choice(list(EXPERTS)))
@click.argument("folder", type=PATH, metavar="DIR")
@click.option(
    "--episodes",
    type=click.IntRange(1, 10**6),
    help=f"The number of demonstrations.  [default: {EPISODES}, or {METAWORLD_EPISODES} for each Meta-World task]",
)
@click.option("--task", "tasks", multiple=True, metavar="NAME", help="Meta-World only. A task to record. Repeatable.")
@click.option("--absolute", is_flag=True, help="Tabletop only. Record target positions as actions, in place of moves.")
@click.option(
    "--pause",
    type=click.FloatRange(0, 60),
    default=0,
    help="Tabletop only. Stand still once in every demonstration, for this many seconds.",
)
@_simulator_options
def collect(
    options: Options,
    environment: str,
    folder: Path,
    episodes: int | None,
    tasks: tuple[str, ...],
    absolute: bool,
    pause: float,
    seed: int,
    **worker_options: Any,
) -> Result:
    """Record a scripted expert's demonstrations as a LeRobot dataset.

    The dataset includes a file of first-frame boxes for `objdream annotate --boxes`. If the command is interrupted, run
    it again to resume.

    \b
    Examples:
      objdream collect tabletop my_dataset --episodes 200
      objdream collect libero object_suite
      objdream collect metaworld mt50 --python .venv/metaworld/bin/python
    """
    if tasks and environment != "metaworld":
        raise click.UsageError("--task works only for metaworld: leave it out")
    if environment != "tabletop" and (absolute or pause):
        raise click.UsageError("--absolute and --pause work only for the tabletop: leave them out")
    from objdream.sim import collection
    from objdream.sim.environment import select
    from objdream.sim.metaworld.tasks import OBJECTS
    from objdream.sim.worker import WorkerOptions

    options.check_settings()
    expert_args: tuple[Any, ...] = (absolute, pause) if environment == "tabletop" else ()
    if environment == "metaworld":
        names = select("task", tasks, sorted(OBJECTS))
        per_task = episodes or METAWORLD_EPISODES
        expert_args = names, per_task
        episodes = per_task * len(names)
    return collection.collect(
        EXPERTS[environment], expert_args, folder, episodes or EPISODES, seed, WorkerOptions(**worker_options)
    )


def _benchmark_names() -> list[str]:
    return [*BENCHMARKS, *plugin_names("environments")]


def _complete_benchmark(context: click.Context, argument: click.Parameter, typed: str) -> list[str]:
    return [name for name in _benchmark_names() if name.startswith(typed)]


def _benchmark_factory(name: str, python: str) -> str:
    """Returns the `module:callable` with which a worker process creates the benchmark that has this name."""
    if name in BENCHMARKS:
        return BENCHMARKS[name]
    if name.startswith("gym:"):
        return GYMNASIUM_BENCHMARK
    # Only the worker can see the entry points of another Python.
    if python == sys.executable and name not in _benchmark_names():
        raise ObjDreamError(
            f"there is no benchmark {name!r}: {suggest(name, [*_benchmark_names(), 'gym:MODULE:ENV_ID'])}",
            ErrorCode.NOT_FOUND,
        )
    return PLUGIN_BENCHMARK


def _parse_env_args(context: click.Context, option: click.Parameter, assignments: tuple[str, ...]) -> dict[str, Any]:
    """Reads KEY=VALUE pairs. A value is JSON, or Python's True, False or None, or else plain text."""
    env_args = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.isidentifier():
            raise click.BadParameter(f"write KEY=VALUE, such as obs_type=pixels_agent_pos, and not {assignment!r}")
        try:
            env_args[key] = json.loads(text)
        except ValueError:
            env_args[key] = {"True": True, "False": False, "None": None}.get(text, text)
    return env_args


@command("eval")
@click.argument("benchmark", shell_complete=_complete_benchmark)
@click.option(
    "--episodes",
    type=click.IntRange(1, 10**5),
    help="The number of episodes for each shift and task.  [default: 50, or the benchmark's standard number]",
)
@click.option(
    "--shift",
    "shifts",
    multiple=True,
    metavar="NAME",
    help="A distribution shift: none, camera, robot, layout, language, light, background or noise, or all for the "
    "last seven. RoboTwin has easy and hard. Repeatable.",
)
@click.option("--suite", "suites", multiple=True, metavar="NAME", help="A suite, such as libero_object. Repeatable.")
@click.option(
    "--task", "tasks", multiple=True, metavar="NAME", help="A task's name, or its number in LIBERO. Repeatable."
)
@click.option(
    "--robotwin", type=click.Path(True, file_okay=False, path_type=Path), help="The folder of RoboTwin's checkout."
)
@click.option("--instruction", metavar="TEXT", help="The instruction to give the policy in a Gymnasium environment.")
@click.option(
    "--env-arg",
    "env_args",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_parse_env_args,
    help="A keyword argument with which a Gymnasium environment is made. Repeatable.",
)
@click.option(
    "--backend",
    type=click.Choice(["torch", "onnx", "trt"]),
    default="torch",
    show_default=True,
    help="The inference back end that runs the policy.",
)
@click.option("--server", metavar="URL", help="Evaluate a running server, in place of the run's policy.")
@click.option(
    "--delay", type=click.IntRange(0), help="Execute asynchronously. Each chunk arrives this many steps late."
)
@click.option(
    "--replan",
    type=click.IntRange(1),
    help="The number of actions to run from each chunk.  [default: the policy's replanning interval]",
)
@click.option(
    "--control",
    type=click.Choice(["blank-images", "wrong-instruction"]),
    help="Show the policy black images, or (tabletop only) name another object. The success rate should collapse.",
)
@_simulator_options
def evaluate(
    options: Options,
    benchmark: str,
    episodes: int | None,
    shifts: tuple[str, ...],
    suites: tuple[str, ...],
    tasks: tuple[str, ...],
    robotwin: Path | None,
    instruction: str | None,
    env_args: dict[str, Any],
    backend: str,
    server: str | None,
    delay: int | None,
    replan: int | None,
    control: str | None,
    seed: int,
    **worker_options: Any,
) -> Result:
    """Measure the closed-loop success rate, and write a report with videos.

    BENCHMARK is tabletop, libero, libero-plus, metaworld or robotwin, or gym:MODULE:ENV_ID for a Gymnasium environment,
    or a name in the entry-point group objdream.environments. If the command is interrupted, run it again to resume.

    \b
    Examples:
      objdream eval tabletop --shift none --shift all --backend onnx
      objdream eval libero --suite libero_object --episodes 10
      objdream eval libero-plus --python plus/bin/python --server ws://127.0.0.1:8000
      objdream eval gym:my_package:Stack-v0 --instruction "stack the cubes" --env-arg obs_type=pixels_agent_pos
    """
    factory = _benchmark_factory(benchmark, worker_options["python"])
    if replan and delay is not None:
        raise click.UsageError("give --replan or --delay, not both: asynchronous execution replans as chunks arrive")
    if server and (backend != "torch" or options.overrides()):
        raise click.UsageError(
            "a server has its own back end and settings: give --backend and --set to `objdream serve`"
        )
    if (benchmark == "robotwin") != bool(robotwin):
        raise click.UsageError("--robotwin names RoboTwin's checkout: give it for that benchmark, and for no other")
    if benchmark in BENCHMARKS.keys() - {"metaworld"} and (instruction is not None or env_args):
        raise click.UsageError(f"--instruction and --env-arg are for Gymnasium environments, and not for {benchmark}")
    from objdream.client import Client
    from objdream.sim import evaluation
    from objdream.sim.environment import SHIFTS, Selection
    from objdream.sim.episode import EvalSettings
    from objdream.sim.worker import WorkerOptions

    selection = Selection(
        episodes=episodes,
        seed=seed,
        shifts=tuple(shift for name in shifts for shift in (SHIFTS if name == "all" else [name])),
        suites=suites,
        tasks=tasks,
        folder=str(robotwin.resolve()) if robotwin else "",
        benchmark=benchmark,
        instruction=instruction,
        env_args=env_args,
    )
    if server:
        policy = None
        backend = "server"
        precision = "auto"
    else:
        run = options.open_trained_run()
        policy = load_plugin("policies", "objdream").from_run(run, backend)
        precision = run.config.precision

    def connect() -> Any:
        return Client(server) if server else nullcontext(policy)

    settings = EvalSettings(benchmark, seed, backend, precision, replan, delay, control)
    return evaluation.evaluate(factory, selection, settings, connect, options.folder, WorkerOptions(**worker_options))
