"""`objdream inspect`."""

from pathlib import Path

import click

from objdream.core.cli import Options, Result, command


@command("inspect")
@click.argument("path", type=click.Path(exists=True, path_type=Path))
def inspect(options: Options, path: Path) -> Result:
    """Describe a dataset, a run folder or an artifact.

    \b
    Examples:
      objdream inspect my_dataset
      objdream inspect run/policy.safetensors
    """
    from objdream.core.describe import describe

    return describe(path, options.check_settings().data)
