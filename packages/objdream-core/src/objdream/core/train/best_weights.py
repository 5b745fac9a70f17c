"""Keeping the weights that have done best on held-out actions."""

import math
from pathlib import Path

from objdream.core.storage.artifacts import Header, read_header, save_artifact
from objdream.core.storage.run import Run
from objdream.core.train.checkpoint import gather_tensors, trained_weights
from objdream.core.train.stage import Stage


def best_path(run: Run, number: int) -> Path:
    return run.checkpoint(number).with_name(f"best{number}.safetensors")


class BestWeights:
    """Its file says which step it holds, so that it need not be written together with a checkpoint."""

    def __init__(self, stage: Stage, begun: float, changes: int) -> None:
        """`begun` and the number of `changes` since tell whether the file is of weights that are still wanted."""
        self.changes = changes
        self.stage = stage
        self.begun = begun
        self.path = best_path(stage.run, stage.number)
        info = read_header(self.path).info if self.path.exists() else {}
        is_own = info.get("begun") == begun and info.get("changes", 0) == changes
        self.step: int | None = info["step"] if is_own else None
        self.error: float = info["action_error"] if is_own else math.inf

    def offer(self, step: int, error: float) -> None:
        """Stores the model's present weights if their `error` is the lowest yet. Every process must call this."""
        if not error < self.error:
            return
        self.step = step
        self.error = error
        weights = gather_tensors(trained_weights(self.stage.model), self.stage.distributed)
        if self.stage.distributed.is_main:
            info = {"begun": self.begun, "changes": self.changes, "step": step, "action_error": error}
            save_artifact(self.path, Header(kind="best weights", config=self.stage.config, info=info), weights)
