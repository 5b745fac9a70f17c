"""What the training loop needs of a stage."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from objdream.core.annotations import load_annotations
from objdream.core.artifacts import read_header
from objdream.core.config import StageConfig
from objdream.core.errors import ObjDreamError
from objdream.core.files import digest
from objdream.core.nn.device import pick_device
from objdream.core.run import Run


class Stage(ABC):
    """Cheap to construct. `prepare` does the heavy work, once it is known that there is training to do."""

    number: ClassVar[int]
    model: nn.Module
    """What the stage trains and saves. Set by `prepare`."""

    def __init__(self, run: Run) -> None:
        self.run, self.config = run, run.config
        self.device = pick_device(run.config)
        self.dataset = run.open_dataset()
        self.annotations = load_annotations(run.folder)
        self.annotation_hashes = []
        for episode in self.dataset:
            path = self.annotations.paths.get(episode.index)
            if not path or (header := read_header(path)).parents["episode"] != episode.fingerprint():
                raise ObjDreamError(f"episode {episode.index} is new or has changed: run `objdream annotate` again")
            self.annotation_hashes.append(header.hash)

    @property
    def schedule(self) -> StageConfig:
        return getattr(self.config, f"stage{self.number}")

    def parents(self) -> dict[str, str]:
        """The hash of everything that training cannot go on without, by a name that a message can use."""
        return {"demonstrations": self.dataset.fingerprint, "annotations": digest(self.annotation_hashes)}

    def settings(self, *sections: str) -> dict[str, str]:
        """Parents for sections of the config."""
        return {f"{name} settings": digest(getattr(self.config, name).model_dump()) for name in sections}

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
