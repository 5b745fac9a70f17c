"""L_gate, which trains the slot importance gate. Axes: B batch, F future steps, N slots."""

import torch
from torch import Tensor

from objdream.core.config.schema import ROBOT_SLOTS
from objdream.core.data.masks import CENTRE
from objdream.core.models.layers import masked_mean
from objdream.encoder.targets import Targets
from objdream.vla.model.tokens import PROSPECTIVE

MOVEMENT = 0.05  # of the picture: an object whose centre shifts by less may only have been partly hidden
AS_NEAR = 0.1  # of the picture. A held object is always the nearest, and the place that it is put on counts too
SUM_WEIGHT = 0.1  # beside the handled objects' term
EPSILON = 1e-6


def handled_objects(targets: Targets) -> Tensor:
    """Returns bool [B, N - 2]: the objects that move during the chunk, and those that a gripper ends nearest to.

    `targets` is [B, 1 + F, N, ...].
    """
    known = targets.labelled & targets.visible
    centres = targets.geometry[..., CENTRE]
    shifts = (centres - centres[:, :1]).norm(dim=-1)
    moves = ((shifts > MOVEMENT) & known & known[:, :1]).any(1)[:, :-ROBOT_SLOTS]

    gaps = (centres[:, :, :-ROBOT_SLOTS, None] - centres[:, :, None, -ROBOT_SLOTS:]).norm(dim=-1)
    measured = known[:, :, :-ROBOT_SLOTS, None] & known[:, :, None, -ROBOT_SLOTS:]
    gaps = torch.where(measured, gaps, torch.inf).amin(3)
    last = (gaps.isfinite().any(2) * torch.arange(gaps.shape[1], device=gaps.device)).amax(1)
    gaps = gaps.take_along_dim(last[:, None, None], 1)[:, 0]
    return moves | (gaps.isfinite() & (gaps <= gaps.amin(1, keepdim=True) + AS_NEAR))


def gate_loss(importance: Tensor, valid: Tensor, targets: Targets | None) -> Tensor:
    """Pulls the sum of the gates [B, N] toward the number of slots that are chosen.

    A constant would satisfy that. With `targets`, each object's gate must also tell whether it is about to be handled.
    """
    excess = (importance.sum(1) - valid.sum(1).clamp(max=PROSPECTIVE)) ** 2
    if targets is None:
        return excess.mean()
    targets = targets._replace(labelled=targets.labelled & valid[:, None])
    gates = importance[:, :-ROBOT_SLOTS]
    entropy = -(torch.where(handled_objects(targets), gates, 1 - gates) + EPSILON).log()
    return (SUM_WEIGHT * excess + masked_mean(entropy, targets.labelled[:, 0, :-ROBOT_SLOTS], 1)).mean()
