"""Getting the stock VLM and its tokenizer."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoTokenizer

from objdream.core.config import Strict, VlmConfig
from objdream.core.errors import ObjDreamError
from objdream.core.nn.pretrained import load_described, load_model

MAX_INSTRUCTION_CHARS = 10_000


def architecture(config: VlmConfig) -> dict[str, Any]:
    """The VLM's transformers config, from which it can be built without its repository."""
    if config.architecture:
        values = dict(config.architecture)
    else:
        values = json.loads(load_described(AutoConfig, config.model).to_json_string(use_diff=False))
        values.pop("_name_or_path", None)
    if values.get("model_type") not in ("qwen3_vl", "smolvlm"):
        raise ObjDreamError(f"vlm.model must be a Qwen3-VL or SmolVLM2 model, and this is {values.get('model_type')}")
    return values


def new_vlm(values: Mapping[str, Any], dtype: torch.dtype = torch.float32) -> Any:
    """With random weights, and no language head."""
    return AutoModel.from_config(AutoConfig.for_model(**copy.deepcopy(values)), dtype=dtype)


def initial_vlm(config: VlmConfig, dtype: torch.dtype = torch.float32) -> Any:
    if config.architecture:
        return new_vlm(architecture(config), dtype)
    return load_model(AutoModel, config.model, dtype=dtype)


class Template(Strict):
    """The token ids that surround the images and follow the object block."""

    before_image: list[int]
    after_image: list[int]
    action_prompt: list[int]


class Instruction(NamedTuple):
    ids: Tensor  # int64 [B, I], padded on the left
    mask: Tensor  # bool [B, I]: false at padding


class Tokenizer:
    def __init__(self, config: VlmConfig) -> None:
        self.config = config
        self._tokenizer = load_described(AutoTokenizer, config.model)

    def template(self) -> Template:
        return Template(
            **{name: self._encode(getattr(self.config, name), markup=True) for name in Template.model_fields}
        )

    def check_fits(self, architecture: Mapping[str, Any]) -> None:
        if len(self._tokenizer) > architecture["text_config"].get("vocab_size", math.inf):
            raise ObjDreamError(
                f"{self.config.model} has more tokens than vlm.architecture: "
                "to use that model's own weights, start from the small or paper preset"
            )

    def __call__(self, instructions: Sequence[str], length: int | None = None) -> Instruction:
        """Padded to `length`, or to the longest. Padding changes no output."""
        rows = [self._instruction(text) for text in instructions]
        length = length or max(map(len, rows))
        ids = torch.tensor([[-1] * (length - len(row)) + row for row in rows])
        return Instruction(ids.clamp(min=0), ids >= 0)

    def _instruction(self, text: str) -> list[int]:
        words = self._encode(" ".join(text[:MAX_INSTRUCTION_CHARS].split()), markup=False)
        if not words:
            raise ObjDreamError("an instruction is blank: say what the robot should do")
        row = self._encode(self.config.opening, markup=True) + words
        if len(row) > self.config.instruction_tokens or len(text) > MAX_INSTRUCTION_CHARS:
            raise ObjDreamError(
                f"the instruction {text[:40]!r}... is over {self.config.instruction_tokens} tokens: "
                "shorten it, or train with more vlm.instruction_tokens"
            )
        return row

    def _encode(self, text: str, markup: bool) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=not markup)
