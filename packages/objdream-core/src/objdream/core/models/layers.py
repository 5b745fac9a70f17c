"""Small layers and tensor functions that the object encoder and the policy share."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MIN_QUERIES_FOR_MATMUL = 64  # from this many queries on, plain matrix products beat a CPU's fused bfloat16 attention


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """Returns two linear layers with a SiLU between them.

    The arguments are the widths of the input, the hidden layer and the output.
    """
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


def fourier(values: Tensor, octaves: int) -> Tensor:
    """Appends sines and cosines to `values` [..., D], which helps a network to tell close values apart.

    `octaves` is the number of frequencies, which start at pi and double. The result is [..., D * (1 + 2 * octaves)].
    """
    frequencies = math.pi * 2 ** torch.arange(octaves, device=values.device, dtype=torch.float32)
    angles = (values[..., None] * frequencies).flatten(-2)
    return torch.cat([values, angles.sin(), angles.cos()], dim=-1)


def fourier_width(width: int, octaves: int) -> int:
    """Returns the width of the output of `fourier` for an input of this `width`."""
    return width * (1 + 2 * octaves)


def masked_mean(values: Tensor, mask: Tensor, dim: int | tuple[int, ...] | None = None) -> Tensor:
    """Returns the mean of `values` where `mask` is true, or zero if it is never true. `mask` is broadcast."""
    mask = mask.expand_as(values)
    return torch.where(mask, values, 0).sum(dim) / mask.sum(dim).clamp(min=1)


def attention_bias(attention_mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts a boolean attention mask [..., S] to an additive one: 0 where it is true, and -inf elsewhere."""
    length = attention_mask.shape[-1]
    bias = torch.where(attention_mask, 0.0, -torch.inf).to(dtype)
    # Padding and slicing aligns the rows in memory. Otherwise a GPU would copy the mask in every layer.
    return F.pad(bias, (0, -length % 16))[..., :length]


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Computes scaled dot-product attention on [B, heads, S, d], in the way that is fastest on the device.

    Keys and values may have fewer heads than the queries. `mask` is either boolean or additive.
    """
    if mask is not None and mask.is_floating_point():
        mask = mask.to(query.dtype)
    grouped = bool(key.shape[1] != query.shape[1])
    if grouped and query.is_cuda:  # the fused kernels that take a mask do not take grouped heads in every torch
        key, value = _repeat_heads(key, value, query.shape[1])
        grouped = False
    if query.is_cpu and query.requires_grad:  # the CPU's fused backward pass is nine times slower in bfloat16
        key, value = _repeat_heads(key, value, query.shape[1])
        logits = (query * query.shape[3] ** -0.5) @ key.mT
        if mask is not None:
            logits = logits + mask if mask.is_floating_point() else logits.where(mask, -torch.inf)
        return logits.softmax(-1) @ value
    is_long = query.shape[2] >= MIN_QUERIES_FOR_MATMUL
    is_plain = mask is None and not grouped and is_long and not torch.onnx.is_in_onnx_export()
    if is_plain and query.is_cpu and query.dtype == torch.bfloat16:  # twice as fast as the CPU's fused kernel
        return ((query * query.shape[3] ** -0.5) @ key.mT).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=grouped)


def _repeat_heads(key: Tensor, value: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    repeats = heads // key.shape[1]
    return key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Reshapes [B, S, heads * d] to [B, heads, S, d]."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """Reshapes [B, heads, S, d] to [B, S, heads * d]."""
    return x.transpose(1, 2).flatten(2)
