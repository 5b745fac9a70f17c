"""The parts of a policy that are exported, with inputs to trace and check them on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from objdream.encoder.perception import EncoderStep
from objdream.vla import Policy
from objdream.vla.expert import ActionExpert

GRAPHS: dict[str, type[EncoderStep] | type[ActionExpert]] = {"encoder": EncoderStep, "expert": ActionExpert}

Call = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Graph:
    name: str
    module: nn.Module
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


def record_graphs(policy: Policy, images: dict[str, np.ndarray] | None = None) -> list[Graph]:
    """Each graph, with what went in and came out on the second call of a rollout: one with history."""
    modules: dict[str, Any] = {"expert": policy.model.expert}
    if policy.perception:
        modules["encoder"] = policy.perception.step
    calls: dict[str, tuple[Sequence[Tensor], Any]] = {}
    spec, rng = policy.spec, np.random.default_rng(0)
    images = images or {
        camera: rng.integers(256, size=(*size, 3), dtype=np.uint8) for camera, size in spec.cameras.items()
    }
    instruction, (phrases, *_) = next(iter(spec.phrases.entries.items()))
    hooks = [
        module.register_forward_hook(lambda _, inputs, outputs, name=name: calls.update({name: (inputs, outputs)}))
        for name, module in modules.items()
    ]
    rollout = policy.start(instruction, phrases, seed=0)
    actions = rollout.act(images, spec.states.centre)
    rollout.act(images, spec.states.centre, committed=actions[: min(1, spec.horizon - 1)])
    for hook in hooks:
        hook.remove()
    return [
        Graph(name, modules[name], _named(GRAPHS[name].INPUTS, inputs), _named(GRAPHS[name].OUTPUTS, outputs))
        for name, (inputs, outputs) in sorted(calls.items())
    ]


def _named(names: Sequence[str], tensors: Sequence[Tensor] | Tensor) -> dict[str, Tensor]:
    """Copies, since tensors made in inference mode cannot be traced."""
    tensors = [tensors] if isinstance(tensors, Tensor) else tensors
    return {name: tensor.clone() for name, tensor in zip(names, tensors, strict=True)}


def largest_error(call: Call, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> float:
    """The largest difference from `outputs`, relative to an output's size if that is over 1. NaN is infinite."""
    errors = []
    for actual, expected in zip(call(*inputs.values()), outputs.values(), strict=True):
        actual, expected = actual.float().cpu(), expected.float().cpu()
        errors.append((actual - expected).abs().max() / expected.abs().max().clamp(min=1))
    return float(torch.stack(errors).nan_to_num(torch.inf).max())
