"""Estimates of the memory that training takes, and the ways of saving some."""

import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn

USABLE_FRACTION = 0.92  # of a device's memory. The rest goes to its context and to fragmentation.
SMALL_MICRO_BATCH = 4  # Fewer samples leave a GPU idle, so every other saving is tried first.
SAVED_PER_FEATURE = 1.5  # values kept for the backward pass, for each input and output feature of a linear layer


class MemoryFootprint(NamedTuple):
    """A stage's number of trainable parameters, and the bytes that it needs in memory and on disk."""

    trained: int  # the number of trainable parameters
    frozen_bytes: float
    sample_bytes: float  # the activations of one sample
    checkpointed_bytes: float  # the activations of one sample, with activation checkpointing
    artifact_bytes: float
    cache_bytes: float
    gathered: int = 0  # the trainable parameters outside the stage's `layers`, which FSDP gathers all at once


class MemoryPlan(NamedTuple):
    """One way of computing a stage. Only `optimiser_bits` changes the result by more than rounding."""

    micro_batch: int
    checkpointing: bool = False
    sharding: bool = False
    optimiser_bits: int = 32

    def memory(self, footprint: MemoryFootprint, processes: int, dtype: torch.dtype, averaging: bool) -> float:
        """Estimates the bytes needed on each device.

        `averaging` says whether a running average of the weights is kept.
        """
        state = footprint.trained * (4 + 4 + 2 * self.optimiser_bits / 8)  # weights, gradients and AdamW's moments
        if self.sharding:
            state = state / processes + footprint.gathered * (4 + 4)
        copies = footprint.trained * (2 * (dtype == torch.bfloat16) + 4 * averaging)
        sample = footprint.checkpointed_bytes if self.checkpointing else footprint.sample_bytes
        return state + copies + footprint.frozen_bytes + self.micro_batch * sample

    def describe(self, processes: int) -> str:
        features = {
            f"{self.micro_batch} samples a pass": True,
            f"{'FSDP2' if self.sharding else 'DDP'} over {processes} processes": processes > 1,
            "activation checkpointing": self.checkpointing,
            "8-bit optimiser state": self.optimiser_bits == 8,
        }
        return ", ".join(feature for feature, is_used in features.items() if is_used)


def activation_bytes(module: nn.Module, tokens: int, dtype: torch.dtype) -> float:
    """Estimates the activations that `module` keeps for the backward pass, from the widths of its linear layers."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    features = sum(layer.in_features + layer.out_features for layer in layers)
    return SAVED_PER_FEATURE * features * tokens * dtype.itemsize


def device_memory(device: torch.device) -> float:
    """Returns the bytes that one training process can use, based on the total memory and not on what is free now.

    Processes on a CPU get equal parts of the machine's memory.
    """
    if device.type == "cuda":
        return USABLE_FRACTION * torch.cuda.get_device_properties(device).total_memory
    return USABLE_FRACTION * psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def candidate_plans(samples: int, processes: int, on_gpu: bool, fixed: dict[str, Any]) -> list[MemoryPlan]:
    """Lists the plans for a batch of `samples` in each process, from the fastest to the one that needs least memory.

    A field that has a value other than None in `fixed` has that value in every plan.
    """
    options: dict[str, Sequence[Any]] = {
        "micro_batch": sorted({-(-samples // passes) for passes in range(1, samples + 1)}),
        "checkpointing": (False, True),
        "sharding": (False, True) if processes > 1 else (False,),
        "optimiser_bits": (32, 8) if on_gpu else (32,),
    }
    options |= {name: [value] for name, value in fixed.items() if value is not None}
    plans = [
        MemoryPlan(min(micro_batch, samples), checkpointing, sharding and processes > 1, bits)
        for micro_batch, checkpointing, sharding, bits in itertools.product(*options.values())
    ]

    def slowness(plan: MemoryPlan) -> tuple[Any, ...]:
        leaves_gpu_idle = plan.micro_batch < min(samples, SMALL_MICRO_BATCH)
        return leaves_gpu_idle, plan.optimiser_bits == 8, plan.checkpointing, plan.sharding, -plan.micro_batch

    return sorted((plan for plan in plans if not (plan.sharding and plan.optimiser_bits == 8)), key=slowness)
