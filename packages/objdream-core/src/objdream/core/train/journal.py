"""What an unfinished training must remember from one command to the next, apart from its checkpoints."""

from typing import Literal

from pydantic import Field

from objdream.core.config.schema import Strict
from objdream.core.storage.artifacts import Document
from objdream.core.storage.layout import CHECKPOINTS
from objdream.core.storage.run import Run

# Fine-tuning is never shortened to less than these lengths.
LEAST_STEPS = 100
LEAST_HOURS = 0.05


class StageStart(Strict):
    """A record of how a stage was started: from which weights, and for how long."""

    weights: Literal["initial", "earlier", "other run"] = "initial"
    """Where the weights come from. `earlier` means the result that the stage replaces, which it then fine-tunes.

    Stage 3 has `initial` here, since it always starts from stage 2's result.
    """
    parents: dict[str, str] = Field(default_factory=dict)
    """The hashes of the starting weights."""
    run: str | None = None
    """The folder of the other run, if the weights come from one."""
    fraction: float = 1
    """The fraction of a full training that the stage needs. Fine-tuning on a few new episodes needs a small one."""
    is_shortened: bool = False
    """Whether the stage's length is cut to that fraction. It is not cut if the command gave a length."""
    new_episodes: list[str] = Field(default_factory=list)
    """The episodes that the earlier weights were not trained on, by their names in the `EpisodeRecord`."""
    earlier_steps: int = 0
    """The number of steps for which the earlier weights had been trained."""
    training: float | None = None
    """The Unix time at which the training was asked for. Stages with the same value share one time budget."""

    def steps_of(self, full_steps: int) -> int:
        """Returns the number of steps that the stage takes, if a training from the start would take `full_steps`."""
        if not self.is_shortened:
            return full_steps
        return min(full_steps, max(LEAST_STEPS, round(self.fraction * full_steps)))

    def hours_of(self, full_hours: float) -> float:
        """Returns the hours that the stage takes, if a training from the start would take `full_hours`."""
        if not self.is_shortened:
            return full_hours
        return min(full_hours, max(LEAST_HOURS, self.fraction * full_hours))


class StageSpeed(Strict):
    """The measured times of the parts of a stage, on one machine."""

    loading_s: float
    step_s: float
    frame_s: dict[str, float]
    """The time to cache one frame, by the name of the cache."""


class Journal(Document):
    """The file beside the checkpoints that says how each stage was started."""

    FILE = "journal.json"

    starts: dict[int, StageStart] = Field(default_factory=dict)
    restart: str | None = None
    """A hash of the `--restart` command that is unfinished. If that command is given again, it resumes."""
    speeds: dict[str, StageSpeed] = Field(default_factory=dict)
    """The measured speeds, by a hash of the stage, its settings and the machine. A resumed training reuses them."""

    @classmethod
    def of_run(cls, run: Run) -> "Journal":
        return cls.load(run.results / CHECKPOINTS)

    def store(self, run: Run) -> None:
        self.save(run.results / CHECKPOINTS)


def starting_weights(run: Run, stage: int) -> Run:
    """Returns a `Run` for the folder that holds a copy of the stage's starting weights. The folder might not exist.

    The copy is needed because a LoRA checkpoint does not contain the frozen weights.
    """
    return Run(run.results / CHECKPOINTS / f"start{stage}", run.config)
