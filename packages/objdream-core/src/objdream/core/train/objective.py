"""Computing a stage's losses over a whole batch, which may be split into micro-batches and among processes."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.train.memory import MemoryPlan
from objdream.core.train.parallel import ParallelModel
from objdream.core.train.stage import Stage


class Objective:
    """The batches and losses of a prepared stage. Neither depends on how a batch is split."""

    def __init__(self, stage: Stage, plan: MemoryPlan) -> None:
        self.stage = stage
        self.distributed = stage.distributed
        self.parallel = ParallelModel(stage, plan)
        rows = np.arange(stage.schedule.batch_size)[self.distributed.rank :: self.distributed.world_size]
        self.micro_batch_rows = np.array_split(rows, -(-len(rows) // plan.micro_batch))

    def sample(self, step: int, validating: bool = False) -> list[Any]:
        """Returns this process's micro-batches for a step.

        With `validating`, the samples are not regularised, and come from the held-out episodes if there are any.
        """
        # All randomness follows from the step's number, so a resumed training equals one that was never interrupted.
        rng = np.random.default_rng([self.stage.config.seed, self.stage.number, step])
        return self.stage.sample(step, rng, self.micro_batch_rows, validating)

    def losses(self, micro_batches: list[Any], progress: float) -> dict[str, Tensor]:
        """Returns the loss terms of the whole batch, and their `total`. Every process must call this.

        `progress` is the fraction of the stage that is done.

        If gradients are enabled, it also runs the backward pass, which adds to the parameters' gradients.
        """
        counted = [self.stage.counts(batch) for batch in micro_batches]
        counts = torch.stack([torch.stack(list(by_term.values())) for by_term in counted]).float()
        weights = counts / self.distributed.sum(counts.sum(0)).clamp(min=1)
        sums: dict[str, Tensor] = {}
        for index, batch in enumerate(micro_batches):
            with self.parallel.accumulating(more=index + 1 < len(micro_batches)):
                weight_of = dict(zip(counted[index], weights[index], strict=True))
                terms = self.parallel.forward(self.stage.losses, batch, progress)
                terms = {name: term * weight_of[name] for name, term in terms.items()}
                terms = {"total": torch.stack(list(terms.values())).sum()} | terms
                if torch.is_grad_enabled():
                    # DDP and FSDP average gradients over the processes, and these terms are meant to be added up.
                    self.parallel.accelerator.backward(terms["total"] * self.distributed.world_size)
            sums = {name: sums.get(name, 0) + term.detach() for name, term in terms.items()}
        return dict(zip(sums, self.distributed.sum(torch.stack(list(sums.values()))), strict=True))

    def action_error(self, micro_batches: list[Any]) -> float | None:
        """Returns the mean action error over all processes' micro-batches, or None if the stage trains no actions."""
        errors = [self.parallel.forward(self.stage.action_error, batch) for batch in micro_batches]
        if errors[0] is None:
            return None
        counts = torch.stack([self.stage.counts(batch)["action"] for batch in micro_batches])
        weighted = (torch.stack(errors) * counts).sum()
        total, count = self.distributed.sum(torch.stack([weighted, counts.sum()])).tolist()
        return total / count

    def require_finite(self, values: dict[str, Tensor], step: int) -> dict[str, float]:
        """Returns the `values` as floats, or raises an error if any is NaN or infinite."""
        numbers = torch.stack(list(values.values())).tolist()
        if not all(map(math.isfinite, numbers)):
            raise ObjDreamError(
                f"the loss is not finite at step {step}: try a lower stage{self.stage.number}.learning_rate",
                ErrorCode.NOT_FINITE,
            )
        return dict(zip(values, numbers, strict=True))
