"""The terms of the encoder's loss L_enc (Sec. 3.4).

The dynamics module is trained with the mask, geometry and visibility terms too.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from objdream.core.data.masks import AREA, BOX, CENTRE
from objdream.core.models.layers import masked_mean
from objdream.encoder.targets import Targets

TEMPERATURE = 0.07  # The temperature of the contrastive region-text loss.
AUXILIARY_WEIGHT = 0.1  # The weight of the consistency and attribute terms within L_geo.


def mask_loss(logits: Tensor, targets: Targets) -> Tensor:
    """Returns L_mask for mask logits [..., N, M, M]: binary cross-entropy plus Dice loss, over the labelled slots."""
    logits = logits.float().flatten(-2)
    masks = targets.masks.flatten(-2)
    entropy = F.binary_cross_entropy_with_logits(logits, masks, reduction="none").mean(-1)
    predicted = logits.sigmoid()
    dice = 1 - (2 * (predicted * masks).sum(-1) + 1) / ((predicted**2).sum(-1) + (masks**2).sum(-1) + 1)
    return masked_mean(entropy + dice, targets.labelled)


def geometry_loss(geometry: Tensor, targets: Targets) -> Tensor:
    """Returns the L1 loss on the centre, box and area in `geometry` [..., N, 7].

    It is averaged over the slots that `targets` labels, and a hidden object counts as zero.
    """
    error = (geometry.float() - targets.geometry).abs()
    return _where_visible(_sum_parts(error), targets)


def _where_visible(values: Tensor, targets: Targets) -> Tensor:
    """Returns the mean over the labelled slots, in which a hidden object counts as zero.

    Counting the hidden objects makes every loss term a mean over the same slots.
    """
    return masked_mean(torch.where(targets.visible, values, 0), targets.labelled)


def _sum_parts(error: Tensor) -> Tensor:
    return error[..., CENTRE].mean(-1) + error[..., BOX].mean(-1) + error[..., AREA].mean(-1)


def visibility_loss(logits: Tensor, targets: Targets) -> Tensor:
    """Returns L_vis, the mean binary cross-entropy of the visibility logits [..., N] over the labelled slots."""
    entropy = F.binary_cross_entropy_with_logits(logits.float(), targets.visible.float(), reduction="none")
    return masked_mean(entropy, targets.labelled)


def consistency_loss(geometry: Tensor, moments: Tensor, targets: Targets) -> Tensor:
    """Returns the L1 loss between the predicted geometry and `moments`, the geometry of the predicted mask.

    It is averaged over the slots that `targets` labels, and a hidden object counts as zero.
    """
    return _where_visible(_sum_parts((geometry - moments).abs()), targets)


def attribute_loss(predicted: Tensor, reference: Tensor, targets: Targets) -> Tensor:
    """Returns the cosine distance between each slot's DINOv2 `reference` [..., N, width] and the `predicted` one.

    It is averaged over the labelled slots. A hidden object, or a slot whose reference is zero, counts as zero.
    """
    distance = 1 - F.cosine_similarity(predicted.float(), reference, dim=-1)
    return _where_visible(distance * reference.any(-1), targets)


def region_text_loss(regions: Tensor, text: Tensor) -> Tensor:
    """Returns L_rt, the bidirectional contrastive loss between K regions [K, E] and their phrase embeddings [K, E].

    All regions that have the same phrase count as positives for that phrase.
    """
    logits = (F.normalize(regions.float(), dim=-1) @ text.T).float() / TEMPERATURE
    phrase = torch.unique(text, dim=0, return_inverse=True)[1]
    positive = phrase[:, None] == phrase
    to_regions, to_text = (masked_mean(logits.log_softmax(dim), positive, dim) for dim in (0, 1))
    return -(to_regions + to_text).sum() / max(1, 2 * len(text))
