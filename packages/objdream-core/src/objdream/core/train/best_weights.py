"""Keeping the weights that have the lowest action error on held-out episodes."""

import math
from pathlib import Path

from objdream.core.storage.artifacts import Header, read_header, save_artifact
from objdream.core.storage.run import Run
from objdream.core.train.checkpoint import gather_tensors, trained_weights
from objdream.core.train.stage import Stage


def best_path(run: Run, number: int) -> Path:
    return run.checkpoint(number).with_name(f"best{number}.safetensors")


class BestWeights:
    """The file with a stage's best weights so far. It stores its own step, and so is independent of the checkpoint."""

    def __init__(self, stage: Stage, begun: float, changes: int) -> None:
        """Reads the step and the error of the stored weights, if they belong to this training.

        `begun` is the training's start time, and `changes` counts the changes of settings or episodes made during it. A
        file that stores other values for these two is ignored.
        """
        self.stage = stage
        self.training = {"begun": begun, "changes": changes}
        self.path = best_path(stage.run, stage.number)
        info = read_header(self.path).info if self.path.exists() else {}
        is_current = info.get("begun") == begun and info.get("changes", 0) == changes
        self.step: int | None = info["step"] if is_current else None
        self.error: float = info["action_error"] if is_current else math.inf

    def update(self, step: int, error: float) -> None:
        """Stores the model's current weights if their `error` is the lowest so far. Every process must call this."""
        if not error < self.error:
            return
        self.step = step
        self.error = error
        weights = gather_tensors(trained_weights(self.stage.model), self.stage.distributed)
        if self.stage.distributed.is_main:
            info = self.training | {"step": step, "action_error": error}
            save_artifact(self.path, Header(kind="best weights", config=self.stage.config, info=info), weights)
