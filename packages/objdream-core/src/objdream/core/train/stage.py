"""What the training loop needs of a stage."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor, nn

from objdream.core.config.overrides import override
from objdream.core.config.schema import Config, StageConfig
from objdream.core.data.dataset import Dataset
from objdream.core.errors import ObjDreamError
from objdream.core.runtime.device import pick_device, pick_dtype
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.run import Run
from objdream.core.train.cache import CacheFiles
from objdream.core.train.data import TrainingData
from objdream.core.train.decisions import StageDecision, default_steps
from objdream.core.train.memory import MemoryFootprint, MemoryPlan, candidate_plans, device_memory

SAMPLES_A_PROCESS = 16
TRAINING_ON_RATE = 0.5  # of the learning rates, where weights only have to take in a change
ALWAYS_CACHED = 512  # frames, which take seconds
FEWEST_CACHED = 8  # frames of a typical episode
REHEARSED_EPISODES = 3
REHEARSED_FRAMES = 12


class Stage(ABC):
    """One of the three stages. It is cheap to construct, and `prepare` does the heavy work."""

    number: ClassVar[int]
    layers: ClassVar[tuple[type[nn.Module], ...]] = ()
    """The kinds of module that are sharded and checkpointed one by one."""
    starts_trained: ClassVar[bool] = False
    """Whether the weights that it starts from are themselves a candidate for the best."""
    has_costly_batches: ClassVar[bool] = False
    """Whether making a batch runs a frozen model."""
    needs_masks: ClassVar[bool] = False
    """Whether it learns only from the episodes that have masks."""
    model: nn.Module
    """What the stage trains and saves. Set by `prepare`."""
    can_validate: bool
    """Whether any held-out episode gives samples. Set by `prepare`."""
    filled_caches: list[CacheFiles]
    """Set by `prepare`."""
    is_rehearsal = False
    """Whether it is only being timed, and so needs no earlier stage's result."""

    def __init__(
        self,
        run: Run,
        distributed: DistributedContext | None = None,
        data: TrainingData | None = None,
        decision: StageDecision | None = None,
    ) -> None:
        self.run = run
        self.distributed = distributed or DistributedContext()
        self.data = data or TrainingData.load(run)
        self.decision = decision or StageDecision()
        self.origin = self.decision.origin
        """The run whose weights the stage starts from."""
        self.device = pick_device(run.config)
        self.dtype = pick_dtype(run.config)
        self.settle(self.decision.header.config if self.decision.header else None)

    @property
    def config(self) -> Config:
        """The run's settings, with those that it leaves unset filled in by `settle`."""
        return self.run.config

    def choose(self, key: str, value: Any) -> None:
        self.run = replace(self.run, config=override(self.config, {key: value}))

    def settle(self, begun: Config | None) -> None:
        """Chooses the unset settings that must hold to the stage's end, unless it was `begun` with a choice."""
        earlier = getattr(begun, f"stage{self.number}").batch_size if begun else None
        self.batch_size: int = self.schedule.batch_size or earlier or SAMPLES_A_PROCESS * self.distributed.world_size
        if self.batch_size % self.distributed.world_size:
            raise ObjDreamError(
                f"{self.distributed.world_size} processes cannot share stage{self.number}.batch_size={self.batch_size} evenly"
            )
        self.choose(f"stage{self.number}.batch_size", self.batch_size)
        self.strides: list[int] = []
        """The values that `frame_stride` may take, finest first."""

    def settle_stride(self, begun: Config | None, frames: int) -> None:
        """Chooses `frame_stride`, so that the stage caches no more of its `frames` than its samples can use."""
        schedule = getattr(self.config, f"stage{self.number}")
        if schedule.frame_stride:
            return
        coarsest = max(1, int(np.median(list(map(len, self.dataset)))) // FEWEST_CACHED)
        if begun:  # what it has cached already is no cost
            coarsest = min(coarsest, getattr(begun, f"stage{self.number}").frame_stride or 1)
        self.strides = [2**power for power in range(coarsest.bit_length())]
        usable = max(ALWAYS_CACHED, self.full_steps * self.batch_size / schedule.samples_per_frame)
        fitting = (stride for stride in self.strides if schedule.hours or frames / stride <= usable)
        self.choose(f"stage{self.number}.frame_stride", next(fitting, self.strides[-1]))

    @property
    def dataset(self) -> Dataset:
        return self.data.dataset

    @property
    def schedule(self) -> StageConfig:
        return getattr(self.config, f"stage{self.number}")

    @cached_property
    def full_steps(self) -> int:
        """The length of a training from the start."""
        frames = sum(map(len, self.data.training_set))
        return self.schedule.steps or default_steps(self.schedule, frames, self.batch_size)

    @cached_property
    def steps(self) -> int:
        return self.decision.start.steps_of(self.full_steps)

    @property
    def hours(self) -> float | None:
        return self.schedule.hours and self.decision.start.hours_of(self.schedule.hours)

    @property
    def rate_scale(self) -> float:
        """The factor on the learning rates, for a stage that is longer than they are meant for, or that trains on."""
        scale = min(1, (self.schedule.learning_rate_steps or self.full_steps) / self.full_steps) ** 0.5
        return scale * (TRAINING_ON_RATE if self.decision.start.fraction < 1 else 1)

    def rehearsal(self, folder: Path) -> Self:
        """Returns a copy that trains on an excerpt of the data in `folder`, only to be timed."""
        stage = copy.copy(self)
        stride = getattr(self.schedule, "frame_stride", 1)
        stage.data = self.data.excerpt(REHEARSED_EPISODES, REHEARSED_FRAMES * stride, self.needs_masks)
        stage.run = Run(folder, self.config)
        stage.origin = None
        stage.is_rehearsal = True
        return stage

    @abstractmethod
    def cache_files(self) -> list[CacheFiles]:
        """Returns the caches that `prepare` will fill, without loading any model."""

    @abstractmethod
    def footprint(self) -> MemoryFootprint: ...

    def choices(self) -> dict[str, Any]:
        """The fields of `MemoryPlan` that the settings or the stage fix."""
        return self.config.training.model_dump(include=set(MemoryPlan._fields)) | self.schedule.model_dump(
            include=set(MemoryPlan._fields)
        )

    def fitting(self, footprint: MemoryFootprint, choices: dict[str, Any]) -> MemoryPlan | None:
        plans = candidate_plans(
            self.batch_size // self.distributed.world_size,
            self.distributed.world_size,
            self.device.type == "cuda",
            choices,
        )
        room = device_memory(self.device) - 4 * footprint.trained * self.schedule.averaging
        return next(
            (plan for plan in plans if plan.memory(footprint, self.distributed.world_size, self.dtype) <= room), None
        )

    @cached_property
    def plan(self) -> MemoryPlan:
        if self.config.training.sharding and self.config.training.optimiser_bits == 8:
            raise ObjDreamError("training.sharding cannot be combined with training.optimiser_bits=8: unset one")
        if plan := self.fitting(self.footprint(), self.choices()):
            return plan
        room = f"{device_memory(self.device) / 1e9:.0f} GB"
        raise ObjDreamError(f"stage {self.number} would not fit in this device's {room}: {self.advice()}")

    def describe_choices(self) -> list[str]:
        """Returns a sentence for each default that the stage took from the data."""
        return []

    def advice(self) -> str:
        """A change of settings with which the stage would fit."""
        if plan := self.fitting(self.footprint(), {}):
            changes = {
                name: value for name, value in plan._asdict().items() if self.choices().get(name) not in (None, value)
            }
            sections = {
                name: "training" if hasattr(self.config.training, name) else f"stage{self.number}" for name in changes
            }
            return "add " + " ".join(
                f"--set {sections[name]}.{name}={str(value).lower()}" for name, value in changes.items()
            )
        return "take a smaller --preset"

    def parents(self) -> dict[str, str]:
        """Returns the hash of each thing that the result is made from, beside its settings."""
        return {"episodes": self.data.record.name} | self.decision.start.parents

    @abstractmethod
    def prepare(self) -> None: ...

    @abstractmethod
    def draw(self, step: int, rng: np.random.Generator, parts: Sequence[np.ndarray], validating: bool) -> list[Any]:
        """Returns a batch for each of `parts`, which are rows of the step's whole batch. Each follows from `rng` alone.

        When `validating`, the samples are of the held-out episodes if `can_validate`, and are not regularised.
        """

    @abstractmethod
    def losses(self, batch: Any, share: float) -> dict[str, Tensor]:
        """The weighted terms of the loss, at `share` of the way through the stage."""

    @abstractmethod
    def counts(self, batch: Any) -> dict[str, Tensor]:
        """How many things each term is the mean of, so that parts of a batch add up to the whole."""

    def action_error(self, batch: Any) -> Tensor | None:
        """Returns the error of the actions that inference would give, in a stage that trains them."""
        return None

    def picture(self, batch: Any) -> np.ndarray | None:
        """uint8 [H, W, 3]: what the model predicts."""
        return None

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.model.parameters()), "lr": self.schedule.learning_rate}]

    def final_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The artifact's tensors, from the model's."""
        return weights

    def info(self) -> dict[str, Any]:
        """What the artifact carries beside its weights."""
        return {}

    @classmethod  # noqa: B027
    def finish(cls, run: Run, data: TrainingData) -> None:
        """Writes what goes with the artifact, unless it is there."""
