"""Getting the stock VLM and its tokenizer."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoTokenizer

from objdream.core.config.schema import VlmConfig
from objdream.core.errors import ObjDreamError
from objdream.core.models.pretrained import load_model, load_model_config
from objdream.encoder.collisions import find_collision
from objdream.vla.spec.policy_spec import PromptTemplate

MAX_INSTRUCTION_CHARS = 10_000


def architecture(config: VlmConfig) -> dict[str, Any]:
    """The VLM's transformers config, from which it can be built without its repository."""
    if config.architecture:
        values = dict(config.architecture)
    else:
        values = json.loads(load_model_config(AutoConfig, config.model).to_json_string(use_diff=False))
        values.pop("_name_or_path", None)
    if values.get("model_type") not in ("qwen3_vl", "smolvlm"):
        raise ObjDreamError(f"vlm.model must be a Qwen3-VL or SmolVLM2 model, and this is {values.get('model_type')}")
    if config.layers:
        values["text_config"] = values["text_config"] | {"num_hidden_layers": config.layers}
    return values


def new_vlm(values: Mapping[str, Any], dtype: torch.dtype = torch.float32) -> Any:
    """With random weights, and no language head."""
    return AutoModel.from_config(AutoConfig.for_model(**copy.deepcopy(values)), dtype=dtype)


def initial_vlm(config: VlmConfig, dtype: torch.dtype = torch.float32) -> Any:
    if config.architecture:
        return new_vlm(architecture(config), dtype)
    described = load_model_config(AutoConfig, config.model)
    described.text_config.num_hidden_layers = config.layers or described.text_config.num_hidden_layers
    return load_model(AutoModel, config.model, dtype=dtype, config=described)


class TokenizedInstruction(NamedTuple):
    ids: Tensor  # int64 [B, I], padded on the left
    mask: Tensor  # bool [B, I]: false at padding


class Tokenizer:
    def __init__(self, config: VlmConfig) -> None:
        self.config = config
        self._tokenizer = load_model_config(AutoTokenizer, config.model)
        # Only the opening's plain ending is joined to an instruction, so that markup in the instruction stays text.
        split = self._end_of_markup(config.opening) if config.joined_opening else len(config.opening)
        self._opening_ids = self._encode(config.opening[:split], markup=True)
        self._joined_text = config.opening[split:]

    def template(self) -> PromptTemplate:
        return PromptTemplate(
            **{name: self._encode(getattr(self.config, name), markup=True) for name in PromptTemplate.model_fields}
        )

    def check_fits(self, architecture: Mapping[str, Any]) -> None:
        if len(self._tokenizer) > architecture["text_config"].get("vocab_size", math.inf):
            raise ObjDreamError(
                f"{self.config.model} has more tokens than vlm.architecture: "
                "to use that model's own weights, start from the small or paper preset"
            )

    def __call__(self, instructions: Sequence[str], length: int | None = None) -> TokenizedInstruction:
        """Padded to `length`, or to the longest. Padding changes no output."""
        tokens = {text: self._instruction(text) for text in dict.fromkeys(instructions)}
        if alike := find_collision(tokens):
            raise ObjDreamError(
                f"the instructions {alike[0]!r} and {alike[1]!r} get the same tokens, since the vocabulary of "
                f"{self.config.model.partition('@')[0]} lacks what tells them apart: reword them in English, "
                "or use the small or paper preset, whose VLMs have tokens for any text"
            )
        rows = [tokens[text] for text in instructions]
        length = length or max(map(len, rows))
        ids = torch.tensor([[-1] * (length - len(row)) + row for row in rows])
        return TokenizedInstruction(ids.clamp(min=0), ids >= 0)

    def _instruction(self, text: str) -> list[int]:
        words = " ".join(text[:MAX_INSTRUCTION_CHARS].split())
        if not self._encode(words, markup=False):
            raise ObjDreamError("an instruction is blank: say what the robot should do")
        row = self._opening_ids + self._encode(self._joined_text + words, markup=False)
        if len(row) > self.config.instruction_tokens or len(text) > MAX_INSTRUCTION_CHARS:
            raise ObjDreamError(
                f"the instruction {text[:40]!r}... is over {self.config.instruction_tokens} tokens: "
                "shorten it, or train with more vlm.instruction_tokens"
            )
        return row

    def _end_of_markup(self, text: str) -> int:
        """Returns where the last special token in `text` ends, or 0 if it has none."""
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        return max((text.rindex(token) + len(token) for token in special if token in text), default=0)

    def _encode(self, text: str, markup: bool) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=not markup)
