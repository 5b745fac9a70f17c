"""What stages 2 and 3 take of memory and disk, estimated from a model that has shapes and no weights."""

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
from objdream.vla.model.network import ObjDream
from objdream.vla.spec.policy_spec import PolicySpec
from objdream.vla.train.slot_cache import cached_rows, slot_cache_bytes

CONTEXT_COPIES = 3  # of every layer's output: as it is, normalised, and as the expert's input or its gradient


class _Sizes:
    """Parameters, and the bytes of one sample's activations."""

    def __init__(
        self, config: Config, spec: PolicySpec, text: TokenizedInstruction, dataset: Dataset, dtype: torch.dtype
    ) -> None:
        with init_empty_weights(include_buffers=False):
            self.model = model = ObjDream(config, spec, new_vlm(spec.architecture))
        self.spec = spec
        self.dtype = dtype
        backbone = model.backbone
        frames = sum(len(cached_rows(config, episode)) for episode in dataset)
        tokens, patches = text.ids.shape[1] + backbone.offsets.shape[1], len(spec.cameras) * backbone.vision.side**2
        self.all, self.vlm, self.expert = (_count(each) for each in (model, backbone, model.expert))
        self.context = (
            len(backbone.layers)
            * tokens
            * (CONTEXT_COPIES * backbone.width * 4 + 4 * config.policy.expert_width * dtype.itemsize)
        )
        self.text, self.vision = (
            activation_bytes(backbone.layers, tokens, dtype),
            activation_bytes(backbone.vision, patches, dtype),
        )
        self.one_layer = self.text / len(backbone.layers) + self.vision / 8  # the vision layers' inputs are kept too
        self.perception = FROZEN_PARAMETERS * dtype.itemsize
        self.cache: float = cached_bytes(frames, len(spec.cameras), config.vlm.image_size, config.data.cache_gb)[0]
        augmented = slot_cache_bytes(config, frames) * config.components.object_interface
        if config.vlm.image_tower != "trained":
            augmented += frames * len(spec.cameras) * backbone.vision.feature_count * torch.float16.itemsize
            self.vision = 0
        self.cache += choose_augmentations(config, dataset) * augmented

    def flow(self, draws: int) -> float:
        return self.context + activation_bytes(self.model.expert, draws * self.spec.horizon, self.dtype)


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def joint_footprint(
    config: Config, spec: PolicySpec, text: TokenizedInstruction, dataset: Dataset, dtype: torch.dtype, lora_rank: int
) -> MemoryFootprint:
    sizes = _Sizes(config, spec, text, dataset, dtype)
    trained, frozen, flow = sizes.all, 0, sizes.flow(config.stage2.noise_draws)
    if lora_rank:
        linear = (each for each in sizes.model.backbone.modules() if isinstance(each, nn.Linear))
        trained += lora_rank * sum(each.in_features + each.out_features for each in linear) - sizes.vlm
        frozen = sizes.vlm * dtype.itemsize
    whole, checkpointed = flow + sizes.text + sizes.vision, flow + sizes.one_layer
    return MemoryFootprint(trained, frozen + sizes.perception, whole, checkpointed, 4 * trained + frozen, sizes.cache)


def expert_footprint(
    config: Config, spec: PolicySpec, text: TokenizedInstruction, dataset: Dataset, dtype: torch.dtype
) -> MemoryFootprint:
    sizes = _Sizes(config, spec, text, dataset, dtype)
    frozen, sample = (sizes.all - sizes.expert) * dtype.itemsize, sizes.flow(config.stage3.noise_draws)
    return MemoryFootprint(sizes.expert, frozen + sizes.perception, sample, sample, 4 * sizes.expert, sizes.cache)
