"""Stage 1: pretraining the object encoder on the annotations (Sec. 3.4)."""

import numpy as np
from torch import Tensor

from objdream.core.config import ROBOT_SLOTS, Config, Stage1Config
from objdream.core.masks import GEOMETRY_WIDTH
from objdream.core.nn.device import autocast, pick_dtype
from objdream.core.nn.stage import Stage
from objdream.encoder import losses
from objdream.encoder.frozen import FROZEN_MODELS
from objdream.encoder.model import ObjectEncoder, ObjectState
from objdream.encoder.perception import Perception
from objdream.encoder.samples import Batch, WindowSampler


def encoder_losses(encoder: ObjectEncoder, batch: Batch, weights: Stage1Config) -> dict[str, Tensor]:
    """L_enc, by term."""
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
    region_text = losses.region_text_loss(encoder.region_head(regions[named]), batch.queries.text[named])
    return {
        "mask": weights.mask_weight * losses.mask_loss(frame.mask_logits, targets),
        "geometry": weights.geometry_weight * geometry,
        "visibility": weights.visibility_weight * losses.visibility_loss(state.visibility_logit, targets),
        "region_text": weights.region_text_weight * region_text,
    }


class EncoderStage(Stage):
    number = 1
    model: ObjectEncoder

    def pretrained(self, config: Config) -> list[str]:
        return list(FROZEN_MODELS)

    def prepare(self) -> None:
        self.perception = Perception(self.config.encoder).place(self.device, pick_dtype(self.config))
        self.model = self.perception.encoder
        self.sampler = WindowSampler(
            self.run, self.dataset, self.annotations, self.perception, self.parents(), self.team
        )

    def losses(self, step: int, share: float, rng: np.random.Generator) -> dict[str, Tensor]:
        batch = self.sampler.batch(step, rng)
        with autocast(self.config):
            return encoder_losses(self.model, batch, self.config.stage1)
