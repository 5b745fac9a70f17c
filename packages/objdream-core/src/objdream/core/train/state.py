"""The state of a stage's training, which its checkpoints and its result store."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from objdream.core.storage.artifacts import Header


@dataclass
class TrainState:
    """How far a stage has come. Each loss here is a mean over several steps or batches."""

    steps: int = 0
    seconds: float = 0.0
    """The time spent in the training loop."""
    setup_seconds: float = 0.0
    """The time spent on loading and caching, added up over every command that worked on the stage."""
    begun: float = field(default_factory=time.time)
    """The Unix time at which the stage was first started. It tells this training of the stage from any other."""
    first_losses: dict[str, float] | None = None
    last_losses: dict[str, float] | None = None
    validation_losses: dict[str, float] | None = None
    action_error: float | None = None
    """The lowest action error so far on the held-out episodes."""
    kept_step: int | None = None
    """The step with that lowest error. The stage's result takes the weights of this step."""
    earlier_steps: int = 0
    """When the stage fine-tunes its earlier weights, the number of steps for which they had already been trained."""
    changes: list[str] = field(default_factory=list)
    """A sentence for each way in which the training differed from the settings and episodes that its result stores."""

    @classmethod
    def from_header(cls, header: Header) -> Self:
        return cls(**header.info["training"])

    @property
    def total_seconds(self) -> float:
        return self.seconds + self.setup_seconds


def mean_losses(losses: Sequence[dict[str, float]]) -> dict[str, float]:
    """Averages each term over several steps' or batches' losses."""
    return {name: float(np.mean([terms[name] for terms in losses])) for name in losses[0]}
