"""Qwen3-VL's vision tower, as a forward pass over transformers' weights at one fixed image size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from objdream.core.models.layers import attend, merge_heads, split_heads
from objdream.vla.model.backbones.base import VisionLayer, VisionTower, group_patches
from objdream.vla.model.backbones.layers import Rope, rotate


class Qwen3VisionLayer(VisionLayer):
    """One transformer layer of Qwen3-VL's vision tower."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.norm1 = stock.norm1
        self.norm2 = stock.norm2
        self.attn = stock.attn
        self.mlp = stock.mlp

    def forward(self, x: Tensor, rope: Rope) -> Tensor:
        heads = self.attn.num_heads
        query_key, value = split_heads(self.attn.qkv(self.norm1(x)), 3 * heads).split(2 * heads, dim=1)
        query, key = rotate(query_key, *rope).chunk(2, dim=1)
        x = x + self.attn.proj(merge_heads(attend(query, key, value)))
        return x + self.mlp(self.norm2(x))


class Qwen3Vision(VisionTower):
    """The vision tower of transformers' `Qwen3VLModel`. Some of its layers also give DeepStack outputs."""

    angles: Tensor

    def __init__(self, stock: Any, image_size: int) -> None:
        super().__init__(stock, image_size)
        visual = stock.visual
        config = stock.config.vision_config
        self.merge = config.spatial_merge_size
        self.deepstack_blocks: list[int] = list(config.deepstack_visual_indexes)
        self.deepstack_count = len(self.deepstack_blocks)
        self.patch_embed = visual.patch_embed.proj
        self.pos_embed = visual.pos_embed
        self.blocks = nn.ModuleList(map(Qwen3VisionLayer, visual.blocks))
        self.merger = visual.merger
        self.deepstack_mergers = visual.deepstack_merger_list

        # Half of a head's rotary frequencies turn with a patch's row, and half with its column.
        quarter = config.hidden_size // config.num_heads // 4
        steps = torch.arange(self.side)
        rows_and_columns = torch.cartesian_prod(steps, steps).view(1, self.side, self.side, 2)
        frequencies = 10_000 ** -(torch.arange(quarter) / quarter)
        angles = group_patches(rows_and_columns, self.merge)[0, ..., None] * frequencies
        self.register_buffer("angles", angles.flatten(1).repeat(1, 2), persistent=False)

    @staticmethod
    def token_stride(config: Any) -> int:
        return config.vision_config.patch_size * config.vision_config.spatial_merge_size

    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        patches = pixels.unflatten(3, (self.side, -1)).unflatten(2, (self.side, -1)).permute(0, 2, 4, 1, 3, 5)
        # Qwen3-VL gives its Conv3d the same image twice. That equals a linear layer with the two halves summed.
        weight = self.patch_embed.weight.sum(2).flatten(1)
        x = F.linear(group_patches(patches.flatten(3), self.merge).to(weight.dtype), weight, self.patch_embed.bias)
        learned = self.pos_embed.weight.T.unflatten(1, (round(len(self.pos_embed.weight) ** 0.5), -1))[None]
        position = F.interpolate(learned.float(), self.side, mode="bilinear", align_corners=True)
        x = x + group_patches(position.permute(0, 2, 3, 1), self.merge).to(weight.dtype)

        rope = self.angles.cos(), self.angles.sin()
        deepstack: list[Tensor] = []
        for index, block in enumerate(self.blocks):
            x = block(x, rope)
            if index in self.deepstack_blocks:
                deepstack.append(self.deepstack_mergers[len(deepstack)](x).unflatten(0, (len(x), -1)))
        return self.merger(x).unflatten(0, (len(x), -1)), deepstack

    def positions(self) -> Tensor:
        """Returns the M-RoPE positions [3, P] of an image's tokens: a time of zero, the row and the column."""
        steps = torch.arange(self.tokens_per_side)
        return F.pad(torch.cartesian_prod(steps, steps).view(-1, 2), (1, 0)).T
