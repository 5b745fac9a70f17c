"""Fine-tuning: adding LoRA to the VLM, and starting a policy from another policy's weights."""

import re

import torch
from torch import Tensor, nn

from objdream.core.models.pretrained import load_weights
from objdream.core.storage.run import Run
from objdream.core.utils.progress import say
from objdream.vla.model.backbones.layers import TextLayer
from objdream.vla.model.backbones.vision import FrozenVision, Sam2Vision
from objdream.vla.model.network import VLM_LAYERS, ObjDream
from objdream.vla.storage.loading import load_trained

LORA_SCALE = 2  # alpha over the rank
# The layers whose shape follows the state, the action or the horizon.
_ROBOT_SIZED = re.compile(
    r"state_token\.0|expert\.(action_in|action_out\.2|position)|dynamics\.future\.(proposal_head\.2|p_h|p_a\.0)"
)


def add_lora(model: ObjDream, rank: int, dtype: torch.dtype) -> None:
    """Adds LoRA, in place, to every linear layer of the VLM's repeated layers, except in a frozen image tower.

    The VLM's pretrained weights are frozen, and converted to `dtype`.
    """
    from peft import LoraConfig, inject_adapter_in_model

    vision = model.backbone.vision
    kinds = TextLayer if isinstance(vision, FrozenVision) else VLM_LAYERS
    layers = [(name, layer) for name, layer in model.backbone.named_modules() if isinstance(layer, kinds)]
    modules = [named for prefix, layer in layers for named in layer.named_modules(prefix=prefix)]
    linear = {name for name, module in modules if isinstance(module, nn.Linear)}
    pattern = "|".join({re.sub(r"\d+(?=\.)", r"\\d+", name, count=1) for name in linear})
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=LORA_SCALE * rank, target_modules=pattern), model.backbone)
    if isinstance(vision, Sam2Vision):  # Its projection is not pretrained, so it must be trained in full.
        vision.requires_grad_(True)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)


def merge_lora(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns a state dict in which LoRA is merged into the base weights, under the names that they had without it.

    It works on a state dict, because a sharded model cannot be merged in place.
    """
    merged = {}
    for name, weight in weights.items():
        if (layer := name.removesuffix(".base_layer.weight")) != name:
            change = weights[f"{layer}.lora_B.default.weight"] @ weights[f"{layer}.lora_A.default.weight"]
            weight = (weight + LORA_SCALE * change).to(weight.dtype)
        if ".lora_" not in name:
            merged[name.replace(".base_layer.", ".")] = weight
    return merged


def start_from(model: ObjDream, origin: Run) -> None:
    """Loads the trained policy of `origin` into `model`.

    A layer whose shape differs, because of the action or state dimensions or the horizon, keeps its initial weights.
    Those layers are listed in a message.
    """
    _, _, trained = load_trained(origin)
    weights = trained.state_dict()
    initial = model.state_dict()
    layers = {name: match[0] for name in initial.keys() & weights.keys() if (match := _ROBOT_SIZED.match(name))}
    if changed := {layer for name, layer in layers.items() if initial[name].shape != weights[name].shape}:
        say(f"These layers start from random weights, because this robot's sizes differ: {', '.join(sorted(changed))}.")
    load_weights(
        model, weights | {name: initial[name] for name in layers if layers[name] in changed}, origin.artifact(2)
    )
