"""SAM2 on a batch of small crops, each of which shows one object. Shapes are static, so that a GPU can replay it."""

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

PROMPT_ZOOM = 2  # every later mask descends from the first, so its crop has this many times the resolution
PROMPT_AGE = 8  # how long ago the prompted frame is said to be


class TrackerMemory(NamedTuple):
    """What is known of each of B objects. A crop has P cells at stride 16."""

    frames: Tensor  # [B, 1 + memory_frames, P, 64]: the prompted crop, then the latest ones
    pointers: Tensor  # [B, 16, 256], likewise
    # The last crop joins those at the next step, when its mask has been settled.
    features: Tensor  # [B, P, 256]
    candidates: Tensor  # [B, 3, 256]: a pointer for each candidate mask


class MaskPrediction(NamedTuple):
    logits: Tensor  # float32 [B, 3, S / 4, S / 4]
    quality: Tensor  # float32 [B, 3]: SAM2's estimate of each candidate's IoU
    present: Tensor  # bool [B]
    memory: TrackerMemory


class _Encoder(nn.Module):
    """The image encoder, for crops of one size.

    SAM2 has only seen 1024 px pictures. So a crop takes the position embeddings of the middle of one, rather than of a
    whole one squeezed to its size, with which thin parts such as fingers drop out of the masks.
    """

    decoder_position: Tensor

    def __init__(self, model: Any, size: int) -> None:
        super().__init__()
        self.size, self.margin = size, (model.image_size - size) // 64 * 32
        self.hiera = Hiera(model.vision_encoder.backbone, model.image_size)
        self.hiera.position = self.middle(self.hiera.position.permute(0, 3, 1, 2), 4).permute(0, 2, 3, 1).contiguous()
        self.neck = model.vision_encoder.neck.convs
        self.to_fine, self.to_medium = model.mask_decoder.conv_s0, model.mask_decoder.conv_s1
        self.register_buffer("decoder_position", self.middle(model.get_image_wide_positional_embeddings(), 16))

    def middle(self, grid: Tensor, stride: int) -> Tensor:
        span = slice(self.margin // stride, (self.margin + self.size) // stride)
        return grid[..., span, span]

    def forward(self, crops: Tensor) -> tuple[Tensor, list[Tensor]]:
        """uint8 [B, 3, S, S] -> features [B, P, 256], and the decoder's finer ones at strides 4 and 8."""
        fine, medium, coarse, coarsest = (stage.permute(0, 3, 1, 2) for stage in self.hiera(crops / 255))
        features = self.neck[1](coarse) + F.interpolate(self.neck[0](coarsest), scale_factor=2)
        return features.flatten(2).mT, [self.to_fine(self.neck[3](fine)), self.to_medium(self.neck[2](medium))]


class Sam2(nn.Module):
    feature_position: Tensor
    memory_position: Tensor
    no_prompt: Tensor

    def __init__(self, config: AnnotateConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.memory_frames, self.dtype = config.memory_frames, dtype
        stock = load_model_config(Sam2VideoConfig, config.tracker)
        stock.memory_attention_rope_feat_sizes = [config.tracker_size // 16] * 2
        self.model = model = load_model(Sam2VideoModel, config.tracker, config=stock).requires_grad_(False)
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
        # A box's corners and the rotary angles keep float32: bfloat16 would move them by pixels.
        attention = model.memory_attention
        heavy = self.encoder, self.prompt_encoder, model.mask_decoder, model.memory_encoder, model.object_pointer_proj
        for module in (*heavy, attention.layers, attention.layer_norm):
            module.to(dtype)

    def prompt(self, crops: Tensor, large_crops: Tensor, boxes: Tensor) -> MaskPrediction:
        """One window at the size of each encoder, uint8 [B, 3, S, S], and a box [B, 4] in shares of its sides."""
        model, large, count = self.model, self.prompt_encoder, len(crops)
        labels = torch.tensor([2, 3], device=crops.device).repeat(count, 1, 1)  # the two corners
        corners, _ = model.prompt_encoder(boxes.view(count, 1, 2, 2) * large.size + large.margin, labels, None, None)
        features, detail = large(large_crops)
        features = features + model.no_memory_embedding.to(self.dtype)
        logits, quality, present, pointer = self._decode(large, features, detail, corners.to(self.dtype), several=False)
        features, _ = self.encoder(crops)
        frames = features.new_zeros(count, 1 + self.memory_frames, features.shape[1], model.mem_dim)
        pointers = features.new_zeros(count, model.config.max_object_pointers_in_encoder, model.hidden_dim)
        candidates = pointer.expand(-1, model.mask_decoder.num_multimask_outputs, -1)
        return MaskPrediction(logits, quality, present, TrackerMemory(frames, pointers, features, candidates))

    def forward(
        self, crops: Tensor, last_masks: Tensor, choices: Tensor, first: Tensor, memory: TrackerMemory
    ) -> MaskPrediction:
        """Find each object in its new crop, uint8 [B, 3, S, S].

        `last_masks`, bool [B, 1, S, S], are those of the crops in `memory`, and came from the candidates `choices` [B].
        `first` [B] says which of those crops were the prompted ones.
        """
        model, config = self.model, self.model.config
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
        logits, quality, present, candidates = self._decode(self.encoder, conditioned, detail, prompts, several=True)
        return MaskPrediction(logits, quality, present, TrackerMemory(frames, pointers, features, candidates))

    def _decode(
        self, encoder: _Encoder, features: Tensor, detail: list[Tensor], prompts: Tensor, several: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        logits, quality, tokens, presence = self.model.mask_decoder(
            image_embeddings=_grid(features),
            image_positional_embeddings=encoder.decoder_position.expand(len(features), -1, -1, -1),
            sparse_prompt_embeddings=prompts,
            dense_prompt_embeddings=self.model.prompt_encoder.no_mask_embed.weight.to(self.dtype)[..., None, None],
            multimask_output=several,
            high_resolution_features=detail,
        )[:4]
        pointers = self.model.object_pointer_proj(tokens[:, 0])
        return logits[:, 0].float(), quality[:, 0].float(), presence[:, 0, 0] > 0, pointers


def _grid(cells: Tensor) -> Tensor:
    """[B, P, C] -> [B, C, S / 16, S / 16]."""
    return cells.mT.unflatten(2, (math.isqrt(cells.shape[1]), -1))


def _append(past: Tensor, latest: Tensor, first: Tensor) -> Tensor:
    """[B, K, ...] less its second entry, with `latest` [B, 1, ...] at the end. A first entry fills every place."""
    rolled = torch.cat([past[:, :1], past[:, 2:], latest], 1)
    return torch.where(first.view(-1, *[1] * (past.ndim - 1)), latest, rolled)
