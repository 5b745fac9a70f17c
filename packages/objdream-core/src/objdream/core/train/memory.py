"""Fitting a stage into memory and onto the disk, by estimate, before any long work."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn

USABLE = 0.92  # of a device's memory: the rest goes to its context and to fragmentation
SMALL_MICRO_BATCH = 4  # fewer samples leave a GPU idle, so every other saving comes first
SAVED_PER_FEATURE = 1.5  # values kept for the backward pass, for each input and output feature of a linear layer


class MemoryFootprint(NamedTuple):
    trained: int  # parameters
    frozen_bytes: float
    sample_bytes: float  # the activations of one sample
    checkpointed_bytes: float  # the same with activation checkpointing
    artifact_bytes: float
    cache_bytes: float


class MemoryPlan(NamedTuple):
    """How a stage is computed. Only the optimiser's bits change its result beyond rounding."""

    micro_batch: int
    checkpointing: bool = False
    sharding: bool = False
    optimiser_bits: int = 32

    def memory(self, footprint: MemoryFootprint, processes: int, dtype: torch.dtype) -> float:
        """Bytes on each device."""
        state = footprint.trained * (4 + 4 + 2 * self.optimiser_bits / 8)  # weights, gradients and AdamW's moments
        copies = footprint.trained * 2 * (dtype == torch.bfloat16)
        sample = footprint.checkpointed_bytes if self.checkpointing else footprint.sample_bytes
        return state / (processes if self.sharding else 1) + copies + footprint.frozen_bytes + self.micro_batch * sample

    def describe(self, processes: int) -> str:
        ways = {
            f"{self.micro_batch} samples a pass": True,
            f"{'FSDP2' if self.sharding else 'DDP'} over {processes} processes": processes > 1,
            "activation checkpointing": self.checkpointing,
            "8-bit optimiser state": self.optimiser_bits == 8,
        }
        return ", ".join(way for way, used in ways.items() if used)


def activation_bytes(module: nn.Module, tokens: int, dtype: torch.dtype) -> float:
    features = sum(each.in_features + each.out_features for each in module.modules() if isinstance(each, nn.Linear))
    return SAVED_PER_FEATURE * features * tokens * dtype.itemsize


def device_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return USABLE * torch.cuda.get_device_properties(device).total_memory
    return USABLE * psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def candidate_plans(samples: int, processes: int, on_gpu: bool, fixed: dict[str, Any]) -> Iterator[MemoryPlan]:
    """For `samples` a process, from the fastest to the most sparing. What is `fixed` and not None is kept."""
    choices: dict[str, Sequence[Any]] = {
        "micro_batch": sorted({-(-samples // parts) for parts in range(1, samples + 1)}),
        "checkpointing": (False, True),
        "sharding": (False, True) if processes > 1 else (False,),
        "optimiser_bits": (32, 8) if on_gpu else (32,),
    } | {name: [value] for name, value in fixed.items() if value is not None}
    plans = (MemoryPlan(*values) for values in itertools.product(*choices.values()))
    plans = (
        each._replace(micro_batch=min(each.micro_batch, samples), sharding=each.sharding and processes > 1)
        for each in plans
    )

    def cost(plan: MemoryPlan) -> tuple[Any, ...]:
        starved = plan.micro_batch < min(samples, SMALL_MICRO_BATCH)
        return starved, plan.optimiser_bits == 8, plan.checkpointing, plan.sharding, -plan.micro_batch

    return iter(sorted((each for each in plans if not (each.sharding and each.optimiser_bits == 8)), key=cost))
