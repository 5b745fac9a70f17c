"""Runs SAM2 on a batch of small crops, each of which shows one object.

All shapes are static, so that a GPU can replay the step as a CUDA graph.

Axes: B objects, S the side of a crop in pixels, P the number of cells of a crop at stride 16.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Sam2VideoConfig, Sam2VideoModel
from transformers.models.sam2_video.modeling_sam2_video import get_1d_sine_pe

from objdream.core.config.schema import AnnotateConfig
from objdream.core.models.hiera import Hiera
from objdream.core.models.pretrained import load_model, load_model_config

PROMPT_ZOOM = 2  # The first crop has this many times the usual resolution, because all later masks depend on its mask.
PROMPT_AGE = 8  # SAM2 is always told that the prompted frame is this many frames old.


class TrackerMemory(NamedTuple):
    """SAM2's memory of each of B objects."""

    frames: Tensor  # [B, 1 + memory_frames, P, 64]: the encoded prompted crop, followed by the latest crops
    pointers: Tensor  # [B, 16, 256]: the object pointers of the prompted crop, followed by those of the latest crops
    # The last crop joins `frames` and `pointers` in the next step, when its final mask is known.
    features: Tensor  # [B, P, 256]: the image features of the last crop
    candidates: Tensor  # [B, 3, 256]: an object pointer for each candidate mask of the last crop


class MaskPrediction(NamedTuple):
    """SAM2's candidate masks for each of B objects, and its updated memory."""

    logits: Tensor  # float32 [B, 3, S / 4, S / 4]: the logits of the candidate masks
    quality: Tensor  # float32 [B, 3]: SAM2's estimate of each candidate's IoU
    present: Tensor  # bool [B]: whether the object is in the crop
    memory: TrackerMemory


class _Encoder(nn.Module):
    """SAM2's image encoder, adapted to crops of one size.

    SAM2 was trained only on 1024 px images, so a crop uses the position embeddings of the middle of such an image. If
    the whole embedding is resized to the crop instead, thin parts such as fingers drop out of the masks.
    """

    decoder_position: Tensor

    def __init__(self, model: Any, size: int) -> None:
        super().__init__()
        self.size = size
        self.margin = (model.image_size - size) // 64 * 32
        self.hiera = Hiera(model.vision_encoder.backbone, model.image_size)
        self.hiera.position = self.middle(self.hiera.position.permute(0, 3, 1, 2), 4).permute(0, 2, 3, 1).contiguous()
        self.neck = model.vision_encoder.neck.convs
        self.to_fine = model.mask_decoder.conv_s0
        self.to_medium = model.mask_decoder.conv_s1
        self.register_buffer("decoder_position", self.middle(model.get_image_wide_positional_embeddings(), 16))

    def middle(self, grid: Tensor, stride: int) -> Tensor:
        """Returns the central part of a full-size grid [..., H, W] that a crop covers at this stride.

        `stride` is the side of one grid cell, in pixels.
        """
        span = slice(self.margin // stride, (self.margin + self.size) // stride)
        return grid[..., span, span]

    def forward(self, crops: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Encodes uint8 crops [B, 3, S, S] as features [B, P, 256], and as finer features at strides 4 and 8."""
        fine, medium, coarse, coarsest = (stage.permute(0, 3, 1, 2) for stage in self.hiera(crops / 255))
        features = self.neck[1](coarse) + F.interpolate(self.neck[0](coarsest), scale_factor=2)
        return features.flatten(2).mT, [self.to_fine(self.neck[3](fine)), self.to_medium(self.neck[2](medium))]


class Sam2(nn.Module):
    """SAM2's video model for batches of crops. `prompt` starts a track from a box, and `forward` continues it."""

    feature_position: Tensor
    memory_position: Tensor
    no_prompt: Tensor

    def __init__(self, config: AnnotateConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.memory_frames = config.memory_frames
        self.dtype = dtype
        stock = load_model_config(Sam2VideoConfig, config.tracker)
        stock.memory_attention_rope_feat_sizes = [config.tracker_size // 16] * 2
        model = load_model(Sam2VideoModel, config.tracker, config=stock).requires_grad_(False)
        self.model = model
        self.encoder = _Encoder(model, config.tracker_size)
        self.prompt_encoder = _Encoder(model, min(PROMPT_ZOOM * config.tracker_size, stock.image_size))

        canvas = torch.Size([1, 1, stock.image_size // 16, stock.image_size // 16]), "cpu", torch.float32
        features = self.encoder.middle(model.vision_encoder.neck.position_encoding(*canvas), 16)
        frames = self.encoder.middle(model.memory_encoder.position_encoding(*canvas), 16).flatten(2).mT
        # The last temporal embedding marks the prompted frame, and the first marks the latest.
        frames = frames + model.memory_temporal_positional_encoding[[-1, *reversed(range(self.memory_frames))], 0]
        count = stock.max_object_pointers_in_encoder
        ages = get_1d_sine_pe(torch.tensor([PROMPT_AGE, *range(count - 1, 0, -1)]) / (count - 1), model.hidden_dim)
        pointers = model.temporal_positional_encoding_projection_layer(ages)
        pointers = pointers.repeat_interleave(model.hidden_dim // model.mem_dim, 0)
        buffers = {
            "feature_position": features.flatten(2).permute(2, 0, 1),
            "memory_position": torch.cat([frames.flatten(0, 1), pointers])[:, None],
            "no_prompt": model.prompt_encoder.not_a_point_embed.weight.expand(1, 1, 2, -1),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.to(dtype).contiguous())
        # Box corners and rotary angles stay in float32, because bfloat16 would move them by pixels.
        attention = model.memory_attention
        heavy = self.encoder, self.prompt_encoder, model.mask_decoder, model.memory_encoder, model.object_pointer_proj
        for module in (*heavy, attention.layers, attention.layer_norm):
            module.to(dtype)

    def prompt(self, crops: Tensor, large_crops: Tensor, boxes: Tensor) -> MaskPrediction:
        """Predicts each object's first mask from its box, and creates its memory.

        `crops` and `large_crops`, uint8 [B, 3, S, S], show the same windows at the sizes of `encoder` and
        `prompt_encoder`. `boxes` [B, 4] holds corners as fractions of the window's sides.
        """
        model = self.model
        large = self.prompt_encoder
        count = len(crops)
        labels = torch.tensor([2, 3], device=crops.device).repeat(count, 1, 1)  # SAM2's labels for a box's two corners.
        corners, _ = model.prompt_encoder(boxes.view(count, 1, 2, 2) * large.size + large.margin, labels, None, None)
        features, detail = large(large_crops)
        features = features + model.no_memory_embedding.to(self.dtype)
        logits, quality, present, pointer = self._decode(
            large, features, detail, corners.to(self.dtype), multimask=False
        )
        features, _ = self.encoder(crops)
        frames = features.new_zeros(count, 1 + self.memory_frames, features.shape[1], model.mem_dim)
        pointers = features.new_zeros(count, model.config.max_object_pointers_in_encoder, model.hidden_dim)
        candidates = pointer.expand(-1, model.mask_decoder.num_multimask_outputs, -1)
        return MaskPrediction(logits, quality, present, TrackerMemory(frames, pointers, features, candidates))

    def forward(
        self, crops: Tensor, last_masks: Tensor, choices: Tensor, first: Tensor, memory: TrackerMemory
    ) -> MaskPrediction:
        """Finds each object in its new crop, uint8 [B, 3, S, S].

        `last_masks`, bool [B, 1, S, S], holds the final masks of the previous crops, whose features are in `memory`.
        `choices` [B] says which candidate each of those masks came from. `first`, bool [B], is true where the previous
        crop was the prompted one.
        """
        model = self.model
        config = model.config
        masks = last_masks.to(self.dtype) * config.sigmoid_scale_for_mem_enc + config.sigmoid_bias_for_mem_enc
        latest = model.memory_encoder(_grid(memory.features), masks)[0].flatten(2).mT
        frames = _append(memory.frames, latest[:, None], first)
        pointers = _append(memory.pointers, memory.candidates.take_along_dim(choices[:, None, None], 1), first)

        features, detail = self.encoder(crops)
        pointer_tokens = pointers.reshape(len(crops), -1, model.mem_dim)
        tokens = torch.cat([frames.flatten(1, 2), pointer_tokens], 1)
        conditioned = model.memory_attention(
            features.transpose(0, 1),
            tokens.transpose(0, 1),
            self.feature_position,
            self.memory_position,
            pointer_tokens.shape[1],
        ).reshape(features.shape)
        prompts = self.no_prompt.expand(len(crops), -1, -1, -1)
        logits, quality, present, candidates = self._decode(self.encoder, conditioned, detail, prompts, multimask=True)
        return MaskPrediction(logits, quality, present, TrackerMemory(frames, pointers, features, candidates))

    def _decode(
        self, encoder: _Encoder, features: Tensor, detail: list[Tensor], prompts: Tensor, multimask: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Runs the mask decoder. Returns mask logits, estimated IoUs, whether each object is present, and pointers."""
        logits, quality, tokens, presence = self.model.mask_decoder(
            image_embeddings=_grid(features),
            image_positional_embeddings=encoder.decoder_position.expand(len(features), -1, -1, -1),
            sparse_prompt_embeddings=prompts,
            dense_prompt_embeddings=self.model.prompt_encoder.no_mask_embed.weight.to(self.dtype)[..., None, None],
            multimask_output=multimask,
            high_resolution_features=detail,
        )[:4]
        pointers = self.model.object_pointer_proj(tokens[:, 0])
        return logits[:, 0].float(), quality[:, 0].float(), presence[:, 0, 0] > 0, pointers


def _grid(cells: Tensor) -> Tensor:
    """Reshapes features [B, P, C] to a grid [B, C, S / 16, S / 16]."""
    return cells.mT.unflatten(2, (math.isqrt(cells.shape[1]), -1))


def _append(past: Tensor, latest: Tensor, first: Tensor) -> Tensor:
    """Appends `latest` [B, 1, ...] to the memory `past` [B, K, ...], and drops the oldest entry after the prompted one.

    Where `first` [B] is true, `latest` fills all K entries.
    """
    rolled = torch.cat([past[:, :1], past[:, 2:], latest], 1)
    return torch.where(first.view(-1, *[1] * (past.ndim - 1)), latest, rolled)
