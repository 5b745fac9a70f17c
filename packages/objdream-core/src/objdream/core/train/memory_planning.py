"""Choosing the fastest way of computing a stage that fits into the device's memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.train.memory import MemoryFootprint, MemoryPlan, candidate_plans, device_memory
from objdream.core.train.stage import Stage


def plan_memory(stage: Stage) -> MemoryPlan:
    """Returns the fastest plan that fits the device's memory, or raises an error that suggests other settings."""
    if stage.config.training.sharding and stage.config.training.optimiser_bits == 8:
        raise ObjDreamError(
            "training.sharding cannot be combined with training.optimiser_bits=8: "
            "add --set training.sharding=false or --set training.optimiser_bits=32",
            ErrorCode.INVALID_SETTING,
        )
    if plan := fastest_plan(stage, stage.footprint()):
        return plan
    gigabytes = device_memory(stage.device) / 1e9
    raise ObjDreamError(
        f"stage {stage.number} would not fit in this device's {gigabytes:.0f} GB: {_advice(stage)}",
        ErrorCode.OUT_OF_RESOURCES,
    )


def fastest_plan(stage: Stage, footprint: MemoryFootprint, ignore_settings: bool = False) -> MemoryPlan | None:
    """Returns the fastest plan with which `footprint` fits the device's memory, or None.

    The plan keeps any memory setting that the user gave, such as `micro_batch`, unless `ignore_settings` is true.
    """
    processes = stage.distributed.world_size
    fixed = ({} if ignore_settings else _users_choices(stage)) | stage.fixed_plan()
    available = device_memory(stage.device)
    for plan in candidate_plans(stage.schedule.batch_size // processes, processes, stage.device.type == "cuda", fixed):
        if plan.memory(footprint, processes, stage.dtype, stage.settings.averaging) <= available:
            return plan
    return None


@contextmanager
def explain_out_of_memory(stage: Stage) -> Iterator[None]:
    """Turns torch's out-of-memory error into one that names the setting to lower."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        setting = f"stage{stage.number}.{'micro_batch' if stage.number > 1 else 'batch_size'}"
        raise ObjDreamError(
            "the GPU is out of memory: stop other programs that use the GPU, "
            f"or set {setting} below {plan_memory(stage).micro_batch}",
            ErrorCode.OUT_OF_RESOURCES,
        ) from error


def _users_choices(stage: Stage) -> dict[str, Any]:
    fields = set(MemoryPlan._fields)
    return stage.config.training.model_dump(include=fields) | stage.settings.model_dump(include=fields)


def _advice(stage: Stage) -> str:
    plan = fastest_plan(stage, stage.footprint(), ignore_settings=True)
    if plan is None:
        return stage.memory_advice() or "choose a smaller --preset"
    chosen = _users_choices(stage)
    options = []
    for name, value in plan._asdict().items():
        if chosen.get(name) not in (None, value):
            section = "training" if hasattr(stage.config.training, name) else f"stage{stage.number}"
            options.append(f"--set {section}.{name}={str(value).lower()}")
    return "add " + " ".join(options)
