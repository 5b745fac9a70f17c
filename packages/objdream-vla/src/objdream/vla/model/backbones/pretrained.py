"""Builds or loads the vision-language model (VLM) through transformers, and tokenises instructions for it."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoTokenizer

from objdream.core.config.schema import VlmConfig
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.models.pretrained import load_model, load_model_config
from objdream.encoder.collisions import find_collision
from objdream.vla.model.backbones.registry import find_vision_tower
from objdream.vla.spec.policy_spec import PromptTemplate

MAX_INSTRUCTION_CHARS = 10_000


def architecture(config: VlmConfig) -> dict[str, Any]:
    """Returns the VLM's transformers config as plain values, from which it can be built without its repository.

    The config is `vlm.architecture` if that is set, and otherwise that of `vlm.model`. `vlm.layers` replaces its number
    of layers. A family of VLMs that has no installed backbone is refused.
    """
    if config.architecture:
        values = dict(config.architecture)
    else:
        values = json.loads(load_model_config(AutoConfig, config.model).to_json_string(use_diff=False))
        values.pop("_name_or_path", None)
    find_vision_tower(values.get("model_type"))  # refuses an unknown family before any weights are downloaded
    if config.layers:
        values["text_config"] = values["text_config"] | {"num_hidden_layers": config.layers}
    return values


def new_vlm(values: Mapping[str, Any], dtype: torch.dtype = torch.float32) -> Any:
    """Builds a VLM from the config that `architecture` returns. It has random weights and no language head."""
    return AutoModel.from_config(AutoConfig.for_model(**copy.deepcopy(values)), dtype=dtype)


def initial_vlm(config: VlmConfig, dtype: torch.dtype = torch.float32) -> Any:
    """Returns the VLM that training starts from. It is pretrained, unless `vlm.architecture` is set."""
    if config.architecture:
        return new_vlm(architecture(config), dtype)
    model_config = load_model_config(AutoConfig, config.model)
    model_config.text_config.num_hidden_layers = config.layers or model_config.text_config.num_hidden_layers
    return load_model(AutoModel, config.model, dtype=dtype, config=model_config)


class TokenizedInstruction(NamedTuple):
    """A batch of B instructions as I tokens each. Each starts with the text of `vlm.opening`."""

    ids: Tensor  # int64 [B, I], padded on the left
    mask: Tensor  # bool [B, I]: false at padding


class Tokenizer:
    """The VLM's tokenizer, for instructions and for the fixed parts of the prompt.

    "Markup" means special tokens, such as `<|im_start|>`. The prompt may have markup, but an instruction is plain text.
    """

    def __init__(self, config: VlmConfig) -> None:
        self.config = config
        self._tokenizer = load_model_config(AutoTokenizer, config.model)
        # Only the opening's plain ending is joined to an instruction, so that markup in the instruction stays text.
        split = self._end_of_markup(config.opening) if config.joined_opening else len(config.opening)
        self._opening_ids = self._encode(config.opening[:split], markup=True)
        self._joined_text = config.opening[split:]

    def template(self) -> PromptTemplate:
        """Tokenises the fixed texts that surround each image and follow the object block."""
        return PromptTemplate(
            **{name: self._encode(getattr(self.config, name), markup=True) for name in PromptTemplate.model_fields}
        )

    def check_fits(self, architecture: Mapping[str, Any]) -> None:
        """Raises an error if the tokenizer has more tokens than the VLM's embedding table."""
        if len(self._tokenizer) > architecture["text_config"].get("vocab_size", math.inf):
            raise ObjDreamError(
                f"the tokenizer of {self.config.model} has more tokens than vlm.architecture allows: "
                "to use that model's own weights, set vlm.architecture to null and vlm.image_tower to trained or "
                "frozen, or start from the small or paper preset",
                ErrorCode.INVALID_SETTING,
            )

    def __call__(self, instructions: Sequence[str], length: int | None = None) -> TokenizedInstruction:
        """Tokenises instructions, and pads them to `length` or else to the longest. Padding changes no output.

        Raises an error if an instruction is blank or over `vlm.instruction_tokens`, or if two different instructions
        get the same tokens.
        """
        tokens = {text: self._encode_instruction(text) for text in dict.fromkeys(instructions)}
        if collision := find_collision(tokens):
            raise ObjDreamError(
                f"the instructions {collision[0]!r} and {collision[1]!r} get the same tokens, since the vocabulary of "
                f"{self.config.model.partition('@')[0]} lacks what tells them apart: reword the instructions in "
                "English, or use the small or paper preset, whose VLMs have tokens for any text",
                ErrorCode.INVALID_INSTRUCTION,
            )
        rows = [tokens[text] for text in instructions]
        length = length or max(map(len, rows))
        ids = torch.tensor([[-1] * (length - len(row)) + row for row in rows])
        return TokenizedInstruction(ids.clamp(min=0), ids >= 0)

    def _encode_instruction(self, text: str) -> list[int]:
        words = " ".join(text[:MAX_INSTRUCTION_CHARS].split())
        if not self._encode(words, markup=False):
            raise ObjDreamError("an instruction is blank: say what the robot should do", ErrorCode.INVALID_INSTRUCTION)
        row = self._opening_ids + self._encode(self._joined_text + words, markup=False)
        if len(row) > self.config.instruction_tokens or len(text) > MAX_INSTRUCTION_CHARS:
            raise ObjDreamError(
                f"the instruction {text[:40]!r}... is over {self.config.instruction_tokens} tokens: "
                "shorten the instruction, or train with a larger vlm.instruction_tokens",
                ErrorCode.INVALID_INSTRUCTION,
            )
        return row

    def _end_of_markup(self, text: str) -> int:
        """Returns where the last special token in `text` ends, or 0 if it has none."""
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        return max((text.rindex(token) + len(token) for token in special if token in text), default=0)

    def _encode(self, text: str, markup: bool) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=not markup)
