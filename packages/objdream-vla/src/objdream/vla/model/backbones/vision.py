"""Builds the image tower that the setting `vlm.image_tower` asks for.

The two frozen kinds have a `features` step, whose output training caches, and an `embed` step that follows it.
Axes: B batch, S an image's side in pixels, P tokens of one image, C feature width, D the language model's width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from objdream.core.config.schema import Config, EncoderConfig
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.models.hiera import Hiera
from objdream.encoder.frozen import backbone_channels, load_backbone
from objdream.vla.model.backbones.base import VisionTower, group_patches, sequential_positions
from objdream.vla.model.backbones.registry import find_vision_tower

SAM2_TOKEN_STRIDE = 32  # pixels
SAM2_CELLS = 2  # along the side of one token
SAM2_CELL_WIDTH = 24  # narrow, because a wide projection of so many features would memorise each frame


def build_image_tower(stock: Any, config: Config) -> Any:
    """Returns the `VisionTower` of the transformers model `stock`, that tower frozen, or a `Sam2Vision`."""
    size = config.vlm.image_size
    width = stock.config.text_config.hidden_size
    if config.vlm.image_tower == "sam2":
        return Sam2Vision(config.encoder, size, width)
    tower_class = find_vision_tower(stock.config.model_type)
    stride = tower_class.token_stride(stock.config)
    if size % stride:
        raise ObjDreamError(
            f"vlm.image_size must be a multiple of {stride} for this VLM, but it is {size}", ErrorCode.INVALID_SETTING
        )
    tower = tower_class(stock, size)
    return FrozenVision(tower, width) if config.vlm.image_tower == "frozen" else tower


class Sam2Vision(nn.Module):
    """An image tower for a VLM that is trained from scratch. It is a small projection of SAM2's frozen features."""

    def __init__(self, encoder: EncoderConfig, image_size: int, width: int) -> None:
        super().__init__()
        self.source = encoder.model_copy(update={"image_size": image_size})
        self.side = image_size // 2 ** (encoder.backbone_stages + 1)
        self.tokens_per_side = image_size // SAM2_TOKEN_STRIDE
        channels = backbone_channels(encoder)[-1]
        self.feature_count = (SAM2_CELLS * self.tokens_per_side) ** 2 * channels  # numbers cached for one view
        self.narrow = nn.Linear(channels, SAM2_CELL_WIDTH)
        self.merge = nn.Linear(SAM2_CELL_WIDTH * SAM2_CELLS**2, width)
        self.position = nn.Parameter(0.1 * torch.randn(self.tokens_per_side**2, width))
        self.hiera: Hiera | None = None

    def load_frozen(self, dtype: torch.dtype) -> None:
        """Loads SAM2's weights. A policy in training lacks them, so that no checkpoint holds a copy."""
        self.hiera = load_backbone(self.source).to(dtype)

    def features(self, pixels: Tensor) -> Tensor:
        """Runs SAM2 on images [B, 3, S, S] in -1..1. Returns [B, P * cells, C], with each token's cells together."""
        assert self.hiera is not None
        grid = self.hiera((pixels + 1) / 2)[-1]
        grid = F.adaptive_avg_pool2d(grid.permute(0, 3, 1, 2), SAM2_CELLS * self.tokens_per_side).permute(0, 2, 3, 1)
        return F.layer_norm(group_patches(grid, SAM2_CELLS), grid.shape[-1:])

    def embed(self, features: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Projects SAM2's features to tokens [B, P, D]. This tower has no DeepStack outputs."""
        cells = F.silu(self.narrow(features.to(self.narrow.weight.dtype)))
        return self.merge(cells.reshape(len(cells), len(self.position), -1)) + self.position, []

    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        return self.embed(self.features(pixels))

    def positions(self) -> Tensor:
        """Returns the rotary positions [3, P] of an image's tokens, which are numbered in order, as words are."""
        return sequential_positions(self.tokens_per_side**2)


class FrozenVision(nn.Module):
    """A wrapper that freezes a VLM's vision tower, so that training can cache the tower's output."""

    def __init__(self, tower: VisionTower, width: int) -> None:
        super().__init__()
        self.tower = tower.requires_grad_(False)
        self.width = width
        self.side = tower.side
        self.tokens_per_side = tower.tokens_per_side
        outputs = 1 + tower.deepstack_count
        self.feature_count = self.tokens_per_side**2 * width * outputs  # numbers cached for one view

    def features(self, pixels: Tensor) -> Tensor:
        """Encodes images [B, 3, S, S] in -1..1. Returns [B, P, C]: the tokens and DeepStack outputs, concatenated."""
        tokens, deepstack = self.tower(pixels)
        return torch.cat([tokens, *deepstack], dim=-1)

    def embed(self, features: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Splits the result of `features` back into the tokens [B, P, D] and the DeepStack outputs."""
        tokens, *deepstack = features.split(self.width, dim=-1)
        return tokens, deepstack

    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        return self.embed(self.features(pixels))

    def positions(self) -> Tensor:
        return self.tower.positions()
