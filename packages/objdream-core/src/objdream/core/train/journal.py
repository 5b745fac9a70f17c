"""What a training must remember between commands, beside its checkpoints."""

from typing import Literal

from pydantic import Field

from objdream.core.artifacts import Document
from objdream.core.config import Strict
from objdream.core.run import Run
from objdream.core.storage.layout import CHECKPOINTS


class Start(Strict):
    """How a stage was begun."""

    weights: Literal["initial", "earlier", "other run"] = "initial"
    """`earlier` are those of the result that the stage replaces. Stage 3 always starts from stage 2's."""
    parents: dict[str, str] = Field(default_factory=dict)
    """The hashes of those weights."""
    fraction: float = 1
    """Of the default length. A stage that only has to take in a change is shorter."""
    new_episodes: list[str] = Field(default_factory=list)
    """Those that the earlier weights were not trained on, by their names in the record."""
    earlier_steps: int = 0
    training: float | None = None
    """The time at which the training was asked for. Stages with the same one share their hours."""


class Speed(Strict):
    """How long the parts of a stage take on one machine."""

    loading_s: float
    step_s: float
    frame_s: dict[str, float]
    """For one frame, in each of its caches."""


class Journal(Document):
    FILE = "journal.json"

    starts: dict[int, Start] = Field(default_factory=dict)
    restart: str | None = None
    """A hash of the unfinished command that asked to start over. Given again, that command resumes."""
    speeds: dict[str, Speed] = Field(default_factory=dict)
    """By a hash of the stage, its settings and the machine."""

    @classmethod
    def of(cls, run: Run) -> "Journal":
        return cls.load(run.results / CHECKPOINTS)

    def store(self, run: Run) -> None:
        self.save(run.results / CHECKPOINTS)


def starting_weights(run: Run, stage: int) -> Run:
    """Returns the run's own copy of the weights that a stage starts from. Under LoRA, no checkpoint holds them."""
    return Run(run.results / CHECKPOINTS / f"start{stage}", run.config)
