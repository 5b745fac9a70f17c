"""Stage 1: pretraining the object encoder on the annotations (Sec. 3.4)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from objdream.core.config.schema import ROBOT_SLOTS, Config, Stage1Config
from objdream.core.data.masks import GEOMETRY_WIDTH
from objdream.core.models.pretrained import load_weights
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.artifacts import read_tensors
from objdream.core.train.cache import CacheFiles
from objdream.core.train.frame_cache import cached_bytes
from objdream.core.train.logger import mask_sheet
from objdream.core.train.memory import MemoryFootprint
from objdream.core.train.stage import Stage
from objdream.encoder import losses
from objdream.encoder.frozen import FROZEN_PARAMETERS
from objdream.encoder.model import FrozenWidths, ObjectEncoder, ObjectState
from objdream.encoder.perception import Perception
from objdream.encoder.samples import EncoderBatch, WindowSampler, encoder_frame_files, window_depth

# For estimating memory without loading the frozen models.
TYPICAL_WIDTHS = FrozenWidths(backbone=[96, 192, 384], text=768, reference=768)
BACKBONE_FEATURES = 96 + 192 // 4 + 384 // 16  # for each cell of the finest stage
SAVED_WIDTHS = 6  # what the encoder keeps of each such cell for the backward pass, in slot widths


def encoder_losses(
    encoder: ObjectEncoder, batch: EncoderBatch, weights: Stage1Config, distributed: DistributedContext
) -> dict[str, Tensor]:
    """Eq. 12: L_enc, by term."""
    targets = batch.targets
    frame = encoder.spatial(batch.stages, batch.queries)
    windows = frame.slots.new_zeros(*batch.present.shape, *frame.slots.shape[1:])
    windows[batch.present] = frame.slots
    state = ObjectState(*(part[batch.present] for part in encoder.temporal(windows, batch.present)))

    auxiliary = losses.consistency_loss(state.geometry, frame.slots[..., -GEOMETRY_WIDTH:], targets)
    auxiliary += losses.attribute_loss(encoder.attribute_head(state.appearance), batch.reference, targets)
    geometry = losses.geometry_loss(state.geometry, targets) + losses.AUXILIARY_WEIGHT * auxiliary

    masks = targets.masks.flatten(2)
    regions = masks / masks.sum(-1, keepdim=True).clamp(min=1e-3) @ frame.projected.flatten(1, 2)
    named = targets.labelled & targets.visible
    named[:, -ROBOT_SLOTS:] = False
    region_text = losses.region_text_loss(
        *map(distributed.joined, (encoder.region_head(regions[named]), batch.queries.text[named]))
    )
    return {
        "mask": weights.mask_weight * losses.mask_loss(frame.mask_logits, targets),
        "geometry": weights.geometry_weight * geometry,
        "visibility": weights.visibility_weight * losses.visibility_loss(state.visibility_logit, targets),
        "region_text": weights.region_text_weight * region_text,
    }


class EncoderStage(Stage):
    number = 1
    has_costly_batches = True
    needs_masks = True
    model: ObjectEncoder

    def settle(self, begun: Config | None) -> None:
        super().settle(begun)
        self.settle_stride(begun, sum(entry.frames for entry in self.data.record.episodes.values() if entry.is_tracked))

    def cache_files(self) -> list[CacheFiles]:
        return [encoder_frame_files(self.run, self.dataset, self.data.annotations, self.data.camera)]

    def footprint(self) -> MemoryFootprint:
        config, bytes_each = self.config.encoder, self.dtype.itemsize
        with torch.device("meta"):
            trained = sum(each.numel() for each in ObjectEncoder(config, TYPICAL_WIDTHS).parameters())
        cells, depth = config.window * (config.image_size // 4) ** 2, window_depth(self.config.stage1.reuse)
        sample = cells * ((depth + 4) * BACKBONE_FEATURES * bytes_each + SAVED_WIDTHS * config.width * 4)
        cache, _ = cached_bytes(
            sum(self.cache_files()[0].frames.values()), 1, config.image_size, self.config.data.cache_gb
        )
        return MemoryFootprint(trained, FROZEN_PARAMETERS * bytes_each, sample, sample, 4 * trained, cache)

    def choices(self) -> dict[str, Any]:
        """The contrastive term spans a batch, so that is never split."""
        return super().choices() | {"micro_batch": self.batch_size, "checkpointing": False}

    def advice(self) -> str:
        return f"add --set stage1.batch_size={max(1, self.batch_size // self.distributed.world_size // 2) * self.distributed.world_size}"

    def prepare(self) -> None:
        self.perception = Perception(self.config.encoder).place(self.device, self.dtype)
        self.model = self.perception.encoder
        if self.origin:
            load_weights(self.model, read_tensors(self.origin.artifact(1), "pt"), self.origin.artifact(1))
        held_out = self.data.record.held_out
        self.sampler = WindowSampler(
            self.run, self.dataset, self.data.annotations, self.perception, self.distributed, held_out
        )
        self.filled_caches = self.sampler.caches
        self.can_validate = bool(self.sampler.is_held_out.any())

    def draw(
        self, step: int, rng: np.random.Generator, parts: Sequence[np.ndarray], validating: bool
    ) -> list[EncoderBatch]:
        [rows] = parts
        return [self.sampler.batch(step, self.batch_size, rng, rows, validating and self.can_validate)]

    def losses(self, batch: EncoderBatch, share: float) -> dict[str, Tensor]:
        return encoder_losses(self.model, batch, self.config.stage1, self.distributed)

    def counts(self, batch: EncoderBatch) -> dict[str, Tensor]:
        labelled = batch.targets.labelled.sum()
        return dict.fromkeys(("mask", "geometry", "visibility"), labelled) | {"region_text": torch.ones_like(labelled)}

    def picture(self, batch: EncoderBatch) -> np.ndarray:
        """Predicted masks, beside the annotated ones."""
        newest = batch.present.sum(1).cumsum(0) - 1
        masks = (
            self.model.spatial(batch.stages, batch.queries).mask_logits.sigmoid() * batch.queries.valid[..., None, None]
        )
        return mask_sheet(torch.stack(batch.images), [masks[newest], batch.targets.masks[newest]])
