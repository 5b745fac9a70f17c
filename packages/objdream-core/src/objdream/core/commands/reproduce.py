"""`objdream reproduce`."""

from pathlib import Path

import click

from objdream.core.cli import PATH, Options, Result, command


@command("reproduce")
@click.argument("table", type=click.Choice(["libero", "robotwin", "ablations"]))
@click.argument("datasets", type=PATH, nargs=-1, metavar="[DATASET]...")
@click.option("--plan", is_flag=True, help="Only list the data, the cost, the choices made and the paper's scores.")
@click.option("--tabletop", is_flag=True, help="Run the ablations on the tabletop, which needs no data and no GPU.")
@click.option(
    "--row", "rows", multiple=True, metavar="NAME", help="Only this ablation, as --plan names it. Repeatable."
)
@click.option("--boxes", type=PATH, metavar="FILE", help="First-frame objects, for `annotate`.")
@click.option("--gpus", type=click.IntRange(1), default=1, show_default=True, help="Of this machine, to train on.")
@click.option("--episodes", type=click.IntRange(1), help="For `eval`, in place of each protocol's number.")
@click.option("--python", metavar="PATH", help="Of LIBERO's or RoboTwin's environment, if that is not this one.")
@click.option("--plus-python", metavar="PATH", help="Of LIBERO-Plus's environment. Without it, that is not scored.")
@click.option("--robotwin", type=click.Path(True, file_okay=False, path_type=Path), help="RoboTwin's checkout.")
def reproduce(options: Options, table: str, plan: bool, tabletop: bool, **rest: object) -> Result:
    """Train and score one of the paper's tables. Run again, it resumes.

    \b
    Examples:
      objdream reproduce libero --plan
      objdream reproduce libero libero_spatial libero_object libero_goal libero_10 --gpus 8
      objdream reproduce ablations --tabletop
    """
    if tabletop and table != "ablations":
        raise click.UsageError("--tabletop is for the ablations")
    from objdream.core.commands.paper_tables import TABLES
    from objdream.core.commands.reproduction import Reproduction

    reproduction = Reproduction(TABLES["tabletop" if tabletop else table], options, **rest)  # type: ignore[arg-type]
    return reproduction.plan() if plan else reproduction.run()
