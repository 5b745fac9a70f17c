"""`objdream replay` and `objdream save`."""

from pathlib import Path

import click

from objdream.core.cli import PATH, Options, Result, command


@command("replay")
@click.argument("dataset", type=PATH, required=False)
@click.option("--episodes", type=click.IntRange(1), default=50, show_default=True, help="The most to replay.")
def replay(options: Options, dataset: Path | None, episodes: int) -> Result:
    """Say go or no-go for a trial on the robot, from how well the policy predicts the held-out episodes.

    It writes a page with the reasons, the error against simple baselines, plots of each joint, the jitter, what the
    policy ignores, and the dynamics module's forecasts. Open-loop error does not prove success on a robot.

    DATASET replays other episodes. Their forecasts are scored if it is a run folder that has annotated them.

    \b
    Examples:
      objdream replay
      objdream replay new_recordings
    """
    run = options.open_trained_run()
    from objdream.vla.replay.analysis import analyse

    return analyse(run, dataset, episodes)


@command("save")
@click.argument("folder", type=PATH, metavar="DIR")
@click.option("--with-observations", is_flag=True, help="Add 16 training frames, on which quantising is checked.")
def save(options: Options, folder: Path, with_observations: bool) -> Result:
    """Save the policy alone, with a model card, to copy to a robot or upload to Hugging Face.

    \b
    Examples:
      objdream save for_the_robot
      objdream save shared && hf upload OWNER/NAME shared
    """
    run = options.open_trained_run()
    from objdream.vla.storage.saving import save_policy

    return {"folder": folder, "files": save_policy(run, folder, with_observations)}
