"""Estimating how long the stages will take, and keeping them within their hours."""

import gc
import platform
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.train.journal import StageSpeed
from objdream.core.train.loop import Trainer
from objdream.core.train.memory_planning import explain_out_of_memory
from objdream.core.train.stage import Stage
from objdream.core.train.state import TrainState
from objdream.core.train.validation import expected_validations, validation_batches
from objdream.core.utils.files import digest, remove
from objdream.core.utils.progress import format_duration, say, silence

# A training with fewer steps, and fewer frames to cache, takes hardly longer than timing it would.
SHORT_STEPS = 100
SHORT_FRAMES = 2000

WARM_UP_STEPS = 2
FEWEST_TIMED_STEPS = 4
MOST_TIMED_STEPS = 12
TIMED_S = 1.5

LEAST_FRACTION_FOR_STEPS = 0.1  # of the time limit
MOST_FRACTION_FOR_CACHING = 0.5  # of a stage's time limit


class TimeEstimate(NamedTuple):
    """The seconds that a stage still needs for each of its parts."""

    loading_s: float
    caching_s: float
    steps_s: float
    finishing_s: float  # the last validation and checkpoint

    @property
    def seconds(self) -> float:
        return sum(self)

    @property
    def overhead_s(self) -> float:
        return self.seconds - self.steps_s


def is_worth_timing(stages: Sequence[Stage]) -> bool:
    """Says whether to time the stages before training.

    That is so if one has a time limit, over `SHORT_STEPS` steps remain in all, or a cache lacks over `SHORT_FRAMES`
    frames.
    """
    if any(stage.schedule.hours for stage in stages):
        return True
    steps = sum(stage.schedule.steps - stage.decision.train_state().steps for stage in stages)
    frames = max((files.missing_frames() for stage in stages for files in stage.cache_files()), default=0)
    return steps > SHORT_STEPS or frames > SHORT_FRAMES


def speed_key(stage: Stage) -> str:
    """Returns a hash of the stage's number and settings, and of the host, device, and thread and process counts."""
    machine = platform.node(), str(stage.device), torch.get_num_threads(), stage.distributed.world_size
    return digest(stage.number, stage.config.model_dump(mode="json"), machine)


def rehearse(stage: Stage, folder: Path) -> StageSpeed:
    """Times a stage with its real models on a small excerpt of its data.

    The excerpt is cached in `folder`, which is deleted both before and afterwards.
    """
    distributed = stage.distributed
    if distributed.is_main:
        remove(folder)
    distributed.barrier()
    started = time.monotonic()
    with explain_out_of_memory(stage):
        with silence():
            trainer = Trainer(stage.for_rehearsal(folder), TrainState())
        prepared = time.monotonic()
        with trainer.batches() as batches:
            _time_steps(trainer, batches, WARM_UP_STEPS)
            count = np.clip(TIMED_S / _time_steps(trainer, batches, 1), FEWEST_TIMED_STEPS, MOST_TIMED_STEPS)
            step_s = _time_steps(trainer, batches, int(count))
    warming_s = time.monotonic() - prepared - step_s * trainer.state.steps  # On a GPU, this includes compilation.
    caches = trainer.stage.filled_caches
    caching_s = sum(files.seconds_per_frame * sum(files.frames.values()) for files in caches) / distributed.world_size
    speed = StageSpeed(
        loading_s=max(0, prepared - started - caching_s) + max(0, warming_s),
        step_s=step_s,
        frame_s={files.name: files.seconds_per_frame for files in caches},
    )
    del trainer
    gc.collect()
    torch.cuda.empty_cache()
    speed = distributed.gather(speed)[0]
    if distributed.is_main:
        remove(folder)
    return speed


def _time_steps(trainer: Trainer, batches: Any, count: int) -> float:
    """Takes `count` steps, and returns the mean seconds for a step in the main process."""
    started = time.monotonic()
    for _ in range(count):
        trainer.step(next(batches))
        trainer.state.steps += 1
    return trainer.distributed.gather((time.monotonic() - started) / count)[0]


def estimate_time(stage: Stage, speed: StageSpeed) -> TimeEstimate:
    """Estimates the time that a stage still needs. If it has a time limit, `TimeBudget` fills in the steps' time."""
    caching_s = sum(speed.frame_s.get(files.name, 0) * files.missing_frames() for files in stage.cache_files())
    validation_s = speed.step_s * (validation_batches(stage) if stage.data.record.held_out else 1)
    steps = 0 if stage.schedule.hours else max(0, stage.schedule.steps - stage.decision.train_state().steps)
    steps_s = steps * speed.step_s + expected_validations(steps) * validation_s
    return TimeEstimate(speed.loading_s, caching_s / stage.distributed.world_size, steps_s, validation_s + speed.step_s)


class TimeBudget:
    """The time left for the stages that have a time limit. They share it, so a later one makes up for a delay."""

    def __init__(self, seconds: float, started: float) -> None:
        self.left_s = seconds
        self.charged_until = started
        self.waiting: dict[int, tuple[float, TimeEstimate]] = {}
        """The hours and the estimate of each stage that has not begun its steps yet, by its number."""

    def plan(self, stages: Sequence[Stage], speeds: Sequence[StageSpeed]) -> list[TimeEstimate]:
        """Returns every stage's time estimate, and divides the time among the stages that have a time limit.

        If caching would take over half of a stage's time, and the user did not set `frame_stride`, the stride is
        increased. If under a tenth of the time is then left for steps, this is an error, unless a stage is being
        resumed.
        """
        distributed = stages[0].distributed
        elapsed_s = distributed.gather(time.time() - self.charged_until)[0]
        hours = [stage.schedule.hours or 0 for stage in stages]
        if not any(hours):
            return list(map(estimate_time, stages, speeds))
        fractions = [stage_hours / sum(hours) for stage_hours in hours]
        loading_s = sum(speed.loading_s for speed, fraction in zip(speeds, fractions, strict=True) if fraction)
        for stage, speed, fraction in zip(stages, speeds, fractions, strict=True):
            if fraction:
                _fit_caching(stage, speed, MOST_FRACTION_FOR_CACHING * fraction * (self.left_s - elapsed_s - loading_s))
        estimates = list(map(estimate_time, stages, speeds))
        for stage, stage_hours, estimate in zip(stages, hours, estimates, strict=True):
            if stage_hours:
                self.waiting[stage.number] = stage_hours, estimate
        overhead_s = elapsed_s + sum(estimate.overhead_s for _, estimate in self.waiting.values())
        steps_s = self.left_s - overhead_s
        is_resumed = any(stage.decision.train_state().steps for stage in stages)
        if steps_s < LEAST_FRACTION_FOR_STEPS * self.left_s and not is_resumed:
            raise ObjDreamError(
                f"the time is too short, since loading and caching alone take about {format_duration(overhead_s)}: "
                f"use --hours {2 * overhead_s / 3600:.2g} or more",
                ErrorCode.INVALID_SETTING,
            )
        return [
            estimate._replace(steps_s=max(0, steps_s) * fraction) if fraction else estimate
            for estimate, fraction in zip(estimates, fractions, strict=True)
        ]

    def charge(self, stage: Stage) -> float:
        """Returns the seconds since the last call, and deducts them from the budget if `stage` has a time limit."""
        now = stage.distributed.gather(time.time())[0]
        elapsed_s = now - self.charged_until
        self.charged_until = now
        if stage.schedule.hours:
            self.left_s -= elapsed_s
        return elapsed_s

    def time_limit_s(self, stage: Stage, state: TrainState) -> float | None:
        """Returns the seconds for all the steps of a stage that has just been prepared, or None if it has no limit.

        Call it only once for each stage. The result is at least a tenth of the stage's hours, even if that overruns the
        budget.
        """
        if stage.number not in self.waiting:
            return None
        hours, estimate = self.waiting.pop(stage.number)
        later_hours = sum(later for later, _ in self.waiting.values())
        later_overhead_s = sum(later.overhead_s for _, later in self.waiting.values())
        steps_s = self.left_s + state.seconds - estimate.finishing_s - later_overhead_s
        limit_s = steps_s * hours / (hours + later_hours)
        least_s = LEAST_FRACTION_FOR_STEPS * 3600 * hours
        if limit_s < least_s and not state.steps:
            say(f"Loading and caching took longer than estimated, so stage {stage.number} will overrun its hours.")
        return stage.distributed.gather(max(limit_s, least_s))[0]


def _fit_caching(stage: Stage, speed: StageSpeed, seconds: float) -> None:
    """Sets the smallest `frame_stride` with which caching takes at most `seconds`, or else the largest one."""
    for stride in stage.strides:
        stage.set(f"stage{stage.number}.frame_stride", stride)
        if estimate_time(stage, speed).caching_s <= seconds:
            return
