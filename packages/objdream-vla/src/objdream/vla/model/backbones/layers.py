"""The language model's layer, as a forward pass over transformers' weights with identity-guided routing added.

A "stock" module is one that transformers built. Each layer is compiled, checkpointed or sharded as a whole.
Axes: B batch, S sequence length, N slots, D width, d the width of an attention head.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from objdream.core.models.layers import attend, merge_heads
from objdream.vla.model.routing import Router

Rope = tuple[Tensor, Tensor]  # the cosines and sines [..., S, d] of a rotary position embedding


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies the rotary position embedding to `x` [..., S, d], in the rotate-half form."""
    first, second = x.chunk(2, dim=-1)
    return (x * cos + torch.cat([-second, first], dim=-1) * sin).to(x.dtype)


class FusedProjections(nn.Module):
    """A container for a stock module's children, in which linear layers that share an input can be fused into one.

    The children keep their names, so checkpoints have the same tensor names as transformers uses.
    """

    fused: nn.Linear | None

    def __init__(self, stock: nn.Module, names: tuple[str, ...]) -> None:
        """Takes over the children of `stock`. `names` lists the linear layers that share an input."""
        super().__init__()
        for name, child in stock.named_children():
            self.add_module(name, child)
        self.names = names
        self.widths = [getattr(stock, name).out_features for name in names]
        self.fused = None

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        """Applies the linear layers in `names` to `x`, and returns their outputs in that order."""
        if self.fused is None:
            return tuple(getattr(self, name)(x) for name in self.names)
        return self.fused(x).split(self.widths, dim=-1)

    def fuse(self) -> None:
        """Replaces the linear layers by one matrix product. The weights cannot be trained afterwards."""
        if self.fused is not None:
            return
        parts: list[Any] = [self._modules.pop(name) for name in self.names]
        self.fused = nn.Linear(parts[0].in_features, sum(self.widths), parts[0].bias is not None, device="meta")
        for name, _ in self.fused.named_parameters():
            whole = torch.cat([getattr(part, name) for part in parts])
            setattr(self.fused, name, nn.Parameter(whole, requires_grad=False))
            for part, view in zip(parts, whole.split(self.widths), strict=True):
                getattr(part, name).data = view  # so that a stock model which is still in use holds no second copy


class Route(NamedTuple):
    """The inputs of identity-guided routing in one layer."""

    router: Router
    identity_keys: Tensor  # [B, N, routing width]: the router's projection of each object's identity
    rows: int  # the number of tokens from the start of the object block to the end of the sequence
    attention_log: list[Tensor] | None = None  # if given, it gets the last token's attention [B, rows] to those tokens


class TextLayer(nn.Module):
    """One layer of a language model with Llama's layout: RMS norms, rotary attention and a gated MLP."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.self_attn: Any = FusedProjections(stock.self_attn, ("q_proj", "k_proj", "v_proj"))
        self.mlp: Any = FusedProjections(stock.mlp, ("gate_proj", "up_proj"))
        self.input_layernorm = stock.input_layernorm
        self.post_attention_layernorm = stock.post_attention_layernorm
        self.head_width: int = stock.self_attn.head_dim

    @staticmethod
    def supports(stock: Any) -> bool:
        """Returns whether a stock layer has the parts that this class runs, and no others."""
        children = {name for name, _ in stock.named_children()}
        return (
            children == {"self_attn", "mlp", "input_layernorm", "post_attention_layernorm"}
            and hasattr(stock.self_attn, "q_proj")
            and hasattr(stock.mlp, "gate_proj")
            and hasattr(stock.input_layernorm, "variance_epsilon")
        )

    def forward(
        self, x: Tensor, rope: Rope, bias: Tensor, past: tuple[Tensor, Tensor] | None, route: Route | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the layer's output [B, S, D], and its keys and values [B, kv heads, past + S, d].

        `bias` [B, 1, S, past + S] is the additive attention mask. `past` has the keys and values of earlier tokens.
        """
        attention = self.self_attn
        normed = _rms_norm(self.input_layernorm, x)
        query, key, value = (projection.unflatten(2, (-1, self.head_width)) for projection in attention.project(normed))
        if hasattr(attention, "q_norm"):
            query = _rms_norm(attention.q_norm, query)
            key = _rms_norm(attention.k_norm, key)
        query = rotate(query.transpose(1, 2), *rope)
        key = rotate(key.transpose(1, 2), *rope)
        value = value.transpose(1, 2)
        if past is not None:
            key = torch.cat([past[0], key], dim=2)
            value = torch.cat([past[1], value], dim=2)
        if route is None:
            attended = attend(query, key, value, bias)
        else:
            attended = self._attend_with_routing(query, key, value, bias, normed, route)
        x = x + attention.o_proj(merge_heads(attended))
        gate, up = self.mlp.project(_rms_norm(self.post_attention_layernorm, x))
        return x + self.mlp.down_proj(self.mlp.act_fn(gate) * up), key, value

    def _attend_with_routing(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, normed: Tensor, route: Route
    ) -> Tensor:
        """Computes attention whose logits gain eta * b + M (Eq. 9).

        Tokens before the object block cannot attend to it, so only the later tokens need a bias for each head.
        """
        start = -route.rows  # of the object block, counted from the end of the sequence
        routing = route.router(normed[:, start:], route.identity_keys)
        routed_bias = bias[:, :, start:] + F.pad(routing, (key.shape[2] + start, route.rows - routing.shape[3]))
        if route.attention_log is not None:
            keys = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
            logits = query[:, :, -1:] @ keys.mT / self.head_width**0.5 + routed_bias[:, :, -1:]
            route.attention_log.append(logits.float().softmax(-1)[:, :, 0, start:].mean(1))
        early = attend(query[:, :, :start], key[:, :, :start], value[:, :, :start], bias[:, :, :start, :start])
        late = attend(query[:, :, start:], key, value, routed_bias)
        return torch.cat([early, late], dim=2)


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.variance_epsilon)
