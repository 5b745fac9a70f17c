"""The terms of L_enc (Sec. 3.4). The dynamics module is supervised with the first three as well."""

import torch
import torch.nn.functional as F
from torch import Tensor

from objdream.core.data.masks import AREA, BOX, CENTRE
from objdream.core.models.layers import masked_mean
from objdream.encoder.targets import Targets

TEMPERATURE = 0.07
AUXILIARY_WEIGHT = 0.1  # of consistency and slot attributes, within L_geo


def mask_loss(logits: Tensor, targets: Targets) -> Tensor:
    """Binary cross-entropy and Dice, on [..., N, M, M]."""
    logits, masks = logits.float().flatten(-2), targets.masks.flatten(-2)
    entropy = F.binary_cross_entropy_with_logits(logits, masks, reduction="none").mean(-1)
    predicted = logits.sigmoid()
    dice = 1 - (2 * (predicted * masks).sum(-1) + 1) / ((predicted**2).sum(-1) + (masks**2).sum(-1) + 1)
    return masked_mean(entropy + dice, targets.labelled)


def geometry_loss(geometry: Tensor, targets: Targets) -> Tensor:
    """L1 on centre, box and area."""
    error = (geometry.float() - targets.geometry).abs()
    return _where_visible(_sum_parts(error), targets)


def _where_visible(values: Tensor, targets: Targets) -> Tensor:
    """A hidden object adds nothing, and still counts: every term is then a mean over the same, labelled, slots."""
    return masked_mean(torch.where(targets.visible, values, 0), targets.labelled)


def _sum_parts(error: Tensor) -> Tensor:
    return error[..., CENTRE].mean(-1) + error[..., BOX].mean(-1) + error[..., AREA].mean(-1)


def visibility_loss(logits: Tensor, targets: Targets) -> Tensor:
    entropy = F.binary_cross_entropy_with_logits(logits.float(), targets.visible.float(), reduction="none")
    return masked_mean(entropy, targets.labelled)


def consistency_loss(geometry: Tensor, moments: Tensor, targets: Targets) -> Tensor:
    """Keeps the predicted geometry near that of the predicted mask."""
    return _where_visible(_sum_parts((geometry - moments).abs()), targets)


def attribute_loss(predicted: Tensor, reference: Tensor, targets: Targets) -> Tensor:
    """Has a slot's appearance foretell its DINOv2 reference [..., N, width], where it has one."""
    distance = 1 - F.cosine_similarity(predicted.float(), reference, dim=-1)
    return _where_visible(distance * reference.any(-1), targets)


def region_text_loss(regions: Tensor, text: Tensor) -> Tensor:
    """Bidirectional contrast of K regions [K, E] with their phrases [K, E]. Regions of one phrase are all positives."""
    logits = (F.normalize(regions.float(), dim=-1) @ text.T).float() / TEMPERATURE
    phrase = torch.unique(text, dim=0, return_inverse=True)[1]
    positive = phrase[:, None] == phrase
    to_regions, to_text = (masked_mean(logits.log_softmax(dim), positive, dim) for dim in (0, 1))
    return -(to_regions + to_text).sum() / max(1, 2 * len(text))
