"""Checks before any long work, so that the last stage does not fail after the first has run for hours."""

from collections.abc import Sequence

from objdream.core.data.checks import check_dataset
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.storage.layout import HISTORY
from objdream.core.train.logger import require_loggers
from objdream.core.train.memory_planning import plan_memory
from objdream.core.train.stage import Stage
from objdream.core.utils.files import require_room
from objdream.core.utils.progress import say


def check_inputs(stages: Sequence[Stage]) -> None:
    """Checks that the loggers are installed, the videos are readable and each stage fits in memory.

    It also prints each stage's length, batch size, memory plan and chosen defaults.
    """
    first = stages[0]
    require_loggers(first.config)
    for index, fault in check_dataset(first.dataset, pictures=False).faults.items():
        if index not in first.dataset.faults:
            raise ObjDreamError(f"{fault}, or run `objdream annotate` to go on without it", ErrorCode.INVALID_DATASET)
    for stage in stages:
        plan = plan_memory(stage)
        schedule = stage.schedule
        world_size = stage.distributed.world_size
        length = f"{schedule.hours:.3g} hours" if schedule.hours else f"{schedule.steps} steps"
        gigabytes = plan.memory(stage.footprint(), world_size, stage.dtype, stage.settings.averaging) / 1e9
        rank = getattr(stage.settings, "lora_rank", 0)
        method = f"LoRA of rank {rank}, {plan.describe(world_size)}" if rank else plan.describe(world_size)
        say(f"Stage {stage.number}: {length} of {schedule.batch_size} samples; {method}; about {gigabytes:.1f} GB.")
        if schedule.rate_scale < 1:
            say(f"  The learning rates are scaled by {schedule.rate_scale:.2f}, for a stage of this length.")
        for line in stage.describe_choices():
            say(f"  {line}")


def check_disk(stages: Sequence[Stage]) -> None:
    """Checks that the disk has room for the caches, checkpoints and results, and prints how much they need."""
    first = stages[0]
    needed = 0.0
    largest_file = 0.0
    for stage in stages:
        footprint = stage.footprint()
        optimiser_bytes = plan_memory(stage).optimiser_bits / 4
        checkpoint = footprint.trained * (4 + 4 * stage.settings.averaging + optimiser_bytes)
        best_weights = 4 * footprint.trained if stage.number > 1 and stage.data.record.held_out else 0
        largest_file = max(largest_file, checkpoint, footprint.artifact_bytes)
        needed += footprint.artifact_bytes
        # An unfinished stage has these two files already, and only replaces them.
        if stage.decision.action != "resume" or stage.run.artifact(stage.number).exists():
            needed += checkpoint + best_weights
        missing = (files.missing_frames() / max(1, sum(files.frames.values())) for files in stage.cache_files())
        needed += footprint.cache_bytes * max(missing, default=0)
        if (stride := getattr(stage.settings, "frame_stride", 1)) > 1:
            say(f"Stage {stage.number} caches and trains on one frame in {stride} (stage{stage.number}.frame_stride).")
    needed += largest_file  # A file is written beside its older version before it replaces that.
    advice = "make room, or lower data.cache_gb or stage2.augmentations, or set stage2.lora_rank=32"
    if (history := first.run.folder / HISTORY).exists():
        advice += f", or delete earlier policies from {history}"
    if first.distributed.is_main:
        require_room(first.run.folder, needed, advice)
    held_out = len(first.data.record.held_out)
    say(f"{held_out} of {len(first.dataset)} episodes are held out. Training needs {needed / 1e9:.1f} GB more of disk.")
