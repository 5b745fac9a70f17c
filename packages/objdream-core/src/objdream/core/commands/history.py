"""`objdream rollback` and `objdream fork`."""

from pathlib import Path

import click

from objdream.core.cli import PATH, Options, Result, command
from objdream.core.errors import ObjDreamError


@command("rollback")
@click.argument("number", type=click.IntRange(1), required=False)
def rollback(options: Options, number: int | None) -> Result:
    """Bring back the policy that the last training replaced, with its settings, exports and scores.

    NUMBER names any policy in the run's history, which `objdream inspect` lists. The present one is kept there too.

    \b
    Examples:
      objdream rollback
      objdream rollback 2
    """
    from objdream.core.storage.history import roll_back

    if options.overrides():
        raise ObjDreamError("a policy comes back with its own settings: leave --set and --config out")
    run = options.open_run()
    with run.locked():
        restored, kept = roll_back(run, number)
    return {"restored": restored, "replaced_policy_kept_as": kept}


@command("fork")
@click.argument("folder", type=PATH, metavar="NEW_RUN")
def fork(options: Options, folder: Path) -> Result:
    """Make a new run with this one's annotations, caches and policy, in which to try other settings.

    \b
    Examples:
      objdream fork lower_rate --set stage2.learning_rate=0.001 && objdream train --run lower_rate
    """
    from objdream.core.storage import history

    run = options.open_run()
    if any(folder.resolve().is_relative_to(dataset) for dataset in run.datasets):
        raise ObjDreamError(f"{folder} is inside the dataset, where nothing is written: choose another folder")
    return {"run": history.fork(run, folder.expanduser()).folder}
