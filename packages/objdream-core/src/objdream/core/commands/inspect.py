"""`objdream inspect`."""

from pathlib import Path

import click

from objdream.core.cli import PATH, Options, Result, command


@command("inspect")
@click.argument("paths", type=PATH, nargs=-1, required=True, metavar="PATH...")
@click.option(
    "--sheet", type=PATH, metavar="FILE", help="Where to draw the contact sheet.  [default: a temporary file]"
)
def inspect(options: Options, paths: tuple[Path, ...], sheet: Path | None) -> Result:
    """Describe and check datasets, a run folder or an artifact, or compare the settings, data and scores of runs.

    \b
    Examples:
      objdream inspect my_dataset
      objdream inspect libero_object/ --sheet sheet.jpg
      objdream inspect run/policy.safetensors
      objdream inspect run run/history/1
    """
    from objdream.core.commands.descriptions import describe

    if sheet and sheet.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        raise click.UsageError(f"--sheet must name a .jpg or .png file, and is {sheet}")
    return describe(paths, options.check_settings().data, sheet)
