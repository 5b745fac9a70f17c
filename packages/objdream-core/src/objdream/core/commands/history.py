"""The commands `objdream rollback` and `objdream fork`."""

from pathlib import Path

import click

from objdream.core.cli import PATH, Options, Result, command
from objdream.core.errors import ObjDreamError


@command("rollback")
@click.argument("number", type=click.IntRange(1), required=False)
def rollback(options: Options, number: int | None) -> Result:
    """Restore an earlier policy, with its settings, exports and scores.

    NUMBER selects a policy from the run's history, which `objdream inspect RUN` lists. Without NUMBER, the policy
    that the last training replaced is restored. The current policy is kept in the history.

    \b
    Examples:
      objdream rollback
      objdream rollback 2
    """
    from objdream.core.storage.history import roll_back

    if options.overrides():
        raise ObjDreamError(
            "rollback restores the settings that the policy was trained with: remove --set and --config"
        )
    run = options.open_run()
    with run.locked():
        restored, kept = roll_back(run, number)
    return {"restored": restored, "replaced_policy_kept_as": kept}


@command("fork")
@click.argument("folder", type=PATH, metavar="NEW_RUN")
def fork(options: Options, folder: Path) -> Result:
    """Copy a run to the folder NEW_RUN, to try other settings there.

    The new run gets the annotations, caches and policy of the run that --run names. Later changes to one of the two
    runs do not affect the other.

    \b
    Examples:
      objdream fork lower_rate --set stage2.learning_rate=0.001 && objdream train --run lower_rate
    """
    from objdream.core.storage import history

    run = options.open_run()
    if any(folder.resolve().is_relative_to(dataset) for dataset in run.datasets):
        raise ObjDreamError(f"{folder} is inside the dataset, and ObjDream never writes there: choose another folder")
    return {"run": history.fork(run, folder.expanduser()).folder}
