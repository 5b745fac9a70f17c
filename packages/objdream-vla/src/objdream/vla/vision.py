"""The VLMs' image towers, as forwards over transformers' weights at one fixed image size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from objdream.vla.layers import Qwen3VisionLayer, SmolVisionLayer


class Qwen3Vision(nn.Module):
    angles: Tensor

    def __init__(self, stock: Any, image_size: int) -> None:
        """`stock` is transformers' `Qwen3VLModel`."""
        super().__init__()
        visual, config = stock.visual, stock.config.vision_config
        self.patch, self.merge = config.patch_size, config.spatial_merge_size
        self.side = image_size // self.patch
        self.tokens_per_side: int = self.side // self.merge
        self.deepstack_blocks: list[int] = list(config.deepstack_visual_indexes)
        self.patch_embed, self.pos_embed = visual.patch_embed.proj, visual.pos_embed
        self.blocks = nn.ModuleList(map(Qwen3VisionLayer, visual.blocks))
        self.merger, self.deepstack_mergers = visual.merger, visual.deepstack_merger_list

        quarter = config.hidden_size // config.num_heads // 4
        places = torch.cartesian_prod(torch.arange(self.side), torch.arange(self.side)).view(1, self.side, self.side, 2)
        angles = self._merge_order(places)[0, ..., None] * 10_000 ** -(torch.arange(quarter) / quarter)
        self.register_buffer("angles", angles.flatten(1).repeat(1, 2), persistent=False)

    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """[B, 3, S, S] in -1..1 -> tokens [B, P, D], and the same from each DeepStack block."""
        patches = pixels.unflatten(3, (self.side, -1)).unflatten(2, (self.side, -1)).permute(0, 2, 4, 1, 3, 5)
        # Qwen3-VL shows its Conv3d the same picture twice, which is a linear layer with the two halves summed.
        weight = self.patch_embed.weight.sum(2).flatten(1)
        x = F.linear(self._merge_order(patches.flatten(3)).to(weight.dtype), weight, self.patch_embed.bias)
        learned = self.pos_embed.weight.T.unflatten(1, (round(len(self.pos_embed.weight) ** 0.5), -1))[None]
        position = F.interpolate(learned.float(), self.side, mode="bilinear", align_corners=True)
        x = x + self._merge_order(position.permute(0, 2, 3, 1)).to(weight.dtype)

        rope = self.angles.cos(), self.angles.sin()
        deepstack: list[Tensor] = []
        for index, block in enumerate(self.blocks):
            x = block(x, rope)
            if index in self.deepstack_blocks:
                deepstack.append(self.deepstack_mergers[len(deepstack)](x).unflatten(0, (len(x), -1)))
        return self.merger(x).unflatten(0, (len(x), -1)), deepstack

    def _merge_order(self, grid: Tensor) -> Tensor:
        """[B, side, side, C] -> [B, side * side, C], with the patches of each token together."""
        return grid.unflatten(2, (-1, self.merge)).unflatten(1, (-1, self.merge)).transpose(2, 3).flatten(1, 4)

    def positions(self) -> Tensor:
        """M-RoPE positions [3, P] of an image's tokens, from that of its first: time, row, column."""
        steps = torch.arange(self.tokens_per_side)
        return F.pad(torch.cartesian_prod(steps, steps).view(-1, 2), (1, 0)).T


class SmolVision(nn.Module):
    position_ids: Tensor

    def __init__(self, stock: Any, image_size: int) -> None:
        """`stock` is transformers' `SmolVLMModel`."""
        super().__init__()
        tower, layers = stock.vision_model, nn.ModuleList(map(SmolVisionLayer, stock.vision_model.encoder.layers))
        self.tower: Any = nn.ModuleDict(dict(tower.named_children()) | {"encoder": nn.ModuleDict({"layers": layers})})
        self.connector = stock.connector
        self.side, trained_side = image_size // tower.patch_size, tower.embeddings.num_patches_per_side
        self.tokens_per_side: int = self.side // self.connector.scale_factor
        nearest = torch.arange(self.side) * trained_side // self.side
        self.register_buffer("position_ids", (nearest[:, None] * trained_side + nearest).flatten(), persistent=False)

    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """[B, 3, S, S] in -1..1 -> tokens [B, P, D], and no DeepStack features."""
        embeddings = self.tower.embeddings
        x = embeddings.patch_embedding(pixels.to(embeddings.patch_embedding.weight.dtype)).flatten(2).transpose(1, 2)
        x = x + embeddings.position_embedding(self.position_ids)
        for layer in self.tower.encoder.layers:
            x = layer(x)
        return self.connector(self.tower.post_layernorm(x)), []

    def positions(self) -> Tensor:
        """[3, P]: image tokens count on, as text does."""
        return torch.arange(self.tokens_per_side**2).expand(3, -1)
