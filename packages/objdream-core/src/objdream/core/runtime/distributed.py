"""Communication between the processes that torchrun starts. All of them must see the same run folder."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from objdream.core.runtime.device import pick_device
from objdream.core.storage.run import Run

JOB_TIMEOUT = timedelta(days=7)  # One process can take far longer than another over its part of a dataset.
STEP_TIMEOUT = timedelta(minutes=30)  # A process that takes longer over a training step has hung.

Item = TypeVar("Item")


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank among the training processes, and the collective operations between them.

    The default instance stands for a single process, for which the operations need no communication. `gather` and
    `barrier` wait up to `JOB_TIMEOUT`, so one of them must follow any long work. The others wait up to `STEP_TIMEOUT`.
    """

    rank: int = 0
    world_size: int = 1
    job_group: Any = None
    """The gloo process group of `gather` and `barrier`."""
    step_group: Any = None
    """The gloo process group that carries Python objects and CPU tensors during training steps."""

    @property
    def is_main(self) -> bool:
        """Whether this process has rank 0. Only that process writes the files that all processes have in common."""
        return self.rank == 0

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        """Returns the items that this process is responsible for."""
        return items[self.rank :: self.world_size]

    def gather(self, value: Item) -> list[Item]:
        """Waits for all processes, and returns the `value` of every process in the order of their ranks."""
        return self._gather(value, self.job_group)

    def _gather(self, value: Item, group: Any) -> list[Item]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group)
        return values

    def sum(self, values: Tensor) -> Tensor:
        """Sums `values` over all processes, in place, and returns the tensor."""
        if self.world_size > 1:
            dist.all_reduce(values, group=self.step_group if values.is_cpu else None)
        return values

    def gather_with_gradient(self, rows: Tensor) -> Tensor:
        """Concatenates the `rows` of all processes, for a loss that needs the whole batch, such as a contrastive loss.

        Gradients flow only into this process's rows, multiplied by the number of processes. Averaging the gradients
        over the processes therefore gives the gradient of the loss on the whole batch.
        """
        parts = [part.to(rows.device) for part in self._gather(rows.detach().cpu(), self.step_group)]
        parts[self.rank] = rows + (self.world_size - 1) * (rows - rows.detach())
        return torch.cat(parts)

    def barrier(self) -> None:
        """Waits until every process has reached this call."""
        self.gather(None)


@contextmanager
def distributed_context(run: Run) -> Iterator[DistributedContext]:
    """Sets up the process group if torchrun started several processes, and yields this process's context.

    The main process holds the run folder's lock until the block ends.
    """
    with ExitStack() as stack:
        distributed = DistributedContext()
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            backend = "nccl" if pick_device(run.config).type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=STEP_TIMEOUT)
            stack.callback(dist.destroy_process_group)
            groups = [dist.new_group(backend="gloo", timeout=timeout) for timeout in (JOB_TIMEOUT, STEP_TIMEOUT)]
            distributed = DistributedContext(dist.get_rank(), dist.get_world_size(), *groups)
        if distributed.is_main:
            stack.enter_context(run.locked())
        distributed.barrier()
        yield distributed
        distributed.barrier()
