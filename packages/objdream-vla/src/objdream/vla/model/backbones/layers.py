"""The VLM's repeated layers, as forwards over transformers' weights. Each is compiled, checkpointed or sharded whole.

Axes: B batch, S sequence length, N slots, D width, d a head's width.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from objdream.core.models.layers import attend, merge_heads, split_heads
from objdream.vla.model.routing import Router

Rope = tuple[Tensor, Tensor]  # cosines and sines [..., S, d]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding of [..., S, d], in the rotate-half form."""
    first, second = x.chunk(2, dim=-1)
    return (x * cos + torch.cat([-second, first], dim=-1) * sin).to(x.dtype)


class FusedProjections(nn.Module):
    """A stock module's children under their own names, so that checkpoints keep those."""

    fused: nn.Linear | None

    def __init__(self, stock: nn.Module, side_by_side: tuple[str, ...]) -> None:
        """`side_by_side` names the linear layers that read one input."""
        super().__init__()
        for name, child in stock.named_children():
            self.add_module(name, child)
        self.names, self.widths = side_by_side, [getattr(stock, name).out_features for name in side_by_side]
        self.fused = None

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        if self.fused is None:
            return tuple(getattr(self, name)(x) for name in self.names)
        return self.fused(x).split(self.widths, dim=-1)

    def fuse(self) -> None:
        """One matrix product in place of several, once the weights are frozen."""
        if self.fused is not None:
            return
        parts: list[Any] = [self._modules.pop(name) for name in self.names]
        self.fused = nn.Linear(parts[0].in_features, sum(self.widths), parts[0].bias is not None, device="meta")
        for name, _ in self.fused.named_parameters():
            whole = torch.cat([getattr(part, name) for part in parts])
            setattr(self.fused, name, nn.Parameter(whole, requires_grad=False))
            for part, view in zip(parts, whole.split(self.widths), strict=True):
                getattr(part, name).data = view  # whoever else holds the stock layer shares the memory


class Route(NamedTuple):
    router: Router
    address: Tensor  # [B, N, routing width]
    rows: int  # how many there are from the object block on
    watched: list[Tensor] | None = None  # gathers each layer's attention [B, rows], from the last row to those rows


class TextLayer(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.self_attn: Any = FusedProjections(stock.self_attn, ("q_proj", "k_proj", "v_proj"))
        self.mlp: Any = FusedProjections(stock.mlp, ("gate_proj", "up_proj"))
        self.input_layernorm, self.post_attention_layernorm = stock.input_layernorm, stock.post_attention_layernorm
        self.head_width: int = stock.self_attn.head_dim

    def forward(
        self, x: Tensor, rope: Rope, bias: Tensor, past: tuple[Tensor, Tensor] | None, route: Route | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The output [B, S, D], with the keys and values [B, kv heads, past + S, d]. `bias` is [B, 1, S, past + S]."""
        attention, normed = self.self_attn, _norm(self.input_layernorm, x)
        query, key, value = (each.unflatten(2, (-1, self.head_width)) for each in attention.project(normed))
        if hasattr(attention, "q_norm"):
            query, key = _norm(attention.q_norm, query), _norm(attention.k_norm, key)
        query, key, value = (
            rotate(query.transpose(1, 2), *rope),
            rotate(key.transpose(1, 2), *rope),
            value.transpose(1, 2),
        )
        if past is not None:
            key, value = torch.cat([past[0], key], dim=2), torch.cat([past[1], value], dim=2)
        if route is None:
            attended = attend(query, key, value, bias)
        else:
            # Eq. 9: the logits gain eta * b + M. Rows before the block cannot see it, so they share one mask.
            at, routed = -route.rows, route.router(normed[:, -route.rows :], route.address)
            routed = bias[:, :, at:] + F.pad(routed, (key.shape[2] + at, route.rows - routed.shape[3]))
            if route.watched is not None:
                keys = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
                logits = query[:, :, -1:] @ keys.mT / self.head_width**0.5 + routed[:, :, -1:]
                route.watched.append(logits.float().softmax(-1)[:, :, 0, at:].mean(1))
            early = attend(query[:, :, :at], key[:, :, :at], value[:, :, :at], bias[:, :, :at, :at])
            attended = torch.cat([early, attend(query[:, :, at:], key, value, routed)], dim=2)
        x = x + attention.o_proj(merge_heads(attended))
        gate, up = self.mlp.project(_norm(self.post_attention_layernorm, x))
        return x + self.mlp.down_proj(self.mlp.act_fn(gate) * up), key, value


def _norm(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.variance_epsilon)


class Qwen3VisionLayer(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.norm1, self.norm2, self.attn, self.mlp = stock.norm1, stock.norm2, stock.attn, stock.mlp

    def forward(self, x: Tensor, rope: Rope) -> Tensor:
        heads = self.attn.num_heads
        query_key, value = split_heads(self.attn.qkv(self.norm1(x)), 3 * heads).split(2 * heads, dim=1)
        query, key = rotate(query_key, *rope).chunk(2, dim=1)
        x = x + self.attn.proj(merge_heads(attend(query, key, value)))
        return x + self.mlp(self.norm2(x))


class SmolVisionLayer(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.self_attn: Any = FusedProjections(stock.self_attn, ("q_proj", "k_proj", "v_proj"))
        self.layer_norm1, self.mlp, self.layer_norm2 = stock.layer_norm1, stock.mlp, stock.layer_norm2
        self.heads: int = stock.self_attn.num_heads

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (split_heads(each, self.heads) for each in self.self_attn.project(self.layer_norm1(x)))
        x = x + self.self_attn.out_proj(merge_heads(attend(query, key, value)))
        return x + self.mlp(self.layer_norm2(x))
