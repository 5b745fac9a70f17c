"""Estimating how long the stages will take, by rehearsing them, and holding them to their hours."""

import gc
import platform
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from objdream.core.errors import ObjDreamError
from objdream.core.train.journal import Speed
from objdream.core.train.loop import Trainer, TrainState, explaining_memory, validation_batches, validations
from objdream.core.train.stage import Stage
from objdream.core.utils.files import digest, remove
from objdream.core.utils.progress import format_duration, say, silence

# Less work than this takes hardly longer than timing it would.
SHORT_STEPS = 100
SHORT_FRAMES = 2000
LEAST_FOR_STEPS = 0.1  # of the hours
MOST_FOR_CACHING = 0.5  # of a stage's hours


class Estimate(NamedTuple):
    loading_s: float
    caching_s: float
    steps_s: float
    finishing_s: float

    @property
    def seconds(self) -> float:
        return sum(self)

    @property
    def overhead_s(self) -> float:
        return self.seconds - self.steps_s


def is_long(stages: Sequence[Stage], train_states: Sequence[TrainState]) -> bool:
    if any(stage.hours for stage in stages):
        return True
    steps = sum(stage.steps - train_state.steps for stage, train_state in zip(stages, train_states, strict=True))
    frames = max((files.missing_frames() for stage in stages for files in stage.cache_files()), default=0)
    return steps > SHORT_STEPS or frames > SHORT_FRAMES


def speed_key(stage: Stage) -> str:
    machine = platform.node(), str(stage.device), torch.get_num_threads(), stage.distributed.world_size
    return digest(stage.number, stage.config.model_dump(mode="json"), machine)


def rehearse(stage: Stage, folder: Path) -> Speed:
    """Times a stage on an excerpt of its data, with the real models. `folder` is for what that caches."""
    if stage.distributed.is_main:
        remove(folder)
    stage.distributed.barrier()
    started = time.monotonic()
    with explaining_memory(stage):
        with silence():
            trainer = Trainer(stage.rehearsal(folder), TrainState())
        prepared = time.monotonic()
        step_s = trainer.time_steps()
    caches = trainer.stage.filled_caches
    caching_s = (
        sum(files.seconds_per_frame * sum(files.frames.values()) for files in caches) / stage.distributed.world_size
    )
    compiling_s = time.monotonic() - prepared - step_s * trainer.train_state.steps
    speed = Speed(
        loading_s=max(0, prepared - started - caching_s) + max(0, compiling_s),
        step_s=step_s,
        frame_s={files.name: files.seconds_per_frame for files in caches},
    )
    del trainer
    gc.collect()
    torch.cuda.empty_cache()
    speed = stage.distributed.gather(speed)[0]
    if stage.distributed.is_main:
        remove(folder)
    return speed


def estimate(stage: Stage, train_state: TrainState, speed: Speed) -> Estimate:
    """Returns the time that the stage still needs. The steps of one that has hours are left to its `Budget`."""
    caching_s = sum(speed.frame_s.get(files.name, 0) * files.missing_frames() for files in stage.cache_files())
    validation_s = speed.step_s * (validation_batches(stage) if stage.data.record.held_out else 1)
    steps = 0 if stage.hours else max(0, stage.steps - train_state.steps)
    steps_s = steps * speed.step_s + (validations(steps) - 1) * validation_s
    return Estimate(speed.loading_s, caching_s / stage.distributed.world_size, steps_s, validation_s + speed.step_s)


class Budget:
    """The time of the stages that have hours. They pool it, so that what one takes too long the next makes up for."""

    def __init__(self, seconds: float, started: float) -> None:
        self.left_s = seconds
        self.counted_to = started
        self.waiting: dict[int, tuple[float, Estimate]] = {}  # the hours and the estimate of each stage to come

    def plan(
        self, stages: Sequence[Stage], train_states: Sequence[TrainState], speeds: Sequence[Speed]
    ) -> list[Estimate]:
        """Returns each stage's estimate. It caches fewer frames where the hours need that, and refuses too few."""
        distributed = stages[0].distributed
        elapsed = time.time() - self.counted_to
        hours = sum(stage.hours or 0 for stage in stages)
        timed = [(stage, speed) for stage, speed in zip(stages, speeds, strict=True) if stage.hours]
        left = distributed.gather(self.left_s - elapsed)[0] - sum(speed.loading_s for _, speed in timed)
        for stage, speed in timed:
            for stride in stage.strides:
                stage.choose(f"stage{stage.number}.frame_stride", stride)
                if estimate(stage, TrainState(), speed).caching_s <= MOST_FOR_CACHING * left * _hours(stage) / hours:
                    break
        estimates = list(map(estimate, stages, train_states, speeds))
        self.waiting = {
            stage.number: (_hours(stage), own) for stage, own in zip(stages, estimates, strict=True) if _hours(stage)
        }
        if not timed:
            return estimates
        overhead = elapsed + sum(own.overhead_s for _, own in self.waiting.values())
        for_steps = distributed.gather(self.left_s - overhead)[0]
        if for_steps < LEAST_FOR_STEPS * self.left_s and not any(train_state.steps for train_state in train_states):
            raise ObjDreamError(
                f"the time is too short, since loading and caching alone take about {format_duration(overhead)}: "
                f"give --hours {2 * overhead / 3600:.2g} or more"
            )
        return [
            own._replace(steps_s=max(0, for_steps) * _hours(stage) / hours) if _hours(stage) else own
            for stage, own in zip(stages, estimates, strict=True)
        ]

    def count(self, stage: Stage) -> float:
        """Puts the time since the last call down to `stage`, and returns it."""
        now = stage.distributed.gather(time.time())[0]
        elapsed = now - self.counted_to
        self.counted_to = now
        if stage.hours:
            self.left_s -= elapsed
        return elapsed

    def allowed_s(self, stage: Stage, train_state: TrainState) -> float | None:
        """Returns the time for all the steps of a stage that is about to take them."""
        if stage.number not in self.waiting:
            return None
        hours, own = self.waiting.pop(stage.number)
        later = self.waiting.values()
        for_steps = self.left_s + train_state.seconds - own.finishing_s - sum(other.overhead_s for _, other in later)
        allowed = for_steps * hours / (hours + sum(other for other, _ in later))
        least = LEAST_FOR_STEPS * 3600 * hours
        if allowed < least and not train_state.steps:
            say(f"Loading and caching took longer than estimated, so stage {stage.number} will overrun its hours.")
        return stage.distributed.gather(max(allowed, least))[0]


def _hours(stage: Stage) -> float:
    return stage.hours or 0
