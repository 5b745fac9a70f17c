"""The trained layers of the object encoder (Sec. 3.2).

Axes: B batch, T window, N slots, D slot width, E phrase embedding width, M the side of a mask (a quarter of the image).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from objdream.core.config.schema import ROBOT_SLOTS, EncoderConfig, Strict
from objdream.core.data.masks import GEOMETRY_WIDTH
from objdream.core.models.layers import attend, fourier, fourier_width, merge_heads, mlp, split_heads

HEAD_WIDTH = 32
OCTAVES = 4  # The number of frequencies in the Fourier features of positions and geometry.
RESIDUAL_SCALE = 0.02  # The scale of the learned correction to the geometry that is computed from a mask.
MASK_PRIOR = -4.0  # An offset to every mask logit, because objects cover only a small part of the image.


class FrozenWidths(Strict):
    """The feature widths of the frozen models: each SAM2 backbone stage, the text encoder, and DINOv2."""

    backbone: list[int]
    text: int
    reference: int


class Queries(NamedTuple):
    """The encoder's input for each slot, which says what object to find."""

    text: Tensor  # [B, N, E]: the phrase embeddings f_i, which are zero for robot slots and unused slots
    valid: Tensor  # bool [B, N]: the slot validity nu_i


class FrameOutputs(NamedTuple):
    """The output of the encoder's spatial stage for one frame."""

    slots: Tensor  # float32 [B, N, D + 7]: each slot's features, followed by the geometry of its predicted mask
    mask_logits: Tensor  # [B, N, M, M]
    projected: Tensor  # [B, M, M, D]: the projected SAM2 features, before cross-attention with the queries


class ObjectState(NamedTuple):
    """The output of the encoder's temporal stage, all in float32. Eq. 4: e_state = [c_app; g_geo; tau]."""

    appearance: Tensor  # [..., N, D]: c_app
    geometry: Tensor  # [..., N, 7]: g_geo, which holds the centre, the box and the area
    visibility_logit: Tensor  # [..., N]
    rank: Tensor  # [..., N, T]: tau, the one-hot position of the frame among the frames present in its window


class ObjectEncoder(nn.Module):
    """The trained part of the object encoder E_omega.

    `spatial` finds each queried object in one frame. `temporal` combines a window of those results into object states.
    `identity` gives each object's persistent identity. The last `ROBOT_SLOTS` slots are reserved for grippers.
    """

    grid: Tensor
    types: Tensor

    def __init__(self, config: EncoderConfig, widths: FrozenWidths) -> None:
        super().__init__()
        self.config = config
        self.widths = widths
        width = config.width
        self.identity_width = 2 * width + widths.reference
        self.p_sem = nn.Linear(widths.text, width)
        self.p_id = nn.Linear(width, width)
        self.p_text = nn.Linear(widths.text, width)
        self.e_type = nn.Embedding(2, width)
        self.robot_identities = nn.Parameter(torch.randn(ROBOT_SLOTS, width))
        self.register_buffer("types", (torch.arange(config.slots) >= config.slots - ROBOT_SLOTS).long(), False)

        self.projections = nn.ModuleList(nn.Linear(channels, width) for channels in widths.backbone)
        self.position = nn.Linear(fourier_width(2, OCTAVES), width)
        self.spatial_layers = nn.ModuleList(_Layer(width, cross=True) for _ in range(config.spatial_layers))
        self.pixel_head = mlp(width, width, width)
        self.mask_head = mlp(width, width, width)
        self.mask_feedback = _MaskFeedback(width) if config.mask_feedback else None
        centres = (torch.arange(config.image_size // 4) + 0.5) / (config.image_size // 4)
        self.register_buffer("grid", torch.stack(torch.meshgrid(centres, centres, indexing="xy"), dim=-1), False)

        self.moment_embedding = nn.Linear(fourier_width(GEOMETRY_WIDTH, OCTAVES), width)
        self.rank_embedding = nn.Linear(config.window, width, bias=False)
        self.temporal_layers = nn.ModuleList(_Layer(width, cross=False) for _ in range(config.temporal_layers))
        self.state_head = mlp(width, width, GEOMETRY_WIDTH + 1)

        # Only the pretraining losses use these heads.
        self.region_head = nn.Linear(width, widths.text)
        self.attribute_head = nn.Linear(width, widths.reference)

    def semantic_identity(self, queries: Queries) -> Tensor:
        """Returns the semantic identity iota as unit vectors [B, N, D]. The robot slots have learned identities."""
        objects = self.p_sem(_unit_variance(queries.text[:, :-ROBOT_SLOTS])).float()
        return F.normalize(torch.cat([objects, self.robot_identities.expand(len(objects), -1, -1)], dim=1), dim=-1)

    def identity(self, queries: Queries, reference: Tensor) -> Tensor:
        """Returns the persistent identity e_id = [iota; d; r] of Eq. 4, as [B, N, 2 D + reference width].

        `reference` holds the visual references d. Each of the three parts is scaled to entries of about unit size.
        """
        role = self.e_type(self.types).expand(len(reference), -1, -1)
        return torch.cat([_unit_variance(self.semantic_identity(queries)), _unit_variance(reference), role], dim=-1)

    def spatial(self, stages: Sequence[Tensor], queries: Queries) -> FrameOutputs:
        """Finds the queried objects in one frame, from the features [B, H, W, C] of each frozen backbone stage."""
        levels: list[Tensor] = []
        for projection, stage in reversed(list(zip(self.projections, stages, strict=True))):
            level = projection(F.layer_norm(stage, stage.shape[-1:]))
            levels.append(level + _upsample(levels[-1]) if levels else level)
        position = self.position(fourier(self.grid, OCTAVES))
        memory = (levels[-2] + position[::2, ::2]).flatten(1, 2)

        # Eq. 3: q = P_id(iota) + P_text(f) + E_type(chi), with no text term for the robot.
        text = self.p_text(_unit_variance(queries.text)) * (self.types == 0)[:, None]
        slots = self.p_id(_unit_variance(self.semantic_identity(queries))) + text + self.e_type(self.types)
        slots = torch.where(queries.valid[..., None], slots, 0)
        diagonal = torch.eye(len(self.types), dtype=torch.bool, device=slots.device)
        attention_mask = queries.valid[:, None, None] | diagonal
        for layer in self.spatial_layers:
            slots = layer(slots, attention_mask, memory)
        slots = F.layer_norm(slots, slots.shape[-1:])

        pixels = self.pixel_head(levels[-1] + position)
        mask_logits = (self.mask_head(slots) @ pixels.flatten(1, 2).transpose(1, 2)).float() + MASK_PRIOR
        if self.mask_feedback is not None:
            # A query finds a best match even if its object is absent. The mask shows how good that match is.
            under_mask = _mask_weights(mask_logits.detach()).to(pixels.dtype) @ levels[-1].flatten(1, 2)
            confidence = (mask_logits.detach().amax(-1, keepdim=True) / 2).clamp(-4, 4)
            slots = slots + self.mask_feedback(F.layer_norm(under_mask, under_mask.shape[-1:]), confidence)
        slots = torch.cat([slots.float(), self._moments(mask_logits)], dim=-1)
        return FrameOutputs(slots, mask_logits.unflatten(2, pixels.shape[1:3]), levels[-1])

    def _moments(self, mask_logits: Tensor) -> Tensor:
        """Returns the geometry [B, N, 7] of masks [B, N, M * M], from the mean and variance of their pixel positions.

        It avoids matrix products, which autocast would compute in low precision.
        """
        weights = _mask_weights(mask_logits).unflatten(2, self.grid.shape[:2])
        marginals = torch.stack([weights.sum(2), weights.sum(3)], dim=2)  # [B, N, (x, y), M]
        positions = self.grid[0, :, 0]
        centre = (marginals * positions).sum(-1)
        variance = (marginals * (positions - centre[..., None]) ** 2).sum(-1) + 1 / (12 * len(positions) ** 2)
        half = (3 * variance).sqrt()  # This half-side is exact for a filled rectangle.
        return torch.cat([centre, centre - half, centre + half, mask_logits.sigmoid().mean(-1, keepdim=True)], dim=-1)

    def temporal(self, slots: Tensor, present: Tensor) -> ObjectState:
        """Returns the object states [B, T, N, ...] of a window of frames, with causal attention over time.

        `slots` [B, T, N, D + 7] holds each frame's `FrameOutputs.slots`, oldest first. `present`, bool [B, T], is
        false where a frame is missing, as at the start of an episode.
        """
        batch, window, count, _ = slots.shape
        slots = torch.where(present[..., None, None], slots, 0)
        features, moments = slots.split([self.config.width, GEOMETRY_WIDTH], dim=-1)
        steps = torch.arange(self.config.window, device=slots.device)
        rank = (present.long().cumsum(1)[..., None] == steps + 1).float()[:, :, None].expand(-1, -1, count, -1)
        x = features + self.moment_embedding(fourier(moments.detach(), OCTAVES)) + self.rank_embedding(rank)

        rows = steps[:window, None]
        columns = steps[:window]
        attention_mask = (present[:, None] & (columns <= rows)) | (columns == rows)
        attention_mask = attention_mask[:, None].expand(-1, count, -1, -1).reshape(batch * count, 1, window, window)
        x = x.transpose(1, 2).flatten(0, 1)
        for layer in self.temporal_layers:
            x = layer(x, attention_mask)
        x = F.layer_norm(x, x.shape[-1:]).unflatten(0, (batch, count)).transpose(1, 2).float()
        residual, visibility = self.state_head(x).float().split([GEOMETRY_WIDTH, 1], dim=-1)
        return ObjectState(x, moments + RESIDUAL_SCALE * residual, visibility[..., 0], rank)

    def newest(self, slots: Tensor, present: Tensor) -> ObjectState:
        """Runs `temporal`, and returns only the states of the last frame, [B, N, ...]."""
        return ObjectState(*(part[:, -1] for part in self.temporal(slots, present)))


def _mask_weights(mask_logits: Tensor) -> Tensor:
    """Returns cubed mask probabilities [B, N, M * M], scaled to sum to 1. Cubing suppresses faint background."""
    return (-3 * F.softplus(-mask_logits)).softmax(-1)


def _unit_variance(unit_vectors: Tensor) -> Tensor:
    return unit_vectors * math.sqrt(unit_vectors.shape[-1])


def _upsample(grid: Tensor) -> Tensor:
    return F.interpolate(grid.permute(0, 3, 1, 2), scale_factor=2.0, mode="bilinear").permute(0, 2, 3, 1)


class _MaskFeedback(nn.Module):
    """A layer that tells each slot what its predicted mask covers, and how confident that mask is."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.features = nn.Linear(width, width)
        self.confidence = nn.Linear(1, width, bias=False)

    def forward(self, features: Tensor, confidence: Tensor) -> Tensor:
        """Returns an addition to the slots, from the features under their masks [B, N, D] and confidence [B, N, 1]."""
        return self.features(features) + self.confidence(confidence)


class _Attention(nn.Module):
    """Multi-head attention with a layer norm before it. It is cross-attention if `memory` is given."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // HEAD_WIDTH
        self.query = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width, bias=False)

    def forward(self, x: Tensor, memory: Tensor | None = None, attention_mask: Tensor | None = None) -> Tensor:
        x = F.layer_norm(x, x.shape[-1:])
        key, value = split_heads(self.key_value(x if memory is None else memory), 2 * self.heads).chunk(2, dim=1)
        attended = attend(split_heads(self.query(x), self.heads), key, value, attention_mask)
        return self.out(merge_heads(attended))


class _Layer(nn.Module):
    """A transformer layer with self-attention, optional cross-attention, and an MLP."""

    def __init__(self, width: int, cross: bool) -> None:
        super().__init__()
        self.self_attention = _Attention(width)
        self.cross_attention = _Attention(width) if cross else None
        self.mlp = mlp(width, 4 * width, width)

    def forward(self, x: Tensor, attention_mask: Tensor, memory: Tensor | None = None) -> Tensor:
        x = x + self.self_attention(x, attention_mask=attention_mask)
        if self.cross_attention is not None:
            x = x + self.cross_attention(x, memory)
        return x + self.mlp(F.layer_norm(x, x.shape[-1:]))
