"""f_psi: the VLM with the object block in its sequence, as one forward over transformers' weights.

The sequence is: instruction, images, state token, object block, action prompt. Shapes are static, and nothing waits
for the host. Axes: B batch, V views, L layers, I instruction length, S sequence length, K block length, D width.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from objdream.core.config.schema import Config
from objdream.core.errors import ObjDreamError
from objdream.core.models.layers import attention_bias, masked_mean
from objdream.vla.model.backbones.layers import Rope, Route, TextLayer
from objdream.vla.model.backbones.pretrained import PromptTemplate, TokenizedInstruction
from objdream.vla.model.backbones.vision import FrozenVision, Qwen3Vision, Sam2Vision, SmolVision
from objdream.vla.model.routing import Router


class Prefix(NamedTuple):
    """The instruction's part of the work, which holds for a whole episode."""

    keys: Tensor  # [B, L, kv heads, I, head width]
    values: Tensor
    layers: Tensor  # [B, L, I, D]
    mask: Tensor  # bool [B, I]
    summary: Tensor  # [B, D]: the mean of its word embeddings


class VisionFeatures(NamedTuple):
    """What the image tower makes of the views."""

    tokens: Tensor  # [B * V, P, D]
    deepstack: list[Tensor]  # what is added to those after each of the first layers


class Context(NamedTuple):
    """C_t."""

    layers: Tensor  # [L, B, S, D]: each layer's output, after DeepStack and before the final norm
    mask: Tensor  # bool [B, S]: false at padding and invalid slots


class Backbone(nn.Module):
    template_ids: Tensor
    offsets: Tensor
    frequencies: Tensor
    axes: Tensor

    def __init__(self, stock: Any, template: PromptTemplate, settings: Config, views: int, block_length: int) -> None:
        super().__init__()
        is_qwen = stock.config.model_type == "qwen3_vl"
        text, config = stock.language_model if is_qwen else stock.text_model, stock.config.text_config
        self.vision = _tower(stock, settings)
        self.embed_tokens, self.layers = text.embed_tokens, nn.ModuleList(map(TextLayer, text.layers))
        self.embed_tokens.requires_grad_(settings.vlm.train_embeddings)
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

        self.block_length = block_length
        self.block_start: int = offsets.shape[1] - prompt - block_length  # counted from the instruction's end

        pairs = torch.arange(config.head_dim // 2)
        self.register_buffer("frequencies", 1 / config.rope_parameters["rope_theta"] ** (pairs / len(pairs)), False)
        # Interleaved M-RoPE: frequencies take turns at time, height and width, until a section is used up.
        sections = torch.tensor(config.rope_parameters.get("mrope_section", [0, 0, 0]))
        self.register_buffer("axes", torch.where(pairs // 3 < sections[pairs % 3], pairs % 3, 0), False)

    def prefill(self, instruction: TokenizedInstruction) -> Prefix:
        x, rope = self.embed_tokens(instruction.ids), self._rope(_counted(instruction.mask))
        bias, parts = attention_bias(_sees(instruction.mask, 0, 0), x.dtype), []
        for layer in self.layers:
            x, key, value = layer(x, rope, bias, None, None)
            parts.append((key, value, x))
        keys, values, layers = (torch.stack(each, dim=1) for each in zip(*parts, strict=True))
        return Prefix(keys, values, layers, instruction.mask, self.summary(instruction))

    def summary(self, text: TokenizedInstruction | Prefix) -> Tensor:
        """Returns the mean of the instruction's word embeddings [B, D], which passes no gradient."""
        if isinstance(text, Prefix):
            return text.summary
        return masked_mean(self.embed_tokens(text.ids).detach(), text.mask[..., None], 1)

    def encode_images(self, images: Tensor, features: Tensor | None = None) -> VisionFeatures:
        """From [B, V, 3, H, W] in 0..1, or from a frozen tower's cached `features` [B, V, P, C] of those."""
        if features is not None:
            return VisionFeatures(*self.vision.embed(features.flatten(0, 1)))
        return VisionFeatures(*self.vision(2 * images.flatten(0, 1) - 1))

    def forward(
        self,
        text: TokenizedInstruction | Prefix,
        vision_features: VisionFeatures,
        tokens: Tensor,
        valid: Tensor,
        routes: list[tuple[Router, Tensor]],
        watched: list[Tensor] | None = None,
    ) -> Context:
        """`tokens` [B, 1 + K, D] and `valid` are the state token and block. `routes` has each layer's, or is empty."""
        x, deepstack = self._embed(None if isinstance(text, Prefix) else text.ids, vision_features, tokens)
        length, own = text.mask.shape[1], F.pad(valid, (self.block_start - 1, self.template_lengths[2]), value=True)
        mask = torch.cat([text.mask, own], dim=1)
        done, start = mask.shape[1] - x.shape[1], length + self.block_start
        positions = torch.cat([_counted(text.mask), text.mask.sum(1)[:, None, None] + self.offsets], dim=2)
        rope = self._rope(positions[:, :, done:])
        bias = attention_bias(_sees(mask, start, start + self.block_length)[:, :, done:], x.dtype)

        outputs = []
        for index, layer in enumerate(self.layers):
            past = (text.keys[:, index], text.values[:, index]) if isinstance(text, Prefix) else None
            route = Route(*routes[index], mask.shape[1] - start, watched) if routes else None
            x, _, _ = layer(x, rope, bias, past, route)
            if index < len(deepstack):
                x = x + deepstack[index]
            outputs.append(x)
        layers = torch.stack(outputs)
        return Context(
            torch.cat([text.layers.transpose(0, 1), layers], 2) if isinstance(text, Prefix) else layers, mask
        )

    def _embed(
        self, ids: Tensor | None, vision_features: VisionFeatures, tokens: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """The sequence [B, S, D], less the instruction if there are no `ids`, and DeepStack's additions to it."""
        template = self.template_ids.expand(len(tokens), -1)
        # One look-up, since each makes a gradient as large as the whole table.
        embedded = self.embed_tokens(template if ids is None else torch.cat([ids, template], dim=1))
        words, before, after, prompt = embedded.split(
            [embedded.shape[1] - template.shape[1], *self.template_lengths], 1
        )
        views = vision_features.tokens.to(embedded.dtype).unflatten(0, (len(tokens), -1)).unbind(1)
        framed = [part for view in views for part in (before, view, after)]
        x = torch.cat([words, *framed, tokens.to(embedded.dtype), prompt], dim=1)
        deepstack = [
            F.pad(each, (0, 0, *self.template_lengths[:2])).view(len(x), -1, self.width)
            for each in vision_features.deepstack
        ]
        return x, [F.pad(each, (0, 0, words.shape[1], tokens.shape[1] + prompt.shape[1])) for each in deepstack]

    def _rope(self, positions: Tensor) -> Rope:
        """[B, 3, S] -> cosines and sines [B, 1, S, head width]."""
        angles = (positions[:, self.axes].transpose(1, 2) * self.frequencies).repeat(1, 1, 2)[:, None]
        return angles.cos(), angles.sin()


def _tower(stock: Any, config: Config) -> Any:
    size = config.vlm.image_size
    width = stock.config.text_config.hidden_size
    if config.vlm.image_tower == "sam2":
        return Sam2Vision(config.encoder, size, width)
    if size % (stride := _token_stride(stock.config)):
        raise ObjDreamError(f"vlm.image_size must be a multiple of {stride} for this VLM, and is {size}")
    tower = Qwen3Vision(stock, size) if stock.config.model_type == "qwen3_vl" else SmolVision(stock, size)
    return FrozenVision(tower, width) if config.vlm.image_tower == "frozen" else tower


def _token_stride(config: Any) -> int:
    vision = config.vision_config
    return vision.patch_size * (vision.spatial_merge_size if config.model_type == "qwen3_vl" else config.scale_factor)


def _text(length: int) -> Tensor:
    return torch.arange(length).expand(3, -1)


def _counted(mask: Tensor) -> Tensor:
    """The instruction's positions [B, 3, I]. Padding takes none."""
    return (mask.long().cumsum(1) - 1).clamp(min=0)[:, None].expand(-1, 3, -1)


def _sees(keys: Tensor, start: int, end: int) -> Tensor:
    """M, bool [B, 1, S, S]: causal, and bidirectional from `start` to `end`, over the valid `keys` [B, S]."""
    rows = torch.arange(keys.shape[1], device=keys.device)
    in_block = (rows >= start) & (rows < end)
    allowed = (rows <= rows[:, None]) | (in_block & in_block[:, None])
    return (allowed & keys[:, None] | (rows == rows[:, None]))[:, None]  # a row sees itself, so no softmax is empty
