"""Finding, before any long work, what would otherwise stop the last stage after the first has run for hours."""

from collections.abc import Sequence

from objdream.core.data.checks import check_dataset
from objdream.core.errors import ObjDreamError
from objdream.core.storage.layout import HISTORY
from objdream.core.train.logger import require_loggers
from objdream.core.train.stage import Stage
from objdream.core.utils.files import require_room
from objdream.core.utils.progress import say


def check_inputs(stages: Sequence[Stage]) -> None:
    """Checks the loggers, the videos, and that each stage fits into memory."""
    first = stages[0]
    require_loggers(first.config)
    for index, why in check_dataset(first.dataset, pictures=False).faults.items():
        if index not in first.dataset.faults:
            raise ObjDreamError(f"{why}, or run `objdream annotate` to go on without it")
    for stage in stages:
        plan = stage.plan
        size = stage.distributed.world_size
        length = f"{stage.hours:.3g} hours" if stage.hours else f"{stage.steps} steps"
        memory = plan.memory(stage.footprint(), size, stage.dtype) / 1e9
        lora = f"LoRA of rank {rank}, " if (rank := getattr(stage.schedule, "lora_rank", 0)) else ""
        ways = f"{lora}{plan.describe(size)}; about {memory:.1f} GB"
        say(f"Stage {stage.number}: {length} of {stage.batch_size} samples; {ways}.")
        if stage.rate_scale < 1:
            say(f"  The learning rates are scaled by {stage.rate_scale:.2f}, for a stage of this length.")
        for line in stage.describe_choices():
            say(f"  {line}")


def check_disk(stages: Sequence[Stage]) -> None:
    first = stages[0]
    sizes = []
    cache = 0.0
    for stage in stages:
        footprint = stage.footprint()
        checkpoint = footprint.trained * (4 + 4 * stage.schedule.averaging + stage.plan.optimiser_bits / 4)
        best = footprint.trained * 4 * (stage.number > 1 and bool(stage.data.record.held_out))
        sizes += [checkpoint, best, footprint.artifact_bytes]
        if stage.decision.action == "resume" and not stage.run.artifact(stage.number).exists():
            cache -= checkpoint + best  # these are on the disk already, and will be replaced
        missing = (files.missing_frames() / max(1, sum(files.frames.values())) for files in stage.cache_files())
        cache += footprint.cache_bytes * max(missing, default=0)
        if (stride := getattr(stage.schedule, "frame_stride", 1)) > 1:
            say(f"Stage {stage.number} is too short to use all frames, so it caches and trains on one in {stride}.")
    needed = cache + sum(sizes) + max(sizes)  # the largest file is written beside its older self
    advice = "make room, or lower data.cache_gb or stage2.augmentations, or set stage2.lora_rank=32"
    if (history := first.run.folder / HISTORY).exists():
        advice += f", or delete earlier policies from {history}"
    if first.distributed.is_main:
        require_room(first.run.folder, needed, advice)
    held_out = len(first.data.record.held_out)
    say(f"{held_out} of {len(first.dataset)} episodes are held out. Disk: {needed / 1e9:.1f} GB more.")
