"""Mask propagation with SAM2, over transformers' modules: objects batched, frames streamed, memory bounded."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Sam2VideoConfig, Sam2VideoModel
from transformers.models.sam2_video.modeling_sam2_video import NO_OBJ_SCORE, get_1d_sine_pe

from objdream.annotate.prompts import Prompt
from objdream.core.config import Config
from objdream.core.nn.device import pick_device, pick_dtype
from objdream.core.nn.hiera import Hiera
from objdream.core.nn.images import resize_each
from objdream.core.nn.pretrained import load_described, load_model

FRAME_BATCH = 4
MAX_ENLARGEMENT = 2
FREE_GROWTH = 1.3  # the factor by which a mask may exceed its usual area at no cost
AREA_SMOOTHING = 0.05  # how fast the usual area follows the masks


def tracker_size(config: Config, frame_size: Sequence[int]) -> int:
    return min(config.annotate.tracker_size, -(-MAX_ENLARGEMENT * max(frame_size) // 32) * 32)


def load_sam2(source: str, size: int) -> Any:
    """transformers' `Sam2VideoModel`, set to work at `size` pixels."""
    config = load_described(Sam2VideoConfig, source)
    config.image_size = config.prompt_encoder_config.image_size = size
    config.memory_attention_rope_feat_sizes = [size // 16] * 2
    config.vision_config.backbone_feature_sizes = [[size // stride] * 2 for stride in (4, 8, 16)]
    return load_model(Sam2VideoModel, source, config=config)


class _Features(NamedTuple):
    """Of one frame. P is the number of cells at stride 16."""

    fine: Tensor  # [1, 32, S / 4, S / 4]
    medium: Tensor  # [1, 64, S / 8, S / 8]
    coarse: Tensor  # [1, 256, S / 16, S / 16]
    position: Tensor  # [P, 1, 256]


@dataclass
class _Group:
    """The N objects that were prompted in one frame, whose memories therefore have one shape."""

    members: list[int]
    start: int
    memories: list[Tensor] = field(default_factory=list)  # [P, N, 64]: the prompted frame, then the latest
    pointers: list[Tensor] = field(default_factory=list)  # [N, 256], likewise
    areas: Tensor | None = None  # [2, N]: in the prompted frame, and smoothed over those since


class Tracker:
    def __init__(self, config: Config, frame_size: Sequence[int]) -> None:
        self.size, self.memory_frames = tracker_size(config, frame_size), config.annotate.memory_frames
        self.growth_penalty = config.annotate.growth_penalty
        self.device, self.dtype = pick_device(config), pick_dtype(config)
        self.model = load_sam2(config.annotate.tracker, self.size).to(self.device)
        self.hiera = Hiera(self.model.vision_encoder.backbone, self.size)
        # Box corners and image positions keep float32: bfloat16 would move them by pixels.
        self.image_position = self.model.get_image_wide_positional_embeddings().detach().to(self.dtype)
        heavy = "vision_encoder", "mask_decoder", "memory_encoder", "object_pointer_proj"
        for module in (self.hiera, self.model.memory_attention.layers, *(getattr(self.model, name) for name in heavy)):
            module.to(self.dtype)

    @torch.inference_mode()
    def track(self, frames: Iterable[np.ndarray], prompts: Sequence[Prompt], length: int) -> Iterator[np.ndarray]:
        """bool [N, H, W] for each of the first `length` frames. An object is empty until its prompt's frame."""
        frames = iter(frames)
        first = next(frames)
        height, width, _ = first.shape
        starts = sorted({prompt.frame for prompt in prompts if prompt.box})
        groups = [_Group([n for n, each in enumerate(prompts) if each.box and each.frame == t], t) for t in starts]
        scale = torch.tensor([self.size / width, self.size / height]).repeat(2)
        for t, features in enumerate(self._features(itertools.islice(itertools.chain([first], frames), length))):
            logits = torch.full((len(prompts), height, width), float(NO_OBJ_SCORE), device=self.device)
            for group in (group for group in groups if group.start <= t):
                boxes = torch.tensor([prompts[n].box for n in group.members]) * scale if t == group.start else None
                coarse = self._step(group, features, t, boxes, remember=t + 1 < length, length=length)
                logits[group.members] = F.interpolate(coarse, (height, width), mode="bilinear")[:, 0]
            yield separate(logits > 0).cpu().numpy()

    def _features(self, frames: Iterator[np.ndarray]) -> Iterator[_Features]:
        decoder = self.model.mask_decoder
        while batch := list(itertools.islice(frames, FRAME_BATCH)):
            stages = self.hiera(resize_each(batch, self.size).to(self.device) / 255)
            (_, coarse, medium, fine), (_, position, _, _) = self.model.vision_encoder.neck(stages)
            fine, medium = decoder.conv_s0(fine), decoder.conv_s1(medium)
            for at in range(len(batch)):
                yield _Features(fine[at, None], medium[at, None], coarse[at, None], _cells(position[:1]))

    def _step(
        self, group: _Group, features: _Features, t: int, boxes: Tensor | None, remember: bool, length: int
    ) -> Tensor:
        """float32 mask logits [N, 1, S / 4, S / 4], from boxes [N, 4] or else from the group's memory."""
        if boxes is None:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
                conditioned = self._recall(group, features, t, length)
        else:
            conditioned = features.coarse + self.model.no_memory_embedding.view(1, -1, 1, 1)
            conditioned = conditioned.expand(len(boxes), -1, -1, -1)
        logits, pointers, present = self._decode(group, conditioned, features, boxes)
        if remember:
            group.memories.append(self._memorise(features, logits, present, binary=boxes is not None))
            group.pointers.append(pointers)
            del group.memories[1 : -self.memory_frames]
            del group.pointers[1 : 1 - self.model.config.max_object_pointers_in_encoder]
        return logits

    def _recall(self, group: _Group, features: _Features, t: int, length: int) -> Tensor:
        """The frame's features [N, 256, S / 16, S / 16] after attention to each object's memories."""
        model, count = self.model, len(group.members)
        # The last temporal embedding marks the prompted frame, and the first marks the latest.
        ages = [-1, *reversed(range(len(group.memories) - 1))]
        positions = [self.memory_position + model.memory_temporal_positional_encoding[age] for age in ages]

        distances = torch.tensor([t - group.start, *range(len(group.pointers) - 1, 0, -1)], device=self.device)
        span = min(length, model.config.max_object_pointers_in_encoder) - 1
        times = model.temporal_positional_encoding_projection_layer(get_1d_sine_pe(distances / span, model.hidden_dim))
        pointers = torch.stack(group.pointers).unflatten(2, (-1, model.mem_dim)).transpose(1, 2).flatten(0, 1)
        positions.append(times.repeat_interleave(model.hidden_dim // model.mem_dim, 0)[:, None])

        attended = model.memory_attention(
            _cells(features.coarse).expand(-1, count, -1),
            torch.cat([*group.memories, pointers]),
            features.position,
            torch.cat(positions).to(self.dtype),
            len(pointers),
        )
        return attended.reshape(count, -1, model.hidden_dim).transpose(1, 2).unflatten(2, features.coarse.shape[2:])

    def _decode(
        self, group: _Group, conditioned: Tensor, features: _Features, boxes: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Mask logits [N, 1, S / 4, S / 4], object pointers [N, 256], and whether each object shows [N, 1]."""
        model, count = self.model, len(conditioned)
        if boxes is None:
            points, labels = torch.zeros(count, 1, 1, 2), torch.full((count, 1, 1), -1)
        else:
            points, labels = boxes.view(count, 1, 2, 2), torch.tensor([2, 3]).repeat(count, 1, 1)  # the two corners
        sparse, dense = model.prompt_encoder(points.to(self.device), labels.to(self.device), None, None)
        masks, quality, tokens, presence = model.mask_decoder(
            image_embeddings=conditioned.to(self.dtype),
            image_positional_embeddings=self.image_position.expand(count, -1, -1, -1),
            sparse_prompt_embeddings=sparse.to(self.dtype),
            dense_prompt_embeddings=dense.to(self.dtype),
            multimask_output=boxes is None,
            high_resolution_features=[level.expand(count, -1, -1, -1) for level in features[:2]],
        )[:4]
        best = torch.arange(count, device=self.device), 0, self._choose(group, masks[:, 0], quality[:, 0])
        present = presence[:, 0] > 0
        logits = torch.where(present[..., None], masks[best].float(), NO_OBJ_SCORE)[:, None]
        pointers = torch.where(present, model.object_pointer_proj(tokens[best]), model.no_object_pointer.to(self.dtype))
        return logits, pointers, present

    def _choose(self, group: _Group, candidates: Tensor, quality: Tensor) -> Tensor:
        """One of each object's candidate logits [N, K, S / 4, S / 4], given SAM2's estimates of their IoU [N, K].

        SAM2 offers a part and its whole, and once it has taken the arm for the gripper it remembers the arm.
        """
        areas = (candidates > 0).sum((2, 3)).clamp(min=1).float()
        if group.areas is None:
            group.areas = areas[:, 0].repeat(2, 1)
        growth = (areas / (FREE_GROWTH * group.areas.amax(0)[:, None])).log().clamp(min=0)
        best = (quality - self.growth_penalty * growth).argmax(1)
        group.areas[1].lerp_(areas.gather(1, best[:, None])[:, 0], AREA_SMOOTHING)
        return best

    def _memorise(self, features: _Features, logits: Tensor, present: Tensor, binary: bool) -> Tensor:
        """[P, N, 64]."""
        model = self.model
        logits = F.interpolate(logits, (self.size, self.size), mode="bilinear")
        masks = (logits > 0).float() if binary else logits.sigmoid()
        masks = masks * model.config.sigmoid_scale_for_mem_enc + model.config.sigmoid_bias_for_mem_enc
        memory, position = model.memory_encoder(features.coarse, masks.to(self.dtype))
        self.memory_position = _cells(position[:1])
        if model.occlusion_spatial_embedding_parameter is not None:
            memory = memory + (~present * model.occlusion_spatial_embedding_parameter)[..., None, None]
        return _cells(memory).to(self.dtype)


def separate(masks: Tensor) -> Tensor:
    """bool [N, H, W], with each shared pixel left to the smaller mask: a gripper's tends to take in what it holds."""
    areas = masks.sum((1, 2), keepdim=True).float()
    return masks & (areas == torch.where(masks, areas, areas.max()).amin(0))


def _cells(grid: Tensor) -> Tensor:
    """[N, C, H, W] -> [H * W, N, C]."""
    return grid.flatten(2).permute(2, 0, 1)
