"""SmolVLM2's vision tower, as a forward pass over transformers' weights at one fixed image size."""

from typing import Any

import torch
from torch import Tensor, nn

from objdream.core.models.layers import attend, merge_heads, split_heads
from objdream.vla.model.backbones.base import VisionLayer, VisionTower
from objdream.vla.model.backbones.layers import FusedProjections


class SmolVisionLayer(VisionLayer):
    """One transformer layer of SmolVLM2's vision tower."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.self_attn: Any = FusedProjections(stock.self_attn, ("q_proj", "k_proj", "v_proj"))
        self.layer_norm1 = stock.layer_norm1
        self.mlp = stock.mlp
        self.layer_norm2 = stock.layer_norm2
        self.heads: int = stock.self_attn.num_heads

    def forward(self, x: Tensor) -> Tensor:
        projections = self.self_attn.project(self.layer_norm1(x))
        query, key, value = (split_heads(projection, self.heads) for projection in projections)
        x = x + self.self_attn.out_proj(merge_heads(attend(query, key, value)))
        return x + self.mlp(self.layer_norm2(x))


class SmolVision(VisionTower):
    """The vision tower of transformers' `SmolVLMModel`, with the connector that merges its patches into tokens."""

    position_ids: Tensor

    def __init__(self, stock: Any, image_size: int) -> None:
        super().__init__(stock, image_size)
        tower = stock.vision_model
        layers = nn.ModuleList(map(SmolVisionLayer, tower.encoder.layers))
        self.tower: Any = nn.ModuleDict(dict(tower.named_children()) | {"encoder": nn.ModuleDict({"layers": layers})})
        self.connector = stock.connector
        # At another image size, each patch takes the nearest of the position embeddings that were trained.
        trained_side = tower.embeddings.num_patches_per_side
        nearest = torch.arange(self.side) * trained_side // self.side
        self.register_buffer("position_ids", (nearest[:, None] * trained_side + nearest).flatten(), persistent=False)

    @staticmethod
    def token_stride(config: Any) -> int:
        return config.vision_config.patch_size * config.scale_factor

    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        embeddings = self.tower.embeddings
        x = embeddings.patch_embedding(pixels.to(embeddings.patch_embedding.weight.dtype)).flatten(2).transpose(1, 2)
        x = x + embeddings.position_embedding(self.position_ids)
        for layer in self.tower.encoder.layers:
            x = layer(x)
        return self.connector(self.tower.post_layernorm(x)), []
