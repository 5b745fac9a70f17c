"""A plug-in that lets ObjDream build a policy on LLaVA 1.5. docs/adding-a-backbone.md explains it.

Your package names the tower in its pyproject.toml:

    [project.entry-points."objdream.backbones"]
    llava = "llava_backbone:LlavaVision"
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from objdream.vla.model.backbones import VisionLayer, VisionTower


class ClipLayer(VisionLayer):
    """One of transformers' CLIP layers, wrapped so that ObjDream can find it by its class."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.layer = stock

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x, attention_mask=None)


class LlavaVision(VisionTower):
    """LLaVA's CLIP image encoder, and the projector that turns each patch into a token."""

    mean: Tensor
    std: Tensor

    def __init__(self, stock: Any, image_size: int) -> None:
        super().__init__(stock, image_size)
        clip = stock.vision_tower
        self.embeddings = clip.embeddings
        self.norm = clip.pre_layrnorm
        # LLaVA reads the output of an inner layer. The later layers would get no gradient, so they are left out.
        depth = stock.config.vision_feature_layer % (len(clip.encoder.layers) + 1)
        self.layers = nn.ModuleList(ClipLayer(layer) for layer in clip.encoder.layers[:depth])
        self.projector = stock.multi_modal_projector
        self.register_buffer("mean", torch.tensor(OPENAI_CLIP_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(OPENAI_CLIP_STD).view(3, 1, 1), persistent=False)

    @staticmethod
    def token_stride(config: Any) -> int:
        return config.vision_config.patch_size

    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        normalised = ((pixels + 1) / 2 - self.mean) / self.std
        x = self.norm(self.embeddings(normalised, interpolate_pos_encoding=True))
        for layer in self.layers:
            x = layer(x)
        patches = x[:, 1:]  # without CLIP's class token
        return self.projector(patches), []
