"""The processes that torchrun started together, or one alone. They must share the run folder."""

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

PATIENCE = timedelta(days=7)  # one process's share of a dataset can take far longer than another's

Item = TypeVar("Item")


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1
    group: Any = None  # for what is on the host

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that writes what they have in common."""
        return self.rank == 0

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.world_size]

    def gather(self, value: Item) -> list[Item]:
        """Every process's `value`, once all have come this far."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def sum(self, values: Tensor) -> Tensor:
        """Over the processes, in place."""
        if self.world_size > 1:
            dist.all_reduce(values, group=self.group if values.is_cpu else None)
        return values

    def joined(self, rows: Tensor) -> Tensor:
        """Every process's rows, for a loss that each computes whole. Their mean gradient is then that loss's."""
        parts = [each.to(rows.device) for each in self.gather(rows.detach().cpu())]
        parts[self.rank] = rows + (self.world_size - 1) * (rows - rows.detach())
        return torch.cat(parts)

    def barrier(self) -> None:
        self.gather(None)


@contextmanager
def distributed_context(run: Run) -> Iterator[DistributedContext]:
    """The team, with the run's lock held by its leader."""
    with ExitStack() as stack:
        distributed = DistributedContext()
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            dist.init_process_group("nccl" if pick_device(run.config).type == "cuda" else "gloo", timeout=PATIENCE)
            stack.callback(dist.destroy_process_group)
            distributed = DistributedContext(
                dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=PATIENCE)
            )
        if distributed.is_main:
            stack.enter_context(run.locked())
        distributed.barrier()
        yield distributed
        distributed.barrier()
