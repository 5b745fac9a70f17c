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
from objdream.core.run import Run

# The sections of the config that shape each stage's model.
MODEL_SECTIONS = {1: ("encoder",), 2: ("vlm", "policy", "components"), 3: ()}


class Stage(ABC):
    """Cheap to construct. `prepare` does the heavy work, once it is known that there is training to do."""

    number: ClassVar[int]
    model: nn.Module
    """What the stage trains and saves. Set by `prepare`."""

    def __init__(self, run: Run) -> None:
        self.run = run.with_settings({key: pin(attrgetter(key)(run.config)) for key in self.pretrained(run.config)})
        self.config = self.run.config
        self.device = pick_device(run.config)
        self.dataset = run.open_dataset()
        self.annotations = load_annotations(run.folder)
        self.annotation_hashes = []
        for episode in self.dataset:
            path = self.annotations.paths.get(episode.index)
            if not path or (header := read_header(path)).parents["episode"] != episode.fingerprint():
                raise ObjDreamError(f"episode {episode.index} is new or has changed: run `objdream annotate` again")
            self.annotation_hashes.append(header.hash)

    @abstractmethod
    def pretrained(self, config: Config) -> list[str]:
        """The settings that name the models which the stage uses. The run pins them to their present revisions."""

    @property
    def schedule(self) -> StageConfig:
        return getattr(self.config, f"stage{self.number}")

    def parents(self) -> dict[str, str]:
        """The hash of everything that training cannot go on without, by a name that a message can use."""
        return {"demonstrations": self.dataset.fingerprint, "annotations": digest(self.annotation_hashes)}

    def changed_setting(self, header: Header, number: int) -> str | None:
        """A setting that shapes stage `number`'s model and is no longer as `header` has it."""
        for section in MODEL_SECTIONS[number]:
            for (key, then), (_, now) in zip(
                getattr(header.config, section), getattr(self.config, section), strict=True
            ):
                if then != now:
                    return f"{section}.{key}={then!s:.80}"
        return None

    def earlier(self, number: int) -> Header:
        """The artifact of an earlier stage, which must agree with the present settings."""
        header = self.run.require(number)
        if setting := self.changed_setting(header, number):
            raise ObjDreamError(
                f"stage {number} was trained with {setting}: "
                f"keep that, or run `objdream train --stage {number} --restart` with the new value"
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
