"""Checkpoints: a stage's trainable weights and optimiser state.

Tensors are stored unsharded, so any number of processes can resume from them. The file is safetensors, because
`torch.distributed.checkpoint` pickles its metadata, and ObjDream never unpickles a user's file.
"""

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

MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # AdamW's moments, and whether each can be negative
QUANTISED_PARTS = ("codes", "scale", "qmap")


def gather_tensors(tensors: Mapping[str, Tensor], distributed: DistributedContext) -> dict[str, Tensor]:
    """Returns the tensors unsharded and on the CPU in the main process, and an empty dictionary in the others.

    Every process must call this.
    """
    gathered = {}
    for name, tensor in tensors.items():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if distributed.is_main:
            gathered[name] = whole.detach().cpu()
    return gathered


def save_checkpoint(
    path: Path, header: Header, model: nn.Module, optimisers: Sequence[Any], distributed: DistributedContext
) -> None:
    """Writes a checkpoint from the main process. Every process must call this."""
    tensors: dict[str, Tensor] = {f"model.{name}": weight.detach() for name, weight in trained_weights(model).items()}
    for index, (optimiser, parameter) in enumerate(_in_order(optimisers)):
        for name, value in optimiser.state[parameter].items():
            parts = {f".{part}": getattr(value, part) for part in QUANTISED_PARTS if hasattr(value, part)}
            tensors |= {f"optimiser.{index}.{name}{part}": tensor for part, tensor in (parts or {"": value}).items()}
    tensors = gather_tensors(tensors, distributed)
    if distributed.is_main:
        save_artifact(path, header, tensors)


@torch.no_grad()
def load_checkpoint(path: Path, model: nn.Module, optimisers: Sequence[Any]) -> None:
    """Loads a checkpoint into the model and its optimisers. AdamW's state is converted between 8 and 32 bits."""
    tensors = read_tensors(path, "pt")
    trained = trained_weights(model)
    weights = {key.removeprefix("model."): tensor for key, tensor in tensors.items() if key.startswith("model.")}
    check_weights(trained, weights, path)
    for name, parameter in trained.items():
        _fill(parameter, weights[name])
    for index, (optimiser, parameter) in enumerate(_in_order(optimisers)):
        if isinstance(optimiser, WeightAverage):  # The checkpoint has no average if that was turned on later.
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


def _fill(target: Tensor, whole: Tensor) -> None:
    target.copy_(laid_out_like(target, whole))


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
    """Returns the model's parameters that are not frozen."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _in_order(optimisers: Sequence[Any]) -> Iterator[tuple[Any, Tensor]]:
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            yield from ((optimiser, parameter) for parameter in group["params"])
