"""The base classes that a family of vision-language models (VLMs) implements.

The families share one forward pass of the language model. They differ only in how they turn an image into tokens.
Axes: B batch, S an image's side in pixels, P tokens of one image, D the language model's width.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn


class VisionLayer(nn.Module):
    """The base class of the transformer layer that a vision tower repeats.

    The base class has no behaviour, so a subclass supplies all the weights and `forward`.
    ObjDream finds these layers by their class, to compile, checkpoint, shard and quantise them, and to add LoRA.
    """


class VisionTower(nn.Module, ABC):
    """The part of a VLM that turns a square image into tokens for the language model.

    A subclass takes over the weights of transformers' model, and keeps only those that its forward pass uses.

    A subclass must implement `token_stride` and `forward`. The base class has defaults for `positions` and
    `deepstack_count`.
    """

    deepstack_count: int = 0
    """The number of DeepStack outputs, which are image features that are added after the first language layers."""

    def __init__(self, stock: Any, image_size: int) -> None:
        """Computes `side` and `tokens_per_side`, the numbers of patches and of tokens along one side of an image.

        `stock` is the whole VLM, as transformers' `AutoModel` builds it. `image_size` is the image's side in pixels.

        The base class sets both numbers. A subclass only calls `super().__init__(stock, image_size)`, and then takes
        the modules that it needs from `stock`.
        """
        super().__init__()
        self.side: int = image_size // stock.config.vision_config.patch_size  # in patches
        self.tokens_per_side: int = image_size // self.token_stride(stock.config)

    @staticmethod
    @abstractmethod
    def token_stride(config: Any) -> int:
        """Returns the side, in pixels, of the square that one token covers, given the VLM's transformers config."""

    @abstractmethod
    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Encodes RGB images [B, 3, S, S] in -1..1. Returns tokens [B, P, D], and DeepStack outputs of that shape."""

    def positions(self) -> Tensor:
        """Returns the rotary positions [3, P] of an image's tokens, counted from the first token.

        The three rows are time, height and width. The base class numbers the tokens in order, as words are numbered.
        """
        return sequential_positions(self.tokens_per_side**2)


def sequential_positions(length: int) -> Tensor:
    """Returns the rotary positions [3, length] of tokens that follow each other as words do."""
    return torch.arange(length).expand(3, -1)


def group_patches(grid: Tensor, group: int) -> Tensor:
    """Flattens [B, side, side, C] to [B, side * side, C], keeping each square of `group` x `group` patches together."""
    return grid.unflatten(2, (-1, group)).unflatten(1, (-1, group)).transpose(2, 3).flatten(1, 4)
