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

# These constants estimate memory without loading the frozen models.
TYPICAL_WIDTHS = FrozenWidths(backbone=[96, 192, 384], text=768, reference=768)
BACKBONE_FEATURES = 96 + 192 // 4 + 384 // 16  # for each cell of the finest stage
SAVED_WIDTHS = 6  # The encoder keeps this many slot widths of each such cell for the backward pass.


def encoder_losses(
    encoder: ObjectEncoder, batch: EncoderBatch, weights: Stage1Config, distributed: DistributedContext
) -> dict[str, Tensor]:
    """Computes the weighted terms of the encoder's loss L_enc (Eq. 12).

    `weights` has the weight of each term. The region-text term compares the samples of all processes.
    """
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
    region_embeddings = distributed.gather_with_gradient(encoder.region_head(regions[named]))
    region_text = losses.region_text_loss(
        region_embeddings, distributed.gather_with_gradient(batch.queries.text[named])
    )
    return {
        "mask": weights.mask_weight * losses.mask_loss(frame.mask_logits, targets),
        "geometry": weights.geometry_weight * geometry,
        "visibility": weights.visibility_weight * losses.visibility_loss(state.visibility_logit, targets),
        "region_text": weights.region_text_weight * region_text,
    }


class EncoderStage(Stage):
    """Stage 1, which trains the object encoder on the annotated masks. Its pretrained models stay frozen."""

    number = 1
    has_costly_batches = True
    needs_masks = True
    model: ObjectEncoder

    def fill_in_settings(self, earlier: Config | None) -> None:
        tracked = (entry for entry in self.data.record.episodes.values() if entry.is_tracked)
        self.choose_stride(earlier, sum(entry.frames for entry in tracked))

    def cache_files(self) -> list[CacheFiles]:
        return [encoder_frame_files(self.run, self.dataset, self.data.annotations, self.data.camera)]

    def footprint(self) -> MemoryFootprint:
        config = self.config.encoder
        itemsize = self.dtype.itemsize
        with torch.device("meta"):
            trained = sum(parameter.numel() for parameter in ObjectEncoder(config, TYPICAL_WIDTHS).parameters())
        cells = config.window * (config.image_size // 4) ** 2
        depth = window_depth(self.config.stage1.reuse)
        sample = cells * ((depth + 4) * BACKBONE_FEATURES * itemsize + SAVED_WIDTHS * config.width * 4)
        cached_frames = sum(self.cache_files()[0].frames.values())
        cache, _ = cached_bytes(cached_frames, 1, config.image_size, self.config.data.cache_gb)
        return MemoryFootprint(trained, FROZEN_PARAMETERS * itemsize, sample, sample, 4 * trained, cache)

    def fixed_plan(self) -> dict[str, Any]:
        """Rules out micro-batches, because the contrastive loss compares all samples, and activation checkpointing."""
        return {"micro_batch": self.schedule.batch_size, "checkpointing": False}

    def memory_advice(self) -> str:
        world_size = self.distributed.world_size
        halved = max(1, self.schedule.batch_size // world_size // 2) * world_size
        return f"add --set stage1.batch_size={halved}"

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

    def sample(self, step: int, rng: np.random.Generator, rows: Sequence[np.ndarray], validating: bool) -> list[Any]:
        [all_rows] = rows
        return [self.sampler.batch(step, self.schedule.batch_size, rng, all_rows, validating and self.can_validate)]

    def losses(self, batch: EncoderBatch, progress: float) -> dict[str, Tensor]:
        return encoder_losses(self.model, batch, self.config.stage1, self.distributed)

    def counts(self, batch: EncoderBatch) -> dict[str, Tensor]:
        labelled = batch.targets.labelled.sum()
        return dict.fromkeys(("mask", "geometry", "visibility"), labelled) | {"region_text": torch.ones_like(labelled)}

    def preview(self, batch: EncoderBatch) -> np.ndarray:
        """Draws the predicted masks beside the annotated ones."""
        newest = batch.present.sum(1).cumsum(0) - 1
        masks = self.model.spatial(batch.stages, batch.queries).mask_logits.sigmoid()
        masks = masks * batch.queries.valid[..., None, None]
        return mask_sheet(torch.stack(batch.images), [masks[newest], batch.targets.masks[newest]])
