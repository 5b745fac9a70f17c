"""What the training loop needs of a stage."""

from abc import ABC, abstractmethod
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from objdream.core.annotations import load_annotations
from objdream.core.artifacts import Header, read_header
from objdream.core.config import Config, StageConfig
from objdream.core.errors import ObjDreamError
from objdream.core.files import digest
from objdream.core.nn.device import pick_device
from objdream.core.nn.pretrained import pin
from objdream.core.nn.team import Team
from objdream.core.run import Run

# The sections of the config that shape each stage's model.
MODEL_SECTIONS = {1: ("encoder",), 2: ("vlm", "policy", "components"), 3: ()}


class Stage(ABC):
    """Cheap to construct. `prepare` does the heavy work, once it is known that there is training to do."""

    number: ClassVar[int]
    model: nn.Module
    """What the stage trains and saves. Set by `prepare`."""

    def __init__(self, run: Run, team: Team | None = None) -> None:
        self.team = team or Team()
        self.run = run.with_settings({key: pin(attrgetter(key)(run.config)) for key in self.pretrained(run.config)})
        self.config = self.run.config
        self.device = pick_device(run.config)
        self.annotations = load_annotations(run.folder)
        verdicts = self.annotations.verdicts
        if not verdicts.quality.finished:
            raise ObjDreamError(f"the annotation of {run.folder} was interrupted: run `objdream annotate` to finish it")
        self.dataset = run.open_dataset().without({*verdicts.quality.faults, *verdicts.review.excluded})
        self.camera = self.dataset.external_camera(self.config.data.camera)
        self.annotation_hashes = []
        for episode in self.dataset:
            path = self.annotations.paths.get(episode.index)
            if not path or (header := read_header(path)).parents["episode"] != episode.fingerprint(self.camera):
                raise ObjDreamError(
                    f"episode {episode.index} has no annotation of its present {self.camera} video: "
                    f"run `objdream annotate --camera {self.camera}`"
                )
            self.annotation_hashes += [header.hash, *map(str, verdicts.flagged(episode.index))]
        if new := [why for key, why in self.dataset.faults.items() if key in verdicts.quality.episodes]:
            raise ObjDreamError(f"{new[0]}, or run `objdream annotate` to go on without it")

    @abstractmethod
    def pretrained(self, config: Config) -> list[str]:
        """The settings that name the models which the stage uses. The run pins them to their present revisions."""

    @property
    def schedule(self) -> StageConfig:
        return getattr(self.config, f"stage{self.number}")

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
    def losses(self, step: int, share: float, rng: np.random.Generator) -> dict[str, Tensor]:
        """The weighted terms of the loss, at `share` of the way through the stage."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.model.parameters()), "lr": self.schedule.learning_rate}]

    def info(self) -> dict[str, Any]:
        """What the artifact carries beside its weights."""
        return {}
