"""`objdream collect` and `objdream eval`."""

from pathlib import Path

import click

from objdream.core.cli import Options, Result, command

_world = click.argument("world", type=click.Choice(["tabletop"]), metavar="WORLD")
_seed = click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True, help="Picks the scenes."
)


@command("collect")
@_world
@click.argument("folder", type=Path, metavar="DIR")
@click.option("--episodes", type=click.IntRange(1), default=100, show_default=True, help="Demonstrations to record.")
@_seed
def collect(options: Options, world: str, folder: Path, episodes: int, seed: int) -> Result:
    """Record scripted demonstrations as a LeRobot dataset, with a boxes file.

    \b
    Example:
      objdream collect tabletop my_dataset --episodes 200
    """
    from objdream.sim.collection import collect_tabletop

    options.check_settings()
    return collect_tabletop(folder, episodes, seed)


@command("eval")
@_world
@click.option("--episodes", type=click.IntRange(1), default=50, show_default=True, help="Episodes to run.")
@_seed
@click.option("--backend", type=click.Choice(["torch", "onnx", "trt"]), default="torch", show_default=True)
@click.option("--server", metavar="URL", help="Evaluate a running server, in place of the run's policy.")
@click.option("--delay", type=click.IntRange(0), help="Execute asynchronously, with each chunk so many steps late.")
@click.option("--replan", type=click.IntRange(1), help="Actions to run from each chunk.  [default: half of it]")
@click.option(
    "--control",
    type=click.Choice(["blank-images", "wrong-instruction"]),
    help="Show the policy black pictures, or tell it to move another object. The score should collapse.",
)
def evaluate(
    options: Options,
    world: str,
    episodes: int,
    seed: int,
    backend: str,
    server: str | None,
    delay: int | None,
    replan: int | None,
    control: str | None,
) -> Result:
    """Measure closed-loop success, and write a report with videos.

    \b
    Examples:
      objdream eval tabletop --backend onnx --episodes 100
      objdream eval tabletop --server ws://127.0.0.1:8000 --delay 3
    """
    if replan and delay is not None:
        raise click.UsageError("give --replan or --delay, not both: asynchronous execution replans as chunks arrive")
    if server and (backend != "torch" or options.overrides()):
        raise click.UsageError("a server has its own back end and settings: give those to `objdream serve`")
    from objdream.client import Client
    from objdream.core.plugins import load_plugin
    from objdream.sim.evaluation import Protocol, evaluate_tabletop

    if server:
        with Client(server) as client:
            return evaluate_tabletop(
                client, options.folder, Protocol(episodes, seed, "server", "auto", replan, delay, control)
            )
    run = options.open_trained_run()
    policy = load_plugin("policies", "objdream").from_run(run, backend)
    return evaluate_tabletop(
        policy, run.folder, Protocol(episodes, seed, backend, run.config.precision, replan, delay, control)
    )
