"""`objdream replay`."""

from pathlib import Path

import click

from objdream.core.cli import Options, Result, command


@command("replay")
@click.argument("dataset", type=click.Path(path_type=Path), required=False)
@click.option("--episodes", type=click.IntRange(1), default=50, show_default=True, help="The most to replay.")
def replay(options: Options, dataset: Path | None, episodes: int) -> Result:
    """Measure open-loop action error and the dynamics module's forecasts, on the held-out episodes.

    DATASET replays other episodes. Their forecasts are scored if it is a run folder that has annotated them.

    \b
    Examples:
      objdream replay
      objdream replay new_recordings
    """
    run = options.open_trained_run()
    from objdream.vla.replay.analysis import analyse

    return analyse(run, dataset, episodes)
