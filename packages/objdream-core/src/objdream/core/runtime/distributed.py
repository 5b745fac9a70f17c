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

TIMEOUT = timedelta(days=7)  # one process can take far longer than another over its part of a dataset

Item = TypeVar("Item")


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank among the training processes, and the collective operations between them.

    The default instance stands for a single process, for which the operations need no communication.
    """

    rank: int = 0
    world_size: int = 1
    group: Any = None
    """The gloo process group, which carries Python objects and CPU tensors."""

    @property
    def is_main(self) -> bool:
        """Whether this process has rank 0. Only that process writes the files that all processes have in common."""
        return self.rank == 0

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        """Returns the items that this process is responsible for."""
        return items[self.rank :: self.world_size]

    def gather(self, value: Item) -> list[Item]:
        """Waits for all processes, and returns the `value` of every process in the order of their ranks."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def sum(self, values: Tensor) -> Tensor:
        """Sums `values` over all processes, in place, and returns the tensor."""
        if self.world_size > 1:
            dist.all_reduce(values, group=self.group if values.is_cpu else None)
        return values

    def gather_with_gradient(self, rows: Tensor) -> Tensor:
        """Concatenates the `rows` of all processes, for a loss that needs the whole batch, such as a contrastive loss.

        Gradients flow only into this process's rows, multiplied by the number of processes. Averaging the gradients
        over the processes therefore gives the gradient of the loss on the whole batch.
        """
        parts = [part.to(rows.device) for part in self.gather(rows.detach().cpu())]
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
            dist.init_process_group("nccl" if pick_device(run.config).type == "cuda" else "gloo", timeout=TIMEOUT)
            stack.callback(dist.destroy_process_group)
            distributed = DistributedContext(
                dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=TIMEOUT)
            )
        if distributed.is_main:
            stack.enter_context(run.locked())
        distributed.barrier()
        yield distributed
        distributed.barrier()
