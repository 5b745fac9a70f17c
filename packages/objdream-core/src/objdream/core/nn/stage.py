"""What the training loop needs of a stage."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from objdream.core.annotations import load_annotations
from objdream.core.artifacts import Header, read_header
from objdream.core.config import Config, StageConfig
from objdream.core.data.dataset import Dataset
from objdream.core.errors import ObjDreamError
from objdream.core.files import digest
from objdream.core.nn.device import pick_device, pick_dtype
from objdream.core.nn.plan import Footprint, Plan, candidates, device_memory
from objdream.core.nn.pretrained import pin
from objdream.core.nn.team import Team
from objdream.core.run import Run
from objdream.core.settings import override

# The sections of the config that shape each stage's model.
MODEL_SECTIONS = {1: ("encoder",), 2: ("vlm", "policy", "components"), 3: ()}
ROBOT_SETTINGS = ("deltas", "dimensions", "gripper", "robot", "pause_s")  # those of `data` that stage 2's result holds

SAMPLES_A_PROCESS = 16
HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 50
FEWEST_TO_HOLD_OUT = 5  # episodes: a smaller dataset cannot spare one


class Stage(ABC):
    """Cheap to construct. `prepare` does the heavy work, once it is known that there is training to do."""

    number: ClassVar[int]
    layers: ClassVar[tuple[type[nn.Module], ...]] = ()
    """The kinds of module that are sharded and checkpointed one by one."""
    starts_trained: ClassVar[bool] = False
    """Whether the weights that it starts from are themselves a candidate for the best."""
    has_costly_batches: ClassVar[bool] = False
    """Whether making a batch runs a frozen model."""
    model: nn.Module
    """What the stage trains and saves. Set by `prepare`."""
    can_validate: bool
    """Whether any held-out episode gives samples. Set by `prepare`."""

    def __init__(self, run: Run, team: Team | None = None, restart: bool = False) -> None:
        self.team, self.restart = team or Team(), restart
        self.run = run.with_settings({key: pin(attrgetter(key)(run.config)) for key in self.pretrained(run.config)})
        self.config = self.run.config
        """As the run's, with what that leaves unset filled in by `settle`."""
        self.device, self.dtype = pick_device(run.config), pick_dtype(run.config)
        self.annotations = load_annotations(run.folder)
        verdicts = self.annotations.verdicts
        if not verdicts.quality.finished:
            raise ObjDreamError(f"the annotation of {run.folder} was interrupted: run `objdream annotate` to finish it")
        self.dataset = run.open_dataset().without({*verdicts.quality.faults, *verdicts.review.excluded})
        self.camera = self.dataset.external_camera(self.config.data.camera)
        self.annotation_hashes = []
        for episode in self.dataset:
            header = self.annotations.current(episode, self.camera)
            self.annotation_hashes += [header.hash, *map(str, verdicts.flagged(episode.index))]
        if new := [why for key, why in self.dataset.faults.items() if key in verdicts.quality.episodes]:
            raise ObjDreamError(f"{new[0]}, or run `objdream annotate` to go on without it")

        self.settle(next((header.config for _, header in self.stored()), None))

    def stored(self) -> list[tuple[Path, Header]]:
        """What it can go on from, the checkpoint first. Weights made from a stage since replaced are of no use."""
        paths = () if self.restart else (self.run.checkpoint(self.number), self.run.artifact(self.number))
        headers = [(path, read_header(path)) for path in paths if path.exists()]
        return [(path, header) for path, header in headers if not self.run.is_stale(header)]

    def settle(self, begun: Config | None) -> None:
        """Choose the unset settings that must hold to the stage's end, unless it was `begun` with a choice."""
        earlier = getattr(begun, f"stage{self.number}").batch_size if begun else None
        self.batch_size: int = self.schedule.batch_size or earlier or SAMPLES_A_PROCESS * self.team.size
        if self.batch_size % self.team.size:
            raise ObjDreamError(
                f"{self.team.size} processes cannot share stage{self.number}.batch_size={self.batch_size} evenly"
            )
        self.config = override(self.config, {f"stage{self.number}.batch_size": self.batch_size})

    @abstractmethod
    def pretrained(self, config: Config) -> list[str]:
        """The settings that name the models which the stage uses. The run pins them to their present revisions."""

    @property
    def schedule(self) -> StageConfig:
        return getattr(self.config, f"stage{self.number}")

    @cached_property
    def steps(self) -> int:
        if self.schedule.steps:
            return self.schedule.steps
        by_epochs = round(self.schedule.epochs * sum(map(len, self.training_set)) / self.batch_size)
        return min(self.schedule.most_steps, max(self.schedule.least_steps, by_epochs))

    @property
    def rate_scale(self) -> float:
        """The factor on the learning rates, for a stage that is longer than they are meant for."""
        return min(1, (self.schedule.learning_rate_steps or self.steps) / self.steps) ** 0.5

    @cached_property
    def held_out(self) -> set[int]:
        """The indices of the validation episodes: a spread of those with masks throughout, and one of the rest."""
        setting = self.config.training.held_out
        share = min(HELD_OUT_SHARE if setting is None else setting, MOST_HELD_OUT / len(self.dataset))
        held = set[int]()
        tracked = {episode.index: bool(self.annotations[episode.index].labelled[-1:].any()) for episode in self.dataset}
        for kind in (True, False):
            indices = [index for index in tracked if tracked[index] == kind]
            count = int(share * len(indices) + 1e-9)
            held |= {indices[(2 * n + 1) * len(indices) // (2 * count)] for n in range(count)}
        if setting is None and not held and len(tracked) >= FEWEST_TO_HOLD_OUT:
            held.add(min(reversed(tracked), key=tracked.__getitem__))  # masks are scarcer than actions
        return held

    @cached_property
    def training_set(self) -> Dataset:
        return self.dataset.without(self.held_out)

    @cached_property
    def origin(self) -> Run | None:
        """The run that this one starts from."""
        return Run.open(folder) if (folder := self.config.training.start_from) else None

    @abstractmethod
    def footprint(self) -> Footprint: ...

    def choices(self) -> dict[str, Any]:
        """The fields of `Plan` that the settings or the stage fix."""
        return self.config.training.model_dump(include=set(Plan._fields)) | self.schedule.model_dump(
            include=set(Plan._fields)
        )

    def fitting(self, footprint: Footprint, choices: dict[str, Any]) -> Plan | None:
        plans = candidates(self.batch_size // self.team.size, self.team.size, self.device.type == "cuda", choices)
        room = device_memory(self.device) - 4 * footprint.trained * self.schedule.averaging
        return next((plan for plan in plans if plan.memory(footprint, self.team.size, self.dtype) <= room), None)

    @cached_property
    def plan(self) -> Plan:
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
        return "take a smaller preset, in a new --run folder"

    def parents(self) -> dict[str, str]:
        """The hash of everything that training cannot go on without, by a name that a message can use."""
        return {"demonstrations": self.dataset.fingerprint, "annotations": digest(self.annotation_hashes)}

    def difference(self, header: Header, number: int, parents: dict[str, str]) -> str | None:
        """Something that `header`, of stage `number`, was trained with and that has changed since."""
        for section in MODEL_SECTIONS[number]:
            stored, present = getattr(header.config, section), getattr(self.config, section)
            for key, value in stored:
                if value != getattr(present, key):
                    return f"{section}.{key}={value!s:.80}"
        for key in ROBOT_SETTINGS if number == 2 else ():
            if (value := getattr(header.config.data, key)) != getattr(self.config.data, key):
                return f"data.{key}={value!s:.80}"
        if number == self.number < 3 and header.config.training.start_from != self.config.training.start_from:
            return f"training.start_from={header.config.training.start_from}"
        return next((f"other {name}" for name in parents if header.parents.get(name) != parents[name]), None)

    def earlier(self, number: int) -> Header:
        """The artifact of an earlier stage, which must agree with the present data and settings."""
        header = self.run.require(number)
        if difference := self.difference(header, number, Stage.parents(self)):
            raise ObjDreamError(
                f"stage {number} was trained with {difference}: "
                f"go back to that, or run `objdream train --stage {number} --restart` first"
            )
        return header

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

    def finish(self) -> None:  # noqa: B027
        """Write what goes with the artifact, unless it is there."""
