"""Small pieces that the encoder and the policy share."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LONG = 64  # queries


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


def fourier(values: Tensor, octaves: int) -> Tensor:
    """[..., D] -> [..., D * (1 + 2 * octaves)]: the values with their sines and cosines, to set near ones apart."""
    frequencies = math.pi * 2 ** torch.arange(octaves, device=values.device, dtype=torch.float32)
    angles = (values[..., None] * frequencies).flatten(-2)
    return torch.cat([values, angles.sin(), angles.cos()], dim=-1)


def fourier_width(width: int, octaves: int) -> int:
    return width * (1 + 2 * octaves)


def masked_mean(values: Tensor, mask: Tensor, dim: int | tuple[int, ...] | None = None) -> Tensor:
    """The mean where `mask`, which broadcasts to `values`, is true; zero if it never is."""
    mask = mask.expand_as(values)
    return torch.where(mask, values, 0).sum(dim) / mask.sum(dim).clamp(min=1)


def attention_bias(attention_mask: Tensor, dtype: torch.dtype) -> Tensor:
    """bool [..., S] as a term of the logits. Its rows are aligned in memory, or a GPU would copy it in every layer."""
    return F.pad(torch.where(attention_mask, 0.0, -torch.inf).to(dtype), (0, -attention_mask.shape[-1] % 16))[
        ..., : attention_mask.shape[-1]
    ]


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Fused attention on [B, heads, S, d], where keys and values may have fewer heads."""
    if mask is not None and mask.is_floating_point():
        mask = mask.to(query.dtype)
    grouped = bool(key.shape[1] != query.shape[1])
    if grouped and query.is_cuda:  # the fused kernels that take a mask do not take grouped heads in every torch
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
        grouped = False
    if query.is_cpu and query.requires_grad:  # the CPU's fused backward pass is nine times slower in bfloat16
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
        logits = (query * query.shape[3] ** -0.5) @ key.mT
        if mask is not None:
            logits = logits + mask if mask.is_floating_point() else logits.where(mask, -torch.inf)
        return logits.softmax(-1) @ value
    is_plain = mask is None and not grouped and query.shape[2] >= LONG and not torch.onnx.is_in_onnx_export()
    if is_plain and query.is_cpu and query.dtype == torch.bfloat16:  # twice as fast as the CPU's fused kernel
        return ((query * query.shape[3] ** -0.5) @ key.mT).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=grouped)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[B, S, heads * d] -> [B, heads, S, d]."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)
