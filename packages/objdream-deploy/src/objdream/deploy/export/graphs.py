"""The parts of a policy that can be exported as graphs, and how an exported graph takes the place of its part."""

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

GraphFunction = Callable[..., Sequence[Tensor]]


class RoutedBackbone(nn.Module):
    """The VLM with its object tokens and routing, as a module that takes and returns plain tensors.

    It processes the instruction again in every call, because a separate prefill graph would duplicate the weights.
    """

    INPUTS = ("ids", "instruction_mask", "images", "state", "identity", *ObjectState._fields, "valid")
    OUTPUTS = ("context", "context_mask", "importance")

    def __init__(self, model: ObjDream) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor, images: Tensor, state: Tensor, *parts: Tensor) -> list[Tensor]:
        objects = ObjectInputs(parts[0], ObjectState(*parts[1:-1]), parts[-1]) if parts else None
        instruction = TokenizedInstruction(ids, mask)
        return _tensors(self.model.uncached_context(instruction, Observation(images, state, objects)))


# Maps the name of each graph to its module's class, whose INPUTS and OUTPUTS name the graph's tensors.
GRAPHS: dict[str, Any] = {
    "encoder": EncoderStep,
    "expert": ActionExpert,
    "reference": Patches,
    "backbone": RoutedBackbone,
}
DEFAULT_GRAPHS = ("encoder", "expert")  # the graphs that are exported without `--all`


@dataclass(frozen=True)
class Graph:
    """A module to export, with example inputs and the outputs that PyTorch gives for them."""

    name: str
    module: nn.Module
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


def graph_modules(policy: Policy) -> dict[str, nn.Module]:
    """Returns the PyTorch module of each graph that the policy has."""
    modules = {"expert": policy.model.expert, "backbone": RoutedBackbone(policy.model).eval()}
    if policy.perception:
        modules |= {"encoder": policy.perception.step, "reference": policy.perception.reference.model}
    return modules


def release_weights(policy: Policy, name: str) -> None:
    """Frees most of a graph's PyTorch weights, to make room for the exported graph's weights.

    The PyTorch module cannot run afterwards.
    """
    module: Any = graph_modules(policy)[name]
    if name == "backbone":
        module = policy.model.backbone
    elif name == "encoder":
        module = module.backbone
    module.to("meta")
    torch.cuda.empty_cache()


def replace_step(policy: Policy, name: str, function: GraphFunction) -> None:
    """Makes the policy call `function` in place of the PyTorch module of the graph `name`."""
    steps = policy.runner.steps

    def run_vlm(
        text: TokenizedInstruction, images: Tensor, state: Tensor, objects: ObjectInputs | None, _: object
    ) -> Any:
        layers, mask, *importance = function(*_tensors((text, images, state, objects)))
        return Context(layers, mask), next(iter(importance), None)

    steps.exported.add(name)
    if name == "encoder":
        steps.encode_objects = function
    elif name == "expert":
        steps.sample_actions = lambda *inputs: function(*inputs)[0]
    elif name == "reference" and policy.perception:
        policy.perception.reference.patches = lambda pixels: function(pixels)[0]
    else:
        # The exported backbone takes the tokens and the pixels directly, and computes the addresses itself.
        steps.prefill = lambda text: text
        policy.instructions.prefill.cache_clear()
        steps.encode_images = lambda images: images
        steps.compute_identity_keys = lambda *_: None
        steps.run_vlm = run_vlm


def record_graphs(policy: Policy, names: Sequence[str], observation: CalibrationSample) -> list[Graph]:
    """Runs two calls of a rollout, and returns the named graphs with their last inputs and outputs.

    A graph that the policy does not have is left out. The policy keeps the recording functions in place of those steps,
    so do not use it for inference afterwards. `names` holds keys of `GRAPHS`, and both calls use `observation`.
    """
    graphs = {}

    def recording(name: str, module: nn.Module) -> GraphFunction:
        def function(*inputs: Tensor) -> list[Tensor]:
            outputs = _tensors(module(*inputs))
            graphs[name] = module, inputs, outputs
            return outputs

        return function

    for name, module in graph_modules(policy).items():
        if name in names:
            replace_step(policy, name, recording(name, module))
    instruction, images, state = observation
    rollout = policy.start(
        instruction, policy.spec.phrases.most_common_phrases(instruction) or [], seed=0, interlocks=False
    )
    first_chunk = rollout.act(images, state)
    rollout.act(images, state, committed=first_chunk[: min(1, policy.horizon - 1)])
    return [
        Graph(name, module, _named(GRAPHS[name].INPUTS, inputs), _named(GRAPHS[name].OUTPUTS, outputs))
        for name, (module, inputs, outputs) in sorted(graphs.items())
    ]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if leaf is not None]


def _named(names: Sequence[str], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """Returns copies of the tensors by name, because tensors made in inference mode cannot be traced.

    A policy with a component turned off has no tensors for the last few names.
    """
    return {
        name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in zip(names, tensors, strict=False)
    }


def largest_error(function: GraphFunction, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> float:
    """Runs a graph on `inputs`, and returns the largest difference from `outputs`. NaN counts as infinite.

    If an output has values larger than 1, its difference is divided by the largest of them.
    """
    errors = []
    for actual, expected in zip(function(*inputs.values()), outputs.values(), strict=True):
        actual = actual.float().cpu()
        expected = expected.float().cpu()
        errors.append((actual - expected).abs().max() / expected.abs().max().clamp(min=1))
    return float(torch.stack(errors).nan_to_num(torch.inf).max())
