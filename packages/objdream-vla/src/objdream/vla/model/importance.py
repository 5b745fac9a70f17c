"""The loss L_gate, which trains the gate that ranks slots by importance. Axes: B batch, F future steps, N slots."""

import torch
from torch import Tensor

from objdream.core.config.schema import ROBOT_SLOTS
from objdream.core.data.masks import CENTRE
from objdream.core.models.layers import masked_mean
from objdream.encoder.targets import Targets
from objdream.vla.model.tokens import PROSPECTIVE_TOKENS

# An object has moved if its centre shifts by this fraction of the image. Partial occlusion can cause smaller shifts.
MOVEMENT = 0.05
# An object counts as near a gripper if it is at most this fraction of the image further away than the nearest object.
# A held object is always the nearest, and the margin lets the place where it is put down count too.
NEAR_MARGIN = 0.1
SUM_WEIGHT = 0.1  # the weight of the term on the gates' sum, where the term on handled objects has a weight of 1
EPSILON = 1e-6


def handled_objects(targets: Targets) -> Tensor:
    """Returns a mask, bool [B, N - 2], of the objects that move during the chunk, or that a gripper ends nearest to.

    An object within `NEAR_MARGIN` of the nearest one's distance counts too. `targets` is [B, 1 + F, N, ...].
    """
    known = targets.labelled & targets.visible
    centres = targets.geometry[..., CENTRE]
    shifts = (centres - centres[:, :1]).norm(dim=-1)
    moves = ((shifts > MOVEMENT) & known & known[:, :1]).any(1)[:, :-ROBOT_SLOTS]

    distances = (centres[:, :, :-ROBOT_SLOTS, None] - centres[:, :, None, -ROBOT_SLOTS:]).norm(dim=-1)
    measured = known[:, :, :-ROBOT_SLOTS, None] & known[:, :, None, -ROBOT_SLOTS:]
    distances = torch.where(measured, distances, torch.inf).amin(3)
    last_measured = (distances.isfinite().any(2) * torch.arange(distances.shape[1], device=distances.device)).amax(1)
    distances = distances.take_along_dim(last_measured[:, None, None], 1)[:, 0]
    return moves | (distances.isfinite() & (distances <= distances.amin(1, keepdim=True) + NEAR_MARGIN))


def gate_loss(importance: Tensor, valid: Tensor, targets: Targets | None) -> Tensor:
    """Returns L_gate, which pulls the sum of the gates `importance` [B, N] toward the number of prospective tokens.

    Constant gates would satisfy that term. If `targets` are given, a second term therefore trains each object's gate to
    predict whether the robot is about to handle that object.
    """
    excess = (importance.sum(1) - valid.sum(1).clamp(max=PROSPECTIVE_TOKENS)) ** 2
    if targets is None:
        return excess.mean()
    targets = targets._replace(labelled=targets.labelled & valid[:, None])
    gates = importance[:, :-ROBOT_SLOTS]
    cross_entropy = -(torch.where(handled_objects(targets), gates, 1 - gates) + EPSILON).log()
    return (SUM_WEIGHT * excess + masked_mean(cross_entropy, targets.labelled[:, 0, :-ROBOT_SLOTS], 1)).mean()
