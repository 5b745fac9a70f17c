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
@click.option("--replan", type=click.IntRange(1), help="Actions to run from each chunk.  [default: half of it]")
@click.option(
    "--control",
    type=click.Choice(["blank-images", "wrong-instruction"]),
    help="Show the policy black pictures, or tell it to move another object. The score should collapse.",
)
def evaluate(
    options: Options, world: str, episodes: int, seed: int, backend: str, replan: int | None, control: str | None
) -> Result:
    """Measure closed-loop success, and write a report with videos.

    \b
    Example:
      objdream eval tabletop --backend onnx --episodes 100
    """
    from objdream.sim.evaluation import Protocol, evaluate_tabletop

    return evaluate_tabletop(options.open_trained_run(), Protocol(episodes, seed, backend, replan, control))
