"""The vision-language model (VLM) with the object block in its sequence, which is f_psi in the paper.

The sequence is: instruction, images, state token, object block, action prompt. All shapes are static, and no tensor's
value is read on the host, so that a CUDA graph can record the forward pass.
Axes: B batch, V views, P tokens of one image, L layers, I instruction length, S sequence length,
K the object block's length, D width.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from objdream.core.config.schema import Config
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.models.layers import attention_bias, masked_mean
from objdream.vla.model.backbones.base import sequential_positions
from objdream.vla.model.backbones.layers import Rope, Route, TextLayer
from objdream.vla.model.backbones.pretrained import TokenizedInstruction
from objdream.vla.model.backbones.vision import build_image_tower
from objdream.vla.model.routing import Router
from objdream.vla.spec.policy_spec import PromptTemplate


class Prefix(NamedTuple):
    """The VLM's cached results for an instruction. They stay the same for a whole episode."""

    keys: Tensor  # [B, L, kv heads, I, head width]
    values: Tensor  # [B, L, kv heads, I, head width]
    layers: Tensor  # [B, L, I, D]: each layer's output
    mask: Tensor  # bool [B, I]: false at padding
    mean_embedding: Tensor  # [B, D]: the mean of the instruction's word embeddings


class VisionFeatures(NamedTuple):
    """The image tower's output for all views."""

    tokens: Tensor  # [B * V, P, D]
    deepstack: list[Tensor]  # each [B * V, P, D]: entry l is added to the image tokens after language layer l


class Context(NamedTuple):
    """The VLM's hidden states, on which the action expert is conditioned (C_t in the paper)."""

    layers: Tensor  # [L, B, S, D]: each layer's output, after DeepStack and before the final norm
    mask: Tensor  # bool [B, S]: false at padding and invalid slots


class Backbone(nn.Module):
    """The policy's VLM: an image tower and a language model, whose attention to object tokens is routed by identity."""

    template_ids: Tensor  # the tokens before an image, those after an image, and the action prompt
    offsets: Tensor  # [3, S - I]: the rotary positions of all that follows the instruction, counted from its end
    frequencies: Tensor  # [head width / 2]: the rotary frequencies
    axes: Tensor  # [head width / 2]: whether each frequency turns with time (0), height (1) or width (2)

    def __init__(self, stock: Any, template: PromptTemplate, settings: Config, views: int, block_length: int) -> None:
        """Takes over the weights of `stock`, which is the VLM as transformers' `AutoModel` builds it.

        `views` is the number of cameras, and `block_length` is the number of tokens in the object block.
        """
        super().__init__()
        language_model = stock.get_decoder()
        config = stock.config.text_config
        _check_supported(language_model, config)
        self.vision = build_image_tower(stock, settings)
        self.embed_tokens = language_model.embed_tokens
        self.layers = nn.ModuleList(map(TextLayer, language_model.layers))
        self.embed_tokens.requires_grad_(settings.vlm.train_embeddings)
        self.width: int = config.hidden_size
        self.heads: int = config.num_attention_heads

        parts = template.before_image, template.after_image, template.action_prompt
        self.template_lengths = [len(part) for part in parts]
        template_ids = torch.tensor([token for part in parts for token in part], dtype=torch.long)
        self.register_buffer("template_ids", template_ids, persistent=False)

        # Every slot takes a position, whether it is valid or not.
        before, after, prompt = self.template_lengths
        view = [sequential_positions(before), self.vision.positions(), sequential_positions(after)]
        offsets = _join_positions([*view * views, sequential_positions(1 + block_length + prompt)])
        self.register_buffer("offsets", offsets, persistent=False)

        self.block_length = block_length
        self.block_start: int = offsets.shape[1] - prompt - block_length  # counted from the instruction's end

        pairs = torch.arange(language_model.layers[0].self_attn.head_dim // 2)
        frequencies = 1 / config.rope_parameters["rope_theta"] ** (pairs / len(pairs))
        self.register_buffer("frequencies", frequencies, persistent=False)
        # In interleaved M-RoPE, the frequencies go to time, height and width in turn, until a section is used up.
        sections = torch.tensor(config.rope_parameters.get("mrope_section", [0, 0, 0]))
        self.register_buffer("axes", torch.where(pairs // 3 < sections[pairs % 3], pairs % 3, 0), persistent=False)

    def prefill(self, instruction: TokenizedInstruction) -> Prefix:
        """Runs the language model on the instruction alone, so that the calls of an episode can reuse the result."""
        x = self.embed_tokens(instruction.ids)
        rope = self._rope(_instruction_positions(instruction.mask))
        bias = attention_bias(_attention_mask(instruction.mask, 0, 0), x.dtype)
        results = []
        for layer in self.layers:
            x, key, value = layer(x, rope, bias, None, None)
            results.append((key, value, x))
        keys, values, layers = (torch.stack(tensors, dim=1) for tensors in zip(*results, strict=True))
        return Prefix(keys, values, layers, instruction.mask, self.mean_embedding(instruction))

    def mean_embedding(self, text: TokenizedInstruction | Prefix) -> Tensor:
        """Returns the mean of the instruction's word embeddings [B, D]. No gradient flows through it."""
        if isinstance(text, Prefix):
            return text.mean_embedding
        return masked_mean(self.embed_tokens(text.ids).detach(), text.mask[..., None], 1)

    def encode_images(self, images: Tensor, features: Tensor | None = None) -> VisionFeatures:
        """Encodes `images` [B, V, 3, H, W] in 0..1, or uses a frozen tower's cached `features` [B, V, P, C]."""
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
        attention_log: list[Tensor] | None = None,
    ) -> Context:
        """Runs the language model on the whole sequence, or on all that follows a cached `Prefix`.

        `tokens` [B, 1 + K, D] are the state token and the object block, and `valid` [B, 1 + K] marks those that count.
        `routes` has each layer's router and identity keys, and is empty if routing is off. `Route` describes
        `attention_log`.
        """
        x, deepstack = self._embed(None if isinstance(text, Prefix) else text.ids, vision_features, tokens)
        after_instruction = F.pad(valid, (self.block_start - 1, self.template_lengths[2]), value=True)
        mask = torch.cat([text.mask, after_instruction], dim=1)
        cached = mask.shape[1] - x.shape[1]  # the number of tokens that the prefix has already computed
        start = text.mask.shape[1] + self.block_start
        later_positions = text.mask.sum(1)[:, None, None] + self.offsets
        positions = torch.cat([_instruction_positions(text.mask), later_positions], dim=2)
        rope = self._rope(positions[:, :, cached:])
        bias = attention_bias(_attention_mask(mask, start, start + self.block_length)[:, :, cached:], x.dtype)

        outputs = []
        for index, layer in enumerate(self.layers):
            past = (text.keys[:, index], text.values[:, index]) if isinstance(text, Prefix) else None
            route = Route(*routes[index], mask.shape[1] - start, attention_log) if routes else None
            x, _, _ = layer(x, rope, bias, past, route)
            if index < len(deepstack):
                x = x + deepstack[index]
            outputs.append(x)
        layers = torch.stack(outputs)
        if isinstance(text, Prefix):
            layers = torch.cat([text.layers.transpose(0, 1), layers], 2)
        return Context(layers, mask)

    def _embed(
        self, ids: Tensor | None, vision_features: VisionFeatures, tokens: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the embedded sequence [B, S, D], and the DeepStack outputs padded with zeros to the same shape.

        The sequence leaves out the instruction if `ids` is None.
        """
        template = self.template_ids.expand(len(tokens), -1)
        # All words are looked up at once, because each look-up makes a gradient as large as the whole table.
        embedded = self.embed_tokens(template if ids is None else torch.cat([ids, template], dim=1))
        word_count = embedded.shape[1] - template.shape[1]
        words, before, after, prompt = embedded.split([word_count, *self.template_lengths], 1)
        views = vision_features.tokens.to(embedded.dtype).unflatten(0, (len(tokens), -1)).unbind(1)
        framed = [part for view in views for part in (before, view, after)]
        x = torch.cat([words, *framed, tokens.to(embedded.dtype), prompt], dim=1)
        deepstack = []
        for features in vision_features.deepstack:
            over_views = F.pad(features, (0, 0, *self.template_lengths[:2])).view(len(x), -1, self.width)
            deepstack.append(F.pad(over_views, (0, 0, word_count, tokens.shape[1] + prompt.shape[1])))
        return x, deepstack

    def _rope(self, positions: Tensor) -> Rope:
        """Returns the rotary cosines and sines [B, 1, S, head width] for `positions` [B, 3, S]."""
        angles = (positions[:, self.axes].transpose(1, 2) * self.frequencies).repeat(1, 1, 2)[:, None]
        return angles.cos(), angles.sin()


def _check_supported(language_model: Any, config: Any) -> None:
    """Refuses a language model whose layers or position embedding `Backbone` would compute wrongly."""
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if rope_type != "default" or not all(map(TextLayer.supports, language_model.layers)):
        raise ObjDreamError(
            f"ObjDream cannot run this VLM's language model ({config.model_type}, rope_type {rope_type}): "
            "set vlm.model to a VLM whose language model has Llama's layers and the default rope_type",
            ErrorCode.INVALID_SETTING,
        )


def _join_positions(spans: list[Tensor]) -> Tensor:
    """Concatenates rotary positions [3, length]. Each span starts after the highest position before it."""
    joined = torch.zeros(3, 0, dtype=torch.long)
    for span in spans:
        first = joined.max() + 1 if joined.numel() else 0
        joined = torch.cat([joined, span + first], dim=1)
    return joined


def _instruction_positions(mask: Tensor) -> Tensor:
    """Returns the rotary positions [B, 3, I] of the instruction's tokens. Padding takes no position."""
    return (mask.long().cumsum(1) - 1).clamp(min=0)[:, None].expand(-1, 3, -1)


def _attention_mask(valid_keys: Tensor, start: int, end: int) -> Tensor:
    """Returns the attention mask, bool [B, 1, S, S], over the `valid_keys` [B, S]. It is M in the paper.

    Attention is causal, except that the tokens from `start` to `end` also attend to each other.
    """
    rows = torch.arange(valid_keys.shape[1], device=valid_keys.device)
    in_block = (rows >= start) & (rows < end)
    allowed = (rows <= rows[:, None]) | (in_block & in_block[:, None])
    itself = rows == rows[:, None]  # every token attends to itself, so that no softmax is empty
    return (allowed & valid_keys[:, None] | itself)[:, None]
