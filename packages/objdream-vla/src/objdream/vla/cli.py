"""The commands `objdream replay` and `objdream save`."""

from pathlib import Path

import click

from objdream.core.cli import PATH, Options, Result, command


@command("replay")
@click.argument("dataset", type=PATH, required=False)
@click.option(
    "--episodes",
    type=click.IntRange(1),
    default=50,
    show_default=True,
    help="The largest number of episodes to replay.",
)
def replay(options: Options, dataset: Path | None, episodes: int) -> Result:
    """Judge whether the policy is ready for a trial on the robot, by replaying the held-out episodes.

    The verdict is go or no-go. The command writes a page with the reasons, the action error beside simple baselines,
    plots of each joint, the jitter, the inputs that the policy ignores, and the dynamics module's forecasts. A low
    open-loop error does not prove success on a robot.

    Give DATASET to replay other episodes. Forecasts are then scored only if DATASET is a run folder in which those
    episodes are annotated, or is the dataset of this run.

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
@click.option(
    "--with-observations", is_flag=True, help="Include 16 training frames of each camera, which quantisation needs."
)
def save(options: Options, folder: Path, with_observations: bool) -> Result:
    """Save the policy without the rest of the run, to copy to a robot or upload to Hugging Face.

    DIR must be a new or empty folder. A model card is written there too.

    \b
    Examples:
      objdream save for_the_robot
      objdream save shared && hf upload OWNER/NAME shared
    """
    run = options.open_trained_run()
    from objdream.vla.storage.saving import save_policy

    return {"folder": folder, "files": save_policy(run, folder, with_observations)}
