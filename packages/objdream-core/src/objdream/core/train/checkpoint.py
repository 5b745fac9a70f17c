"""A stage's trained weights and optimiser state, stored whole, so that any number of processes can go on from them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from objdream.core.models.pretrained import check_weights
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.artifacts import Header, read_tensors, save_artifact
from objdream.core.train.optimisers import Muon, WeightAverage, laid_out_like

MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # and whether each has a sign
QUANTISED_PARTS = ("codes", "scale", "qmap")


def gather_tensors(tensors: Mapping[str, Tensor], distributed: DistributedContext) -> dict[str, Tensor]:
    """Whole and on the host for the leader, and nothing for the others, all of whom must call this."""
    wholes = ((name, each.full_tensor() if isinstance(each, DTensor) else each) for name, each in tensors.items())
    return {name: whole.detach().cpu() for name, whole in wholes if distributed.is_main}


def save_checkpoint(
    path: Path, header: Header, model: nn.Module, optimisers: Sequence[Any], distributed: DistributedContext
) -> None:
    tensors: dict[str, Tensor] = {f"model.{name}": weight.detach() for name, weight in trained_weights(model).items()}
    for index, (optimiser, parameter) in enumerate(_in_order(optimisers)):
        for name, value in optimiser.state[parameter].items():
            parts = {f".{part}": getattr(value, part) for part in QUANTISED_PARTS if hasattr(value, part)}
            tensors |= {f"optimiser.{index}.{name}{part}": each for part, each in (parts or {"": value}).items()}
    tensors = gather_tensors(tensors, distributed)
    if distributed.is_main:
        save_artifact(path, header, tensors)


@torch.no_grad()
def load_checkpoint(path: Path, model: nn.Module, optimisers: Sequence[Any]) -> None:
    tensors, trained = read_tensors(path, "pt"), trained_weights(model)
    weights = {key.removeprefix("model."): tensor for key, tensor in tensors.items() if key.startswith("model.")}
    check_weights(trained, weights, path)
    for name, parameter in trained.items():
        _fill(parameter, weights[name])
    for index, (optimiser, parameter) in enumerate(_in_order(optimisers)):
        if isinstance(optimiser, WeightAverage):  # which may have been turned on since
            _fill(optimiser.state[parameter]["exp_avg"], tensors.get(f"optimiser.{index}.exp_avg", parameter))
            continue
        if isinstance(optimiser, Muon):
            momentum = laid_out_like(parameter, tensors[f"optimiser.{index}.exp_avg"])
            optimiser.state[parameter] = {"exp_avg": momentum.clone()}
            continue
        is_quantised = not isinstance(optimiser, torch.optim.AdamW)
        state = {"step": tensors[f"optimiser.{index}.step"].to("cpu" if is_quantised else parameter.device, copy=True)}
        for name, signed in MOMENTS.items():
            key = f"optimiser.{index}.{name}"
            state[name] = optimiser._new_buffer(parameter, signed) if is_quantised else torch.zeros_like(parameter)
            if key in tensors:
                _fill(state[name], tensors[key])
            else:
                from torchao.optim.subclass_8bit import OptimState8bit

                stored = OptimState8bit(
                    *(tensors[f"{key}.{part}"].to(parameter.device) for part in QUANTISED_PARTS), signed
                )
                _fill(state[name], stored if is_quantised else stored.dequantize())
        optimiser.state[parameter] = state


def _fill(own: Tensor, whole: Tensor) -> None:
    own.copy_(laid_out_like(own, whole))


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _in_order(optimisers: Sequence[Any]) -> Iterator[tuple[Any, Tensor]]:
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            yield from ((optimiser, parameter) for parameter in group["params"])
