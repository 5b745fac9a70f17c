"""SAM2's image backbone, Hiera, as a faster forward pass over the pretrained weights.

Its outputs equal those of transformers. It saves time because it does not project the padding of attention windows,
and because it stops after the stages that are needed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from objdream.core.models.images import imagenet_normalise
from objdream.core.models.layers import attend


class Hiera(nn.Module):
    """The first `stages` stages of SAM2's image backbone, for square images of one fixed size."""

    position: Tensor

    def __init__(self, stock: Any, image_size: int, stages: int = 4) -> None:
        """Takes over the weights of `stock`, which is transformers' `Sam2HieraDetModel`."""
        super().__init__()
        self.stage_ends = stock.stage_ends[:stages]
        self.channels: list[int] = list(stock.config.embed_dim_per_stage[:stages])
        self.patch_embed = stock.patch_embed.projection
        self.blocks = stock.blocks[: self.stage_ends[-1] + 1]
        with torch.no_grad():
            self.register_buffer("position", stock._get_pos_embed((image_size // 4,) * 2).contiguous())

    def forward(self, images: Tensor) -> list[Tensor]:
        """Encodes images [B, 3, S, S] in 0..1.

        Returns each stage's features [B, S / stride, S / stride, C]. The strides are 4, 8, 16 and 32.
        """
        pixels = imagenet_normalise(images).to(self.position.dtype)
        x = self.patch_embed(pixels).permute(0, 2, 3, 1) + self.position
        stages = []
        for index, block in enumerate(self.blocks):
            x = _run_block(block, x)
            if index in self.stage_ends:
                stages.append(x)
        return stages


def _run_block(block: Any, x: Tensor) -> Tensor:
    """Runs one of transformers' Hiera blocks on `x` [B, side, side, C]."""
    side = x.shape[1]
    heads = block.attn.num_attention_heads
    normed = block.layer_norm1(x)
    query, key_value = block.attn.qkv(normed).split([block.dim_out, 2 * block.dim_out], dim=-1)
    window = block.window_size or side
    query_window = window
    if block.query_stride:
        x = _pool(block.proj(normed))
        query = _pool(query)
        query_window = window // 2
    query_window = min(query_window, query.shape[1])

    # SAM2 pads with zeros before the projection and attends to the padding, whose keys and values are thus the bias.
    if side % window:
        bias = block.attn.qkv.bias[block.dim_out :]
        key_value = _pad(key_value - bias, window) + bias
    key, value = _windows(key_value, window, 2 * heads).chunk(2, dim=1)
    attended = attend(_windows(_pad(query, query_window), query_window, heads), key, value)

    across = key_value.shape[1] // window
    attended = attended.transpose(1, 2).reshape(-1, across, across, query_window, query_window, block.dim_out)
    attended = attended.transpose(2, 3).flatten(3, 4).flatten(1, 2)[:, : x.shape[1], : x.shape[2]]
    x = x + block.attn.proj(attended)
    return x + block.mlp(block.layer_norm2(x))


def _pool(x: Tensor) -> Tensor:
    return F.max_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)


def _pad(x: Tensor, window: int) -> Tensor:
    extra = -x.shape[1] % window
    return F.pad(x, (0, 0, 0, extra, 0, extra)) if extra else x


def _windows(x: Tensor, window: int, heads: int) -> Tensor:
    """Cuts features [B, H, W, C] into squares of side `window`, as [windows, heads, window * window, C / heads]."""
    x = x.unflatten(2, (-1, window)).unflatten(1, (-1, window)).transpose(2, 3)
    return x.reshape(-1, window * window, heads, x.shape[-1] // heads).transpose(1, 2)
