"""The parts of a policy that are exported, where each plugs into its call, and inputs to trace and check them on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from objdream.encoder.frozen import Patches
from objdream.encoder.model import ObjectState
from objdream.encoder.perception import EncoderStep
from objdream.vla import Policy
from objdream.vla.model.backbones.pretrained import TokenizedInstruction
from objdream.vla.model.backbones.routed import Context
from objdream.vla.model.expert import ActionExpert
from objdream.vla.model.network import ObjDream, Observation
from objdream.vla.model.tokens import ObjectInputs
from objdream.vla.storage.calibration_samples import CalibrationSample

Runner = Callable[..., Sequence[Tensor]]


class RoutedBackbone(nn.Module):
    """The VLM with its object tokens and routing. It reads the instruction anew in every call: a graph of its own for
    that would hold a second copy of the weights."""

    INPUTS = ("ids", "instruction_mask", "images", "state", "identity", *ObjectState._fields, "valid")
    OUTPUTS = ("context", "context_mask", "importance")

    def __init__(self, model: ObjDream) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor, images: Tensor, state: Tensor, *parts: Tensor) -> list[Tensor]:
        objects = ObjectInputs(parts[0], ObjectState(*parts[1:-1]), parts[-1]) if parts else None
        return _tensors(
            self.model.uncached_context(TokenizedInstruction(ids, mask), Observation(images, state, objects))
        )


GRAPHS: dict[str, Any] = {
    "encoder": EncoderStep,
    "expert": ActionExpert,
    "reference": Patches,
    "backbone": RoutedBackbone,
}
USUAL = ("encoder", "expert")


@dataclass(frozen=True)
class Graph:
    name: str
    module: nn.Module
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


def modules_of(policy: Policy) -> dict[str, nn.Module]:
    modules = {"expert": policy.model.expert, "backbone": RoutedBackbone(policy.model).eval()}
    if policy.perception:
        modules |= {"encoder": policy.perception.step, "reference": policy.perception.reference.model}
    return modules


def release(policy: Policy, name: str) -> None:
    """Free the bulk of a graph's PyTorch weights, to make room for its export's."""
    module: Any = modules_of(policy)[name]
    bulk = policy.model.backbone if name == "backbone" else module.backbone if name == "encoder" else module
    bulk.to("meta")
    torch.cuda.empty_cache()


def attach(policy: Policy, name: str, runner: Runner) -> None:
    """Have `runner` take the place of a graph in the policy's call."""
    call = policy.call

    def contextualise(
        text: TokenizedInstruction, images: Tensor, state: Tensor, objects: ObjectInputs | None, _: object
    ) -> Any:
        layers, mask, *importance = runner(*_tensors((text, images, state, objects)))
        return Context(layers, mask), next(iter(importance), None)

    call.replaced.add(name)
    if name == "encoder":
        call.encode = runner
    elif name == "expert":
        call.denoise = lambda *inputs: runner(*inputs)[0]
    elif name == "reference" and policy.perception:
        policy.perception.reference.patches = lambda pixels: runner(pixels)[0]
    else:
        call.prefill, call.encode_images, call.address = (lambda text: text), (lambda images: images), (lambda *_: None)
        call.contextualise = contextualise


def record_graphs(policy: Policy, names: Sequence[str], observation: CalibrationSample) -> list[Graph]:
    """Each graph that the policy has, with what last went in and came out in a rollout of two calls."""
    graphs = {}

    def recording(name: str, module: nn.Module) -> Runner:
        def runner(*inputs: Tensor) -> list[Tensor]:
            outputs = _tensors(module(*inputs))
            graphs[name] = module, inputs, outputs
            return outputs

        return runner

    for name, module in modules_of(policy).items():
        if name in names:
            attach(policy, name, recording(name, module))
    instruction, images, state = observation
    rollout = policy.start(instruction, policy.spec.phrases.commonest(instruction) or [], seed=0, interlocks=False)
    rollout.act(images, state, committed=rollout.act(images, state)[: min(1, policy.horizon - 1)])
    return [
        Graph(name, module, _named(GRAPHS[name].INPUTS, inputs), _named(GRAPHS[name].OUTPUTS, outputs))
        for name, (module, inputs, outputs) in sorted(graphs.items())
    ]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if leaf is not None]


def _named(names: Sequence[str], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """Copies, since tensors made in inference mode cannot be traced. An ablation lacks the last few."""
    return {name: each.clone(memory_format=torch.contiguous_format) for name, each in zip(names, tensors, strict=False)}


def largest_error(runner: Runner, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> float:
    """The largest difference from `outputs`, relative to an output's size if that is over 1. NaN is infinite."""
    errors = []
    for actual, expected in zip(runner(*inputs.values()), outputs.values(), strict=True):
        actual, expected = actual.float().cpu(), expected.float().cpu()
        errors.append((actual - expected).abs().max() / expected.abs().max().clamp(min=1))
    return float(torch.stack(errors).nan_to_num(torch.inf).max())
