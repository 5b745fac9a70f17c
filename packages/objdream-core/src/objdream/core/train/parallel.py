"""Checkpointing activations and spreading a stage over processes, applied from outside its model."""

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
from objdream.core.train.stage import Stage


class _Objective(nn.Module):
    """DDP and FSDP act on a module's forward, so all that touches the weights goes through this one."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage, self.model = stage, stage.model

    def forward(self, method: Callable[..., Any], *arguments: Any) -> Any:
        with autocast(self.stage.config):
            return method(*arguments)


class Parallel:
    def __init__(self, stage: Stage) -> None:
        plan, distributed, device = stage.plan, stage.distributed, stage.device
        self.accelerator = Accelerator(
            cpu=device.type == "cpu" and distributed.world_size > 1,
            device_placement=False,
            log_with=list(stage.config.training.loggers),
            project_dir=stage.run.folder / "logs" / f"stage{stage.number}",
            kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)],
        )
        self.objective: Any = _Objective(stage)
        layers = [module for module in stage.model.modules() if isinstance(module, stage.layers)]
        for layer in layers if plan.checkpointing else ():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        if plan.sharding:  # by torch itself, since accelerate shards only on GPUs
            mesh = init_device_mesh(device.type, (distributed.world_size,))
            precision = MixedPrecisionPolicy(stage.dtype, torch.float32, cast_forward_inputs=False)
            for layer in layers:
                fully_shard(layer, mesh=mesh, mp_policy=precision)
            fully_shard(self.objective, mesh=mesh, reshard_after_forward=True)
        else:
            self.objective = self.accelerator.prepare_model(self.objective.to(device))
        self.is_sharded = plan.sharding

    def accumulating(self, more: bool) -> AbstractContextManager[Any]:
        """While `more` parts of a batch follow, DDP need not share gradients. FSDP does, to keep only its shards."""
        return self.accelerator.no_sync(self.objective) if more and not self.is_sharded else nullcontext()
