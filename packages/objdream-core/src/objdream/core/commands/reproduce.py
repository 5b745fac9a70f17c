"""The command `objdream reproduce`."""

from pathlib import Path

import click

from objdream.core.cli import PATH, Options, Result, command


@command("reproduce")
@click.argument("table", type=click.Choice(["libero", "robotwin", "ablations"]))
@click.argument("datasets", type=PATH, nargs=-1, metavar="[DATASET]...")
@click.option(
    "--plan", is_flag=True, help="Only list the data, the cost, the paper's scores and the settings it omits."
)
@click.option("--tabletop", is_flag=True, help="Run the ablations on the tabletop, which needs no data and no GPU.")
@click.option(
    "--row",
    "rows",
    multiple=True,
    metavar="NAME",
    help="Train and score only this row, as --plan names it. This option can be repeated.",
)
@click.option("--boxes", type=PATH, metavar="FILE", help="A file of object boxes to pass to `objdream annotate`.")
@click.option(
    "--gpus",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help="The number of this machine's GPUs to train on.",
)
@click.option(
    "--episodes",
    type=click.IntRange(1),
    help="The --episodes to pass to `objdream eval`, in place of the protocol's number.",
)
@click.option(
    "--python", metavar="PATH", help="The Python interpreter that has LIBERO or RoboTwin, if ObjDream's does not."
)
@click.option(
    "--plus-python",
    metavar="PATH",
    help="The Python interpreter that has LIBERO-Plus. Without this option, LIBERO-Plus is skipped.",
)
@click.option(
    "--robotwin", type=click.Path(True, file_okay=False, path_type=Path), help="The folder of the RoboTwin repository."
)
def reproduce(options: Options, table: str, plan: bool, tabletop: bool, **rest: object) -> Result:
    """Train and score the policies of one of the paper's tables.

    If the command is interrupted, run it again to resume.

    \b
    Examples:
      objdream reproduce libero --plan
      objdream reproduce libero libero_spatial libero_object libero_goal libero_10 --gpus 8
      objdream reproduce ablations --tabletop
    """
    if tabletop and table != "ablations":
        raise click.UsageError("--tabletop can only be used with the table `ablations`")
    from objdream.core.commands.paper_tables import TABLES
    from objdream.core.commands.reproduction import Reproduction

    reproduction = Reproduction(TABLES["tabletop" if tabletop else table], options, **rest)  # type: ignore[arg-type]
    return reproduction.plan() if plan else reproduction.run()
