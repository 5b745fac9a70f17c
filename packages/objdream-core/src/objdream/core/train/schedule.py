"""How long a stage trains, with which batch size, and at which learning rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from objdream.core.config.schema import Config, StageConfig
from objdream.core.data.dataset import Dataset
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.train.journal import StageStart

SAMPLES_PER_PROCESS = 16  # the default batch size
FINE_TUNING_RATE = 0.5  # the factor on the learning rates when a stage fine-tunes its earlier weights
FINAL_RATE_FRACTION = 0.01  # of the peak, as in StarVLA's recipe
ALWAYS_CACHED_FRAMES = 512  # Caching this many takes only seconds.
FEWEST_FRAMES_PER_EPISODE = 8  # `frame_stride` leaves at least this many frames of a typical episode.


@dataclass(frozen=True)
class Schedule:
    """The batch size, length and learning rate schedule of one stage."""

    batch_size: int
    steps: int
    full_steps: int
    """The number of steps of a training from the start. Fine-tuning takes fewer."""
    hours: float | None
    """The stage's time limit. If it is set, it takes the place of `steps`."""
    is_shortened: bool
    """Whether the stage is shorter than its settings say, because it only fine-tunes."""
    rate_scale: float
    """The factor on the learning rates of the settings."""
    warmup: float

    @classmethod
    def plan(
        cls, config: Config, number: int, earlier: Config | None, start: StageStart, frames: int, world_size: int
    ) -> Self:
        """Plans stage `number` for a training set that has `frames` frames.

        `start` says how the stage began, which shortens a fine-tuning. `world_size` is the number of processes.

        An unset batch size is taken from `earlier`, the settings of the checkpoint or result that is continued.
        """
        settings: StageConfig = getattr(config, f"stage{number}")
        earlier_size = getattr(earlier, f"stage{number}").batch_size if earlier else None
        batch_size = settings.batch_size or earlier_size or SAMPLES_PER_PROCESS * world_size
        if batch_size % world_size:
            raise ObjDreamError(
                f"{world_size} processes cannot share stage{number}.batch_size={batch_size} evenly: "
                f"choose a batch size that is a multiple of {world_size}",
                ErrorCode.INVALID_SETTING,
            )
        full_steps = settings.steps or default_steps(settings, frames, batch_size)
        steps = start.steps_of(full_steps)
        hours = settings.hours and start.hours_of(settings.hours)
        is_shortened = hours != settings.hours if hours else steps < full_steps
        rate_scale = min(1, (settings.learning_rate_steps or full_steps) / full_steps) ** 0.5
        if start.fraction < 1:
            rate_scale *= FINE_TUNING_RATE
        return cls(batch_size, steps, full_steps, hours, is_shortened, rate_scale, settings.warmup)

    def rate_factor(self, progress: float) -> float:
        """Returns the fraction of the peak learning rate at `progress`: a linear warm-up, then a cosine decay."""
        if progress < self.warmup:
            return progress / self.warmup
        cosine = 0.5 * (1 + math.cos(math.pi * min(1, (progress - self.warmup) / (1 - self.warmup))))
        return FINAL_RATE_FRACTION + (1 - FINAL_RATE_FRACTION) * cosine

    def stride(self, strides: Sequence[int], frames: int, samples_per_frame: float) -> int:
        """Returns the smallest of `strides` at which the stage draws `samples_per_frame` for every cached frame.

        A stride that leaves at most `ALWAYS_CACHED_FRAMES` frames is accepted too. If none qualifies, the largest is
        returned. A stage with a time limit gets the smallest, which `TimeBudget` raises once the speed of caching is
        known.
        """
        usable_frames = max(ALWAYS_CACHED_FRAMES, self.full_steps * self.batch_size / samples_per_frame)
        return next((stride for stride in strides if self.hours or frames / stride <= usable_frames), strides[-1])


def default_steps(settings: StageConfig, frames: int, batch_size: int) -> int:
    """Returns the steps for `settings.epochs` passes over the frames, kept between `least_steps` and `most_steps`."""
    return min(settings.most_steps, max(settings.least_steps, round(settings.epochs * frames / batch_size)))


def allowed_strides(dataset: Dataset, earlier_stride: int | None) -> list[int]:
    """Returns the powers of two that can be a stage's `frame_stride`, smallest first.

    A stride above 1 must leave `FEWEST_FRAMES_PER_EPISODE` frames of the median episode, and cannot exceed
    `earlier_stride`.
    """
    largest = max(1, int(np.median([len(episode) for episode in dataset])) // FEWEST_FRAMES_PER_EPISODE)
    if earlier_stride:  # Those frames are cached already, so a larger stride would save nothing.
        largest = min(largest, earlier_stride)
    return [2**power for power in range(largest.bit_length())]
