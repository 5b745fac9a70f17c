"""Training a run's stages in turn: what is left to do, whether it can be done here, and storing the results."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from objdream.core.artifacts import Header, read_header, read_tensors, save_artifact
from objdream.core.data.checks import checked
from objdream.core.errors import ObjDreamError
from objdream.core.nn.best import best_path
from objdream.core.nn.checkpoint import gathered
from objdream.core.nn.loop import Tally, Trainer
from objdream.core.nn.monitor import require_loggers
from objdream.core.nn.plan import require_disk
from objdream.core.nn.stage import Stage
from objdream.core.progress import say
from objdream.core.run import STAGE_KINDS


def train_stages(stages: list[Stage]) -> dict[str, dict[str, Any]]:
    """Each to the end of its schedule, from where it was left. It empties `stages`, so that each frees its memory.

    Of several, one that a later one has started from counts as finished, whatever its schedule.
    """
    results, keep_if_used, is_checked = {}, len(stages) > 1, False
    while stages:
        stage = stages.pop(0)
        tally, is_finished = _progress(stage, keep_if_used)
        if is_finished:
            say(f"Stage {stage.number} is already trained. `--stage {stage.number}` with more --steps goes on.")
        else:
            if not is_checked:
                preflight([stage, *stages])
            is_checked = True
            _train(stage, tally)
        if stage.team.leads:
            stage.finish()
        stage.team.wait()
        results[f"stage{stage.number}"] = vars(tally) | {"artifact": stage.run.artifact(stage.number)}
        del stage
        gc.collect()
    return results


def preflight(stages: Sequence[Stage]) -> None:
    """Find now what would otherwise stop the last stage after the first has run for hours."""
    first, run = stages[0], stages[0].run
    require_loggers(first.config)
    for index, why in checked(first.dataset, pictures=False).faults.items():
        if index not in first.dataset.faults:
            raise ObjDreamError(f"{why}, or run `objdream annotate` to go on without it")
    footprints = [stage.footprint() for stage in stages]
    stored = dict[Path, float]()
    for stage, footprint in zip(stages, footprints, strict=True):
        plan, size = stage.plan, stage.team.size
        length = f"{stage.schedule.hours:.3g} hours" if stage.schedule.hours else f"{stage.steps} steps"
        memory = plan.memory(footprint, size, stage.dtype) / 1e9
        lora = f"LoRA of rank {rank}, " if (rank := getattr(stage.schedule, "lora_rank", 0)) else ""
        ways = f"{lora}{plan.describe(size)}; about {memory:.1f} GB"
        say(f"Stage {stage.number}: {length} of {stage.batch_size} samples; {ways}.")
        if stage.rate_scale < 1:
            say(f"  The learning rates are scaled by {stage.rate_scale:.2f}, for a stage of this length.")
        for line in stage.describe_choices():
            say(f"  {line}")
        stored[run.checkpoint(stage.number)] = footprint.trained * (
            4 + 4 * stage.schedule.averaging + plan.optimiser_bits / 4
        )
        stored[best_path(run, stage.number)] = footprint.trained * 4 * (stage.number > 1 and bool(stage.held_out))
        stored[run.artifact(stage.number)] = footprint.artifact_bytes
    advice = "make room, or lower data.cache_gb or stage2.augmentations, or set stage2.lora_rank=32"
    if first.team.leads:
        # Stage 3 shares stage 2's cache.
        cache = sum(
            own.cache_bytes for stage, own in zip(stages, footprints, strict=True) if stage.number < 3 or stage is first
        )
        needed = require_disk(run.folder, stored | {run.folder / "cache": cache}, max(stored.values()), advice)
        say(f"{len(first.held_out)} of {len(first.dataset)} episodes are held out. Disk: {needed / 1e9:.1f} GB more.")


def _progress(stage: Stage, keep_if_used: bool) -> tuple[Tally, bool]:
    """How far the stage has come, and whether that is far enough."""
    run, number, parents = stage.run, stage.number, stage.parents()
    artifact = run.artifact(number)
    for path, header in stage.stored():
        if difference := stage.difference(header, number, parents):
            raise ObjDreamError(
                f"stage {number} was trained with {difference}: "
                "add --restart to train it again from the start, or use a new --run folder"
            )
        tally = Tally(**header.info["training"])
        if artifact.exists() and read_header(artifact).info["training"] == header.info["training"]:
            if tally.share(stage) >= 1 or (keep_if_used and run.is_used(number)):
                return tally, True
            if path == artifact:
                raise ObjDreamError(f"stage {number} has no checkpoint to go on from: add --restart")
        return tally, False
    return Tally(), False


def _train(stage: Stage, tally: Tally) -> None:
    try:
        Trainer(stage, tally).train()
    except torch.OutOfMemoryError as error:
        setting = f"stage{stage.number}.{'micro_batch' if stage.number > 1 else 'batch_size'}"
        raise ObjDreamError(
            f"the GPU is out of memory: free it of other programs, or set {setting} below {stage.plan.micro_batch}"
        ) from error
    weights = gathered(stage.model.state_dict(), stage.team)
    if stage.team.leads:
        if tally.kept_step is not None:
            say(
                f"Stage {stage.number} keeps the weights of step {tally.kept_step}, which did best on held-out actions."
            )
            weights |= read_tensors(best_path(stage.run, stage.number), "pt")
        info = {"training": vars(tally), **stage.info()}
        header = Header(kind=STAGE_KINDS[stage.number], config=stage.config, parents=stage.parents(), info=info)
        save_artifact(stage.run.artifact(stage.number), header, stage.final_weights(weights))
