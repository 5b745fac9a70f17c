"""The interface of a training stage: which model it trains, on which batches, and with which losses.

Other modules decide whether a stage must be trained (`decisions`), for how long (`schedule`), and how it fits into
memory (`memory_planning`). `loop` runs it.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor, nn

from objdream.core.config.overrides import override
from objdream.core.config.schema import Config, StageConfig
from objdream.core.data.dataset import Dataset
from objdream.core.runtime.device import pick_device, pick_dtype
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.run import Run
from objdream.core.train.cache import CacheFiles
from objdream.core.train.data import TrainingData
from objdream.core.train.decisions import StageDecision
from objdream.core.train.memory import MemoryFootprint
from objdream.core.train.schedule import Schedule, allowed_strides

REHEARSED_EPISODES = 3
REHEARSED_FRAMES = 12  # of each of those episodes


class Stage(ABC):
    """The abstract base class of the three training stages.

    This class loads the training data and plans the schedule. A subclass supplies the model, the batches and the
    losses, and `Trainer` runs the steps. The constructor loads no models: the subclass's `prepare` loads them and
    fills the caches.
    """

    number: ClassVar[int]
    layers: ClassVar[tuple[type[nn.Module], ...]] = ()
    """The module classes that FSDP shards, and that activation checkpointing wraps, one instance at a time."""
    starts_trained: ClassVar[bool] = False
    """Whether the initial weights are already trained, and so may be kept as the best ones."""
    has_costly_batches: ClassVar[bool] = False
    """Whether making a batch runs a frozen model."""
    needs_masks: ClassVar[bool] = False
    """Whether the stage learns only from the episodes that have masks."""
    model: nn.Module
    """The module that the stage trains and saves. `prepare` sets it."""
    can_validate: bool
    """Whether any held-out episode gives samples. `prepare` sets it."""
    filled_caches: list[CacheFiles]
    """The caches that `prepare` has filled."""
    is_rehearsal = False
    """Whether the stage runs only to be timed. It then uses random weights in place of an earlier stage's result."""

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
        """The run whose weights the stage starts from, or None if it starts from initial weights."""
        self.device = pick_device(run.config)
        self.dtype = pick_dtype(run.config)
        self.strides: list[int] = []
        """The values from which `frame_stride` was chosen, smallest first. It is empty if the user set the stride."""
        earlier = self.decision.header.config if self.decision.header else None
        frames = sum(map(len, self.data.training_set))
        world_size = self.distributed.world_size
        self.schedule = Schedule.plan(self.config, self.number, earlier, self.decision.start, frames, world_size)
        self.set(f"stage{self.number}.batch_size", self.schedule.batch_size)
        self.fill_in_settings(earlier)

    @property
    def config(self) -> Config:
        """The run's settings, with the values that this stage chose for the unset ones."""
        return self.run.config

    @property
    def settings(self) -> StageConfig:
        """This stage's section of `config`."""
        return getattr(self.config, f"stage{self.number}")

    @property
    def dataset(self) -> Dataset:
        return self.data.dataset

    def set(self, key: str, value: Any) -> None:
        """Changes a setting for this stage. The stage's result stores the value, and the run's settings do not."""
        self.run = replace(self.run, config=override(self.config, {key: value}))

    @abstractmethod
    def fill_in_settings(self, earlier: Config | None) -> None:
        """Chooses values for unset settings. `earlier` has the values of the checkpoint or result that is continued.

        The base class's constructor calls this method last.
        """

    def choose_stride(self, earlier: Config | None, frames: int) -> None:
        """Sets `frame_stride` if it is unset, so that the stage caches no more frames than it will train on.

        `frames` is the number of frames that a stride of 1 would cache. `earlier` has the settings of the checkpoint
        or result that is continued, if any. The new stride cannot exceed the stride in those settings.
        """
        section = f"stage{self.number}"
        settings = getattr(self.config, section)
        if not settings.frame_stride:
            self.strides = allowed_strides(self.dataset, getattr(earlier, section).frame_stride if earlier else None)
            self.set(f"{section}.frame_stride", self.schedule.stride(self.strides, frames, settings.samples_per_frame))

    def for_rehearsal(self, folder: Path) -> Self:
        """Returns a copy of the stage that trains on a small excerpt of the data, and keeps its caches in `folder`."""
        stage = copy.copy(self)
        stride = getattr(self.settings, "frame_stride", 1)
        stage.data = self.data.excerpt(REHEARSED_EPISODES, REHEARSED_FRAMES * stride, self.needs_masks)
        stage.run = Run(folder, self.config)
        stage.origin = None
        stage.is_rehearsal = True
        return stage

    # What the stage needs. These methods load no weights.

    @abstractmethod
    def cache_files(self) -> list[CacheFiles]:
        """Returns the file paths of the main caches that `prepare` will fill. Nothing is computed or written."""

    @abstractmethod
    def footprint(self) -> MemoryFootprint:
        """Estimates the number of trainable parameters, and the bytes of the weights, activations and files."""

    def fixed_plan(self) -> dict[str, Any]:
        """Returns the fields of `MemoryPlan` for which this stage supports only one value.

        The base class returns no fields.
        """
        return {}

    def memory_advice(self) -> str | None:
        """Returns a change of this stage's settings that would save memory, as text for an error, or None.

        The base class returns None.
        """
        return None

    def describe_choices(self) -> list[str]:
        """Returns a sentence for each default that the stage took from the data.

        The base class returns no sentences.
        """
        return []

    # What the stage trains.

    @abstractmethod
    def prepare(self) -> None:
        """Loads the models and fills the caches."""

    @abstractmethod
    def sample(self, step: int, rng: np.random.Generator, rows: Sequence[np.ndarray], validating: bool) -> list[Any]:
        """Returns the micro-batches of one step.

        `rows` has an array for each micro-batch, with the positions of its samples in the whole batch. All randomness
        must come from `rng` and `step`. When `validating`, the samples are not regularised, and come from the held-out
        episodes if there are any.
        """

    @abstractmethod
    def losses(self, batch: Any, progress: float) -> dict[str, Tensor]:
        """Returns the weighted terms of the loss. `progress` is the fraction of the stage that is done."""

    @abstractmethod
    def counts(self, batch: Any) -> dict[str, Tensor]:
        """Returns how many values each loss term averages, so that micro-batches can be weighted correctly."""

    def action_error(self, batch: Any) -> Tensor | None:
        """Returns the error of the actions that inference would give, or None if the stage trains no actions.

        The base class returns None.
        """
        return None

    def preview(self, batch: Any) -> np.ndarray | None:
        """Draws the predictions for the logs, as uint8 [H, W, 3]. Returns None if there is nothing to draw.

        The base class returns None.
        """
        return None

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.model.parameters()), "lr": self.settings.learning_rate}]

    # What the stage stores.

    def parents(self) -> dict[str, str]:
        """Returns the hash of each input of the result apart from the settings, by the input's name."""
        return {"episodes": self.data.record.name} | self.decision.start.parents

    def final_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Converts the model's state dict into the tensors of the stage's artifact.

        The base class returns `weights` unchanged.
        """
        return weights

    def info(self) -> dict[str, Any]:
        """Returns the metadata that the artifact stores beside its weights.

        The base class returns an empty dictionary.
        """
        return {}

    @classmethod  # noqa: B027
    def finish(cls, run: Run, data: TrainingData) -> None:
        """Writes the other files that belong with the stage's artifact, if they are missing.

        The base class writes nothing.
        """
