"""`objdream train`."""

import time
from pathlib import Path

import click

from objdream.core.cli import PATH, PRESETS, Options, Result, command
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.plugins import load_plugin
from objdream.core.utils.hub import locate_policy


@command("train")
@click.option(
    "--stage", type=click.Choice(["1", "2", "3", "all"]), default="all", show_default=True, help="The stage to train."
)
@click.option("--steps", type=click.IntRange(1), help="The number of steps in each stage, those already done included.")
@click.option("--hours", type=click.FloatRange(0, min_open=True), help="The time limit for all the stages together.")
@click.option("--preset", type=click.Choice(PRESETS), help="The size of the models.  [default: the largest that fits]")
@click.option(
    "--from", "source", type=PATH, metavar="RUN", help="Start from the weights of this run or Hugging Face id."
)
@click.option("--restart", is_flag=True, help="Train the stages again from the start.")
@click.option("--discard", is_flag=True, help="Train nothing, and drop an unfinished new policy and its settings.")
def train(
    options: Options,
    stage: str,
    steps: int | None,
    hours: float | None,
    preset: str | None,
    source: Path | None,
    restart: bool,
    discard: bool,
) -> Result:
    """Train the encoder (stage 1), the policy (2), then its action expert (3).

    A second `train` resumes an interrupted training, fine-tunes the policy on new episodes, or trains again the
    stages that a changed setting affects. The current policy stays in use until the new one is finished.

    \b
    Examples:
      objdream train
      objdream train --stage 2 --steps 20000 --set components.routing=false
      objdream train --hours 8 --from other_run
      torchrun --nproc-per-node 8 --no-python objdream train --config libero
    """
    started = time.time()
    if steps and hours:
        raise ObjDreamError("give --steps or --hours, not both", ErrorCode.INVALID_SETTING)
    if discard:
        if steps or hours or preset or source or restart or options.overrides():
            raise ObjDreamError("--discard trains nothing, and so takes no other option than --run")
        return _discard(options)
    run = options.open_run(preset)
    numbers = [1, 2, 3] if stage == "all" else [int(stage)]
    for number in numbers:
        load_plugin("stages", str(number))  # If its package is missing, this names it before torch is imported.
    from objdream.core.config.provenance import LENGTHS
    from objdream.core.runtime.distributed import distributed_context
    from objdream.core.storage.run import Run
    from objdream.core.train.decisions import TrainRequest
    from objdream.core.train.session import TrainingSession
    from objdream.core.train.settings import with_machines_preset, with_model_of
    from objdream.core.utils.progress import say

    if not source and run.config.training.start_from and not run.has_begun:
        source = Path(run.config.training.start_from)
    origin = Run.open(locate_policy(source).expanduser().resolve()) if source else None
    if origin is None:
        run = with_machines_preset(run)
    elif origin.folder != run.folder.resolve():
        run = with_model_of(run, origin).with_choices({"training.start_from": str(origin.folder)})
    if stage == "all" and not run.config.components.object_interface:
        say("Stage 1 is left out: without the object interface there is no encoder.")
        numbers.remove(1)
    if steps:
        run = run.with_choices({f"stage{number}": {"steps": steps, "hours": None} for number in numbers})
    given = options.overrides()
    with_length = [n for n in numbers if steps or hours or given.get(f"stage{n}", {}).keys() & set(LENGTHS)]
    with distributed_context(run) as distributed:
        request = TrainRequest(numbers, restart, origin, hours, with_length, distributed.gather(started)[0])
        return TrainingSession(run, request, distributed).train()


def _discard(options: Options) -> Result:
    from objdream.core.storage.history import discard_next

    run = options.open_run()
    with run.locked():
        had_next = run.latest.is_next
        discard_next(run)
    return {"discarded": had_next}
