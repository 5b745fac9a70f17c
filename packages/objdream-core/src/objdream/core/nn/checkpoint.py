"""A stage's trained weights and optimiser state, stored whole, so that any number of processes can go on from them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from objdream.core.artifacts import Header, read_tensors, save_artifact
from objdream.core.nn.pretrained import check_weights
from objdream.core.nn.team import Team

BETAS, WEIGHT_DECAY = (0.9, 0.95), 1e-8  # StarVLA's recipe
MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # and whether each has a sign
QUANTISED_PARTS = ("codes", "scale", "qmap")


def make_optimiser(groups: list[dict[str, Any]], bits: int) -> torch.optim.Optimizer:
    if bits == 32:
        return torch.optim.AdamW(groups, betas=BETAS, weight_decay=WEIGHT_DECAY, fused=True)
    from torchao.optim import AdamW8bit

    return AdamW8bit(groups, betas=BETAS, weight_decay=WEIGHT_DECAY)


def gathered(tensors: Mapping[str, Tensor], team: Team) -> dict[str, Tensor]:
    """Whole and on the host for the leader, and nothing for the others, all of whom must call this."""
    wholes = ((name, each.full_tensor() if isinstance(each, DTensor) else each) for name, each in tensors.items())
    return {name: whole.detach().cpu() for name, whole in wholes if team.leads}


def save_checkpoint(path: Path, header: Header, model: nn.Module, optimiser: torch.optim.Optimizer, team: Team) -> None:
    tensors: dict[str, Tensor] = {f"model.{name}": weight.detach() for name, weight in _trained(model).items()}
    for index, parameter in enumerate(_in_order(optimiser)):
        for name, value in optimiser.state[parameter].items():
            parts = {f".{part}": getattr(value, part) for part in QUANTISED_PARTS if hasattr(value, part)}
            tensors |= {f"optimiser.{index}.{name}{part}": each for part, each in (parts or {"": value}).items()}
    tensors = gathered(tensors, team)
    if team.leads:
        save_artifact(path, header, tensors)


@torch.no_grad()
def load_checkpoint(path: Path, model: nn.Module, optimiser: Any) -> None:
    tensors, trained = read_tensors(path, "pt"), _trained(model)
    weights = {key.removeprefix("model."): tensor for key, tensor in tensors.items() if key.startswith("model.")}
    check_weights(trained, weights, path)
    for name, parameter in trained.items():
        _fill(parameter, weights[name])
    is_quantised = not isinstance(optimiser, torch.optim.AdamW)
    for index, parameter in enumerate(_in_order(optimiser)):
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
    if isinstance(own, DTensor):
        own.copy_(distribute_tensor(whole, own.device_mesh, own.placements, src_data_rank=None))
    else:
        own.copy_(whole if whole.device == own.device else whole.to(own.device))


def _trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _in_order(optimiser: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]
