"""Applying activation checkpointing, DDP or FSDP to a stage's model, from outside that model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from objdream.core.runtime.device import autocast
from objdream.core.train.memory import MemoryPlan
from objdream.core.train.stage import Stage


class _MethodCaller(nn.Module):
    """A module whose forward pass calls any method of a stage, since DDP and FSDP act only on a forward pass."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage
        self.model = stage.model

    def forward(self, method: Callable[..., Any], *arguments: Any) -> Any:
        with autocast(self.stage.config):
            return method(*arguments)


class ParallelModel:
    """A stage's model, wrapped as its memory plan says. Every use of the weights must go through `forward`."""

    def __init__(self, stage: Stage, plan: MemoryPlan) -> None:
        world_size = stage.distributed.world_size
        self.is_sharded = plan.sharding
        self.accelerator = Accelerator(
            cpu=stage.device.type == "cpu" and world_size > 1,
            device_placement=False,
            log_with=list(stage.config.training.loggers),
            project_dir=stage.run.folder / "logs" / f"stage{stage.number}",
            kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)],
        )
        self.forward: Any = _MethodCaller(stage)
        """Call it as `forward(stage.method, *arguments)`."""
        layers = [module for module in stage.model.modules() if isinstance(module, stage.layers)]
        if plan.checkpointing:
            for layer in layers:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        if plan.sharding:  # This uses torch directly, because accelerate shards only on GPUs.
            mesh = init_device_mesh(stage.device.type, (world_size,))
            precision = MixedPrecisionPolicy(stage.dtype, torch.float32, cast_forward_inputs=False)
            for layer in layers:
                fully_shard(layer, mesh=mesh, mp_policy=precision)
            fully_shard(self.forward, mesh=mesh, reshard_after_forward=True)
        else:
            self.forward = self.accelerator.prepare_model(self.forward.to(stage.device))

    def accumulating(self, more: bool) -> AbstractContextManager[Any]:
        """Returns a context in which DDP does not synchronise gradients, if `more` micro-batches follow.

        FSDP always synchronises them, to save memory.
        """
        return self.accelerator.no_sync(self.forward) if more and not self.is_sharded else nullcontext()
