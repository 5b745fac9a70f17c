"""`objdream train`."""

from pathlib import Path

import click

from objdream.core.cli import PATH, Options, Result, command
from objdream.core.errors import ObjDreamError
from objdream.core.hub import locate_policy
from objdream.core.plugins import load_plugin

TIME_SHARES = {1: 0.2, 2: 0.7, 3: 0.1}


@command("train")
@click.option("--stage", type=click.Choice(["1", "2", "3", "all"]), default="all", show_default=True)
@click.option("--steps", type=click.IntRange(1), help="Steps in each stage, counting those already done.")
@click.option("--hours", type=click.FloatRange(0, min_open=True), help="Time for all the stages together.")
@click.option(
    "--from", "origin", type=PATH, metavar="RUN", help="Start from this run or Hugging Face id, of any robot."
)
@click.option("--restart", is_flag=True, help="Start over, and replace what these stages have trained.")
def train(
    options: Options, stage: str, steps: int | None, hours: float | None, origin: Path | None, restart: bool
) -> Result:
    """Train the encoder (1), the policy (2), then its expert (3). Run again, it resumes.

    \b
    Examples:
      objdream train
      objdream train --stage 2 --steps 20000 --set components.routing=false
      objdream train --hours 8 --from other_run
      torchrun --nproc-per-node 8 --no-python objdream train --config libero
    """
    if steps and hours:
        raise ObjDreamError("give --steps or --hours, not both")
    run = options.open_run()
    numbers = list(TIME_SHARES) if stage == "all" else [int(stage)]
    kinds = {number: load_plugin("stages", str(number)) for number in numbers}  # their packages bring torch
    from objdream.core.nn.stages import train_stages
    from objdream.core.nn.team import working_on
    from objdream.core.progress import say

    if stage == "all" and not run.config.components.object_interface:
        say("Stage 1 is left out: without the object interface there is no encoder.")
        numbers.remove(1)
    if steps or hours:
        for number in numbers:
            share = TIME_SHARES[number] / sum(TIME_SHARES[each] for each in numbers)
            length = {"hours": hours * share} if hours else {"steps": steps, "hours": None}
            run = run.with_settings({f"stage{number}": length})
    if origin:
        run = run.with_settings({"training.start_from": str(locate_policy(origin).expanduser().resolve())})
    with working_on(run) as team:
        return train_stages([kinds[number](run, team, restart) for number in numbers])
