"""The command `objdream inspect`."""

from pathlib import Path

import click

from objdream.core.cli import PATH, Options, Result, command


@command("inspect")
@click.argument("paths", type=PATH, nargs=-1, required=True, metavar="PATH...")
@click.option(
    "--sheet",
    type=PATH,
    metavar="FILE",
    help="The image file for a grid of sample frames from the dataset.  [default: a temporary file]",
)
def inspect(options: Options, paths: tuple[Path, ...], sheet: Path | None) -> Result:
    """Describe and check datasets, runs or artifacts.

    PATH is a dataset, a run folder or a .safetensors file from a run. Several datasets are described together as one.
    Several run folders are compared by their settings, data and scores.

    \b
    Examples:
      objdream inspect my_dataset
      objdream inspect libero_object/ --sheet sheet.jpg
      objdream inspect run/policy.safetensors
      objdream inspect ./run ./run/history/1
    """
    from objdream.core.commands.descriptions import describe

    if sheet and sheet.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        raise click.UsageError(f"--sheet must name a .jpg or .png file, but it is {sheet}")
    return describe(paths, options.check_settings().data, sheet)
