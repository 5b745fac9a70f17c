"""Estimating the memory and disk of stages 2 and 3, from a model that has shapes but no weights."""

import torch
from accelerate import init_empty_weights
from torch import nn

from objdream.core.config.schema import Config
from objdream.core.data.dataset import Dataset
from objdream.core.data.defaults import choose_augmentations
from objdream.core.train.frame_cache import cached_bytes
from objdream.core.train.memory import MemoryFootprint, activation_bytes
from objdream.encoder.frozen import FROZEN_PARAMETERS
from objdream.vla.model.backbones.pretrained import TokenizedInstruction, new_vlm
from objdream.vla.model.network import VLM_LAYERS, ObjDream
from objdream.vla.spec.policy_spec import PolicySpec
from objdream.vla.train.slot_cache import cached_rows, slot_cache_bytes

CONTEXT_COPIES = 3  # Each layer's output is kept as it is, normalised, and as the expert's input or its gradient.


class _Sizes:
    """The parameter counts of a policy's parts, and the bytes of their activations for one sample."""

    def __init__(
        self, config: Config, spec: PolicySpec, text: TokenizedInstruction, dataset: Dataset, dtype: torch.dtype
    ) -> None:
        with init_empty_weights(include_buffers=False):
            model = ObjDream(config, spec, new_vlm(spec.architecture))
        self.model = model
        self.spec = spec
        self.dtype = dtype
        backbone = model.backbone
        frames = sum(len(cached_rows(config, episode)) for episode in dataset)
        tokens = text.ids.shape[1] + backbone.offsets.shape[1]
        patches = len(spec.cameras) * backbone.vision.side**2
        self.all = _count(model)
        self.vlm = _count(backbone)
        self.expert = _count(model.expert)
        self.context = (
            len(backbone.layers)
            * tokens
            * (CONTEXT_COPIES * backbone.width * 4 + 4 * config.policy.expert_width * dtype.itemsize)
        )
        self.text = activation_bytes(backbone.layers, tokens, dtype)
        self.vision = activation_bytes(backbone.vision, patches, dtype)
        self.one_layer = self.text / len(backbone.layers) + self.vision / 8  # the vision layers' inputs are kept too
        self.perception = FROZEN_PARAMETERS * dtype.itemsize
        self.cache: float = cached_bytes(frames, len(spec.cameras), config.vlm.image_size, config.data.cache_gb)[0]
        augmented = slot_cache_bytes(config, frames) * config.components.object_interface
        if config.vlm.image_tower != "trained":
            augmented += frames * len(spec.cameras) * backbone.vision.feature_count * torch.float16.itemsize
            self.vision = 0
        self.cache += choose_augmentations(config, dataset) * augmented

    def flow(self, draws: int) -> float:
        """Returns the bytes of the context and of the expert's activations, with `draws` draws of noise."""
        return self.context + activation_bytes(self.model.expert, draws * self.spec.horizon, self.dtype)


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def joint_footprint(
    config: Config, spec: PolicySpec, text: TokenizedInstruction, dataset: Dataset, dtype: torch.dtype, lora_rank: int
) -> MemoryFootprint:
    """Estimates the memory and disk of stage 2. A `lora_rank` of 0 means that the VLM is trained in full."""
    sizes = _Sizes(config, spec, text, dataset, dtype)
    trained = sizes.all
    frozen = 0
    flow = sizes.flow(config.stage2.noise_draws)
    if lora_rank:
        linear = (layer for layer in sizes.model.backbone.modules() if isinstance(layer, nn.Linear))
        trained += lora_rank * sum(layer.in_features + layer.out_features for layer in linear) - sizes.vlm
        frozen = sizes.vlm * dtype.itemsize
    whole = flow + sizes.text + sizes.vision
    checkpointed = flow + sizes.one_layer
    in_layers = sum(_count(layer) for layer in sizes.model.modules() if isinstance(layer, VLM_LAYERS))
    gathered = sizes.all - (sizes.vlm if lora_rank else in_layers)
    return MemoryFootprint(
        trained, frozen + sizes.perception, whole, checkpointed, 4 * trained + frozen, sizes.cache, gathered
    )


def expert_footprint(
    config: Config, spec: PolicySpec, text: TokenizedInstruction, dataset: Dataset, dtype: torch.dtype
) -> MemoryFootprint:
    """Estimates the memory and disk of stage 3."""
    sizes = _Sizes(config, spec, text, dataset, dtype)
    frozen = (sizes.all - sizes.expert) * dtype.itemsize
    sample = sizes.flow(config.stage3.noise_draws)
    return MemoryFootprint(
        sizes.expert, frozen + sizes.perception, sample, sample, 4 * sizes.expert, sizes.cache, sizes.expert
    )
