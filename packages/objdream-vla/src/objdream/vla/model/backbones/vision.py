"""The VLMs' image towers, as forwards over transformers' weights at one fixed image size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from objdream.core.config.schema import EncoderConfig
from objdream.core.models.hiera import Hiera
from objdream.encoder.frozen import backbone_channels, load_backbone
from objdream.vla.model.backbones.layers import Qwen3VisionLayer, SmolVisionLayer

SAM2_TOKEN_STRIDE = 32  # pixels
SAM2_CELLS = 2  # along the side of one token
SAM2_CELL_WIDTH = 24  # narrow, since a wide projection of so many features would learn each frame by heart


class Qwen3Vision(nn.Module):
    angles: Tensor

    def __init__(self, stock: Any, image_size: int) -> None:
        """`stock` is transformers' `Qwen3VLModel`."""
        super().__init__()
        visual, config = stock.visual, stock.config.vision_config
        self.patch, self.merge = config.patch_size, config.spatial_merge_size
        self.side = image_size // self.patch
        self.tokens_per_side: int = self.side // self.merge
        self.deepstack_blocks: list[int] = list(config.deepstack_visual_indexes)
        self.patch_embed, self.pos_embed = visual.patch_embed.proj, visual.pos_embed
        self.blocks = nn.ModuleList(map(Qwen3VisionLayer, visual.blocks))
        self.merger, self.deepstack_mergers = visual.merger, visual.deepstack_merger_list

        quarter = config.hidden_size // config.num_heads // 4
        places = torch.cartesian_prod(torch.arange(self.side), torch.arange(self.side)).view(1, self.side, self.side, 2)
        angles = _merge_order(places, self.merge)[0, ..., None] * 10_000 ** -(torch.arange(quarter) / quarter)
        self.register_buffer("angles", angles.flatten(1).repeat(1, 2), persistent=False)

    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """[B, 3, S, S] in -1..1 -> tokens [B, P, D], and the same from each DeepStack block."""
        patches = pixels.unflatten(3, (self.side, -1)).unflatten(2, (self.side, -1)).permute(0, 2, 4, 1, 3, 5)
        # Qwen3-VL shows its Conv3d the same picture twice, which is a linear layer with the two halves summed.
        weight = self.patch_embed.weight.sum(2).flatten(1)
        x = F.linear(_merge_order(patches.flatten(3), self.merge).to(weight.dtype), weight, self.patch_embed.bias)
        learned = self.pos_embed.weight.T.unflatten(1, (round(len(self.pos_embed.weight) ** 0.5), -1))[None]
        position = F.interpolate(learned.float(), self.side, mode="bilinear", align_corners=True)
        x = x + _merge_order(position.permute(0, 2, 3, 1), self.merge).to(weight.dtype)

        rope = self.angles.cos(), self.angles.sin()
        deepstack: list[Tensor] = []
        for index, block in enumerate(self.blocks):
            x = block(x, rope)
            if index in self.deepstack_blocks:
                deepstack.append(self.deepstack_mergers[len(deepstack)](x).unflatten(0, (len(x), -1)))
        return self.merger(x).unflatten(0, (len(x), -1)), deepstack

    def positions(self) -> Tensor:
        """M-RoPE positions [3, P] of an image's tokens, from that of its first: time, row, column."""
        steps = torch.arange(self.tokens_per_side)
        return F.pad(torch.cartesian_prod(steps, steps).view(-1, 2), (1, 0)).T


class SmolVision(nn.Module):
    position_ids: Tensor

    def __init__(self, stock: Any, image_size: int) -> None:
        """`stock` is transformers' `SmolVLMModel`."""
        super().__init__()
        tower, layers = stock.vision_model, nn.ModuleList(map(SmolVisionLayer, stock.vision_model.encoder.layers))
        self.tower: Any = nn.ModuleDict(dict(tower.named_children()) | {"encoder": nn.ModuleDict({"layers": layers})})
        self.connector = stock.connector
        self.side, trained_side = image_size // tower.patch_size, tower.embeddings.num_patches_per_side
        self.tokens_per_side: int = self.side // self.connector.scale_factor
        nearest = torch.arange(self.side) * trained_side // self.side
        self.register_buffer("position_ids", (nearest[:, None] * trained_side + nearest).flatten(), persistent=False)

    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """[B, 3, S, S] in -1..1 -> tokens [B, P, D], and no DeepStack features."""
        embeddings = self.tower.embeddings
        x = embeddings.patch_embedding(pixels.to(embeddings.patch_embedding.weight.dtype)).flatten(2).transpose(1, 2)
        x = x + embeddings.position_embedding(self.position_ids)
        for layer in self.tower.encoder.layers:
            x = layer(x)
        return self.connector(self.tower.post_layernorm(x)), []

    def positions(self) -> Tensor:
        """[3, P]: image tokens count on, as text does."""
        return torch.arange(self.tokens_per_side**2).expand(3, -1)


class Sam2Vision(nn.Module):
    """A tower for a VLM that is trained from scratch: SAM2's frozen features, and a small projection of them."""

    def __init__(self, encoder: EncoderConfig, image_size: int, width: int) -> None:
        super().__init__()
        self.source = encoder.model_copy(update={"image_size": image_size})
        self.side = image_size // 2 ** (encoder.backbone_stages + 1)
        self.tokens_per_side = image_size // SAM2_TOKEN_STRIDE
        channels = backbone_channels(encoder)[-1]
        self.feature_count = (SAM2_CELLS * self.tokens_per_side) ** 2 * channels  # of one view
        self.narrow = nn.Linear(channels, SAM2_CELL_WIDTH)
        self.merge = nn.Linear(SAM2_CELL_WIDTH * SAM2_CELLS**2, width)
        self.position = nn.Parameter(0.1 * torch.randn(self.tokens_per_side**2, width))
        self.hiera: Hiera | None = None

    def load_frozen(self, dtype: torch.dtype) -> None:
        """Adds SAM2's weights. Training does without them, so that no checkpoint holds a copy."""
        self.hiera = load_backbone(self.source).to(dtype)

    def features(self, pixels: Tensor) -> Tensor:
        """[B, 3, S, S] in -1..1 -> [B, P * cells, C], with the cells of each token together."""
        assert self.hiera is not None
        grid = self.hiera((pixels + 1) / 2)[-1]
        grid = F.adaptive_avg_pool2d(grid.permute(0, 3, 1, 2), SAM2_CELLS * self.tokens_per_side).permute(0, 2, 3, 1)
        return F.layer_norm(_merge_order(grid, SAM2_CELLS), grid.shape[-1:])

    def embed(self, features: Tensor) -> tuple[Tensor, list[Tensor]]:
        cells = F.silu(self.narrow(features.to(self.narrow.weight.dtype)))
        return self.merge(cells.reshape(len(cells), len(self.position), -1)) + self.position, []

    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        return self.embed(self.features(pixels))

    def positions(self) -> Tensor:
        """[3, P]: image tokens count on, as text does."""
        return torch.arange(self.tokens_per_side**2).expand(3, -1)


class FrozenVision(nn.Module):
    """A VLM's own tower that is not trained, so that its output can be cached."""

    def __init__(self, tower: Qwen3Vision | SmolVision, width: int) -> None:
        super().__init__()
        self.tower = tower.requires_grad_(False)
        self.width = width
        self.side = tower.side
        self.tokens_per_side = tower.tokens_per_side
        outputs = 1 + len(tower.deepstack_blocks) if isinstance(tower, Qwen3Vision) else 1
        self.feature_count = self.tokens_per_side**2 * width * outputs  # of one view

    def features(self, pixels: Tensor) -> Tensor:
        """[B, 3, S, S] in -1..1 -> [B, P, C]: the tokens, with each DeepStack output beside them."""
        tokens, deepstack = self.tower(pixels)
        return torch.cat([tokens, *deepstack], dim=-1)

    def embed(self, features: Tensor) -> tuple[Tensor, list[Tensor]]:
        tokens, *deepstack = features.split(self.width, dim=-1)
        return tokens, deepstack

    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        return self.embed(self.features(pixels))

    def positions(self) -> Tensor:
        return self.tower.positions()


def _merge_order(grid: Tensor, merge: int) -> Tensor:
    """[B, side, side, C] -> [B, side * side, C], with the `merge` x `merge` patches of each token together."""
    return grid.unflatten(2, (-1, merge)).unflatten(1, (-1, merge)).transpose(2, 3).flatten(1, 4)
