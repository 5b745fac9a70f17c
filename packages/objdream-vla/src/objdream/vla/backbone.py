"""f_psi: the VLM with the object block in its sequence, as one forward over transformers' weights.

The sequence is: instruction, images, state token, object block, action prompt. Shapes are static, and nothing waits
for the host. Axes: B batch, V views, L layers, I instruction length, S sequence length, K block length, D width.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from objdream.core.errors import ObjDreamError
from objdream.core.nn.layers import attend, merge_heads
from objdream.vla.vision import Qwen3Vision, SmolVision, rotate
from objdream.vla.vlm import Instruction, Template

# (layer, normalised hidden states [B, R, D] from the object block on) -> bias [B, heads, R, N] on the base tokens
Bias = Callable[[int, Tensor], Tensor]


class Prefix(NamedTuple):
    """The instruction's part of the work, which holds for a whole episode."""

    keys: list[Tensor]  # for each layer, [B, kv heads, I, head width]
    values: list[Tensor]
    layers: Tensor  # [L, B, I, D]
    mask: Tensor  # bool [B, I]


class Context(NamedTuple):
    """C_t."""

    layers: Tensor  # [L, B, S, D]: each layer's output, after DeepStack and before the final norm
    mask: Tensor  # bool [B, S]: false at padding and invalid slots


class Backbone(nn.Module):
    template_ids: Tensor
    offsets: Tensor
    frequencies: Tensor
    axes: Tensor
    allowed: Tensor

    def __init__(self, stock: Any, template: Template, image_size: int, views: int, block_length: int) -> None:
        super().__init__()
        is_qwen = stock.config.model_type == "qwen3_vl"
        text, config = stock.language_model if is_qwen else stock.text_model, stock.config.text_config
        self.vision = (Qwen3Vision if is_qwen else SmolVision)(stock, image_size)
        if image_size % (stride := _token_stride(stock.config)):
            raise ObjDreamError(f"vlm.image_size must be a multiple of {stride} for this VLM, and is {image_size}")
        self.embed_tokens, self.layers = text.embed_tokens, text.layers
        self.width: int = config.hidden_size
        self.heads: int = config.num_attention_heads

        parts = template.before_image, template.after_image, template.action_prompt
        self.template_lengths = [len(part) for part in parts]
        self.register_buffer("template_ids", torch.tensor([i for part in parts for i in part], dtype=torch.long), False)

        # Positions count from the instruction's end. Every slot takes one, valid or not.
        before, after, prompt = self.template_lengths
        spans = [_text(before), self.vision.positions(), _text(after)] * views + [_text(1 + block_length + prompt)]
        offsets = torch.zeros(3, 0, dtype=torch.long)
        for span in spans:
            offsets = torch.cat([offsets, span + (offsets.max() + 1 if offsets.numel() else 0)], dim=1)
        self.register_buffer("offsets", offsets, False)

        rows = torch.arange(offsets.shape[1])
        self.block_start: int = len(rows) - prompt - block_length  # counted from the instruction's end
        in_block = (rows >= self.block_start) & (rows < self.block_start + block_length)
        self.register_buffer("allowed", (rows <= rows[:, None]) | (in_block & in_block[:, None]), False)

        pairs = torch.arange(config.head_dim // 2)
        self.register_buffer("frequencies", 1 / config.rope_parameters["rope_theta"] ** (pairs / len(pairs)), False)
        # Interleaved M-RoPE: frequencies take turns at time, height and width, until a section is used up.
        sections = torch.tensor(config.rope_parameters.get("mrope_section", [0, 0, 0]))
        self.register_buffer("axes", torch.where(pairs // 3 < sections[pairs % 3], pairs % 3, 0), False)

    def prefill(self, instruction: Instruction) -> Prefix:
        ids, mask = instruction
        rope = self._rope((mask.long().cumsum(1) - 1).clamp(min=0)[:, None].expand(-1, 3, -1))
        rows = torch.arange(ids.shape[1], device=ids.device)
        sees = ((rows <= rows[:, None]) & mask[:, None] | (rows == rows[:, None]))[:, None]
        x, keys, values, outputs = self.embed_tokens(ids), [], [], []
        for layer in self.layers:
            query, key, value = _project(layer.self_attn, _norm(layer.input_layernorm, x), rope)
            x = _finish(layer, x, attend(query, key, value, sees))
            keys.append(key)
            values.append(value)
            outputs.append(x)
        return Prefix(keys, values, torch.stack(outputs), mask)

    def forward(self, prefix: Prefix, images: Tensor, tokens: Tensor, valid: Tensor, bias: Bias | None) -> Context:
        """`images` is [B, V, 3, H, W] in 0..1. `tokens` [B, 1 + K, D] and `valid` are the state token and block."""
        x, deepstack = self._embed(images, tokens)
        rope = self._rope(prefix.mask.sum(1)[:, None, None] + self.offsets)
        start, length = self.block_start, prefix.mask.shape[1]
        own = F.pad(valid, (start - 1, self.template_lengths[2]), value=True)
        # Every row sees itself, so that no softmax is over nothing.
        sees = self.allowed & own[:, None] | torch.eye(x.shape[1], dtype=torch.bool, device=x.device)
        sees = torch.cat([prefix.mask[:, None].expand(-1, x.shape[1], -1), sees], dim=2)[:, None]
        barred = torch.where(sees[:, :, start:], 0.0, -torch.inf)

        outputs = []
        for index, layer in enumerate(self.layers):
            normed = _norm(layer.input_layernorm, x)
            query, key, value = _project(layer.self_attn, normed, rope)
            key, value = torch.cat([prefix.keys[index], key], dim=2), torch.cat([prefix.values[index], value], dim=2)
            if bias is None:
                attended = attend(query, key, value, sees)
            else:
                # Rows before the block cannot see it, so only the few from there on need a mask for each head.
                end, routed = length + start, bias(index, normed[:, start:])
                routed = barred + F.pad(routed, (end, key.shape[2] - end - routed.shape[3]))
                early = query[:, :, :start], key[:, :, :end], value[:, :, :end], sees[:, :, :start, :end]
                late = query[:, :, start:], key, value, routed.to(query.dtype)
                attended = torch.cat([attend(*part) for part in (early, late)], 2)
            x = _finish(layer, x, attended)
            if index < len(deepstack):
                x = x + deepstack[index]
            outputs.append(x)
        return Context(torch.cat([prefix.layers, torch.stack(outputs)], dim=2), torch.cat([prefix.mask, own], dim=1))

    def _embed(self, images: Tensor, tokens: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """All that follows the instruction [B, S - I, D], and DeepStack's additions in the same shape."""
        batch = len(images)
        patches, deepstack = self.vision(2 * images.flatten(0, 1) - 1)
        template = self.embed_tokens(self.template_ids)
        before, after, prompt = template.split(self.template_lengths)
        framed = [before.expand(len(patches), -1, -1), patches.to(template.dtype), after.expand(len(patches), -1, -1)]
        views = torch.cat(framed, dim=1).view(batch, -1, self.width)
        x = torch.cat([views, tokens.to(template.dtype), prompt.expand(batch, -1, -1)], dim=1)
        deepstack = [F.pad(each, (0, 0, len(before), len(after))).view_as(views) for each in deepstack]
        return x, [F.pad(each, (0, 0, 0, x.shape[1] - views.shape[1])) for each in deepstack]

    def _rope(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """[B, 3, S] -> cosines and sines [B, 1, S, head width]."""
        angles = (positions[:, self.axes].transpose(1, 2) * self.frequencies).repeat(1, 1, 2)[:, None]
        return angles.cos(), angles.sin()


def _token_stride(config: Any) -> int:
    vision = config.vision_config
    return vision.patch_size * (vision.spatial_merge_size if config.model_type == "qwen3_vl" else config.scale_factor)


def _text(length: int) -> Tensor:
    return torch.arange(length).expand(3, -1)


def _norm(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.variance_epsilon)


def _project(attention: Any, x: Tensor, rope: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    query, key, value = (each(x).unflatten(2, (-1, attention.head_dim)) for each in projections)
    if hasattr(attention, "q_norm"):
        query, key = _norm(attention.q_norm, query), _norm(attention.k_norm, key)
    return rotate(query.transpose(1, 2), *rope), rotate(key.transpose(1, 2), *rope), value.transpose(1, 2)


def _finish(layer: Any, x: Tensor, attended: Tensor) -> Tensor:
    x = x + layer.self_attn.o_proj(merge_heads(attended))
    return x + layer.mlp(_norm(layer.post_attention_layernorm, x))
