"""What a training must remember between commands, beside its checkpoints."""

from typing import Literal

from pydantic import Field

from objdream.core.config.schema import Strict
from objdream.core.storage.artifacts import Document
from objdream.core.storage.layout import CHECKPOINTS
from objdream.core.storage.run import Run

# No stage is shortened to less than these.
LEAST_STEPS = 100
LEAST_HOURS = 0.05


class Start(Strict):
    """How a stage was begun."""

    weights: Literal["initial", "earlier", "other run"] = "initial"
    """`earlier` are those of the result that the stage replaces. Stage 3 always starts from stage 2's."""
    parents: dict[str, str] = Field(default_factory=dict)
    """The hashes of those weights."""
    run: str | None = None
    """The other run's folder."""
    fraction: float = 1
    """How much of a training from the start the stage needs. One that only has to take in a change needs less."""
    is_shortened: bool = False
    """Whether it takes that fraction of its length. It does not if the command gave it one."""
    new_episodes: list[str] = Field(default_factory=list)
    """Those that the earlier weights were not trained on, by their names in the record."""
    earlier_steps: int = 0
    training: float | None = None
    """The time at which the training was asked for. Stages with the same one share their hours."""

    def steps_of(self, full: int) -> int:
        return min(full, max(LEAST_STEPS, round(self.fraction * full))) if self.is_shortened else full

    def hours_of(self, full: float) -> float:
        return min(full, max(LEAST_HOURS, self.fraction * full)) if self.is_shortened else full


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
