"""The object-level forward dynamics module and its losses (Sec. 3.3). Only training and `replay` use it.

Axes: B batch, N slots, D the VLM's width, H action horizon, A action width, F future steps, M a mask's side.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from objdream.core.config.schema import ROBOT_SLOTS, Config
from objdream.core.data.masks import GEOMETRY_WIDTH
from objdream.core.models.layers import masked_mean, mlp
from objdream.encoder.losses import geometry_loss, mask_loss, visibility_loss
from objdream.encoder.model import MASK_PRIOR
from objdream.encoder.targets import Targets

STEP_WIDTH = 16


class Prediction(NamedTuple):
    """Predicted object states (Y-hat in the paper). The leading axes are [B, steps, slots]."""

    geometry: Tensor  # [..., 7]
    visibility_logit: Tensor  # [...]
    mask_logits: Tensor  # [..., M, M]

    def loss(self, targets: Targets, geometry_weight: float) -> Tensor:
        """Returns the sum of the weighted geometry loss, the visibility loss and the mask loss."""
        return (
            geometry_weight * geometry_loss(self.geometry, targets)
            + visibility_loss(self.visibility_logit, targets)
            + mask_loss(self.mask_logits, targets)
        )


class StateDecoder(nn.Module):
    """An MLP that decodes an object token's hidden state into its geometry, visibility and mask at `steps` moments."""

    def __init__(self, config: Config, width: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.side = config.policy.mask_size
        self.mlp = mlp(width, config.policy.object_width, steps * (GEOMETRY_WIDTH + 1 + self.side**2))

    def forward(self, o: Tensor) -> Prediction:
        """Decodes all steps at once from the hidden states `o` [B, slots, D]."""
        decoded = self.mlp(o).unflatten(2, (self.steps, -1)).transpose(1, 2)
        geometry, visibility, masks = decoded.split([GEOMETRY_WIDTH, 1, self.side**2], dim=-1)
        return Prediction(geometry, visibility[..., 0], masks.unflatten(-1, (self.side, self.side)) + MASK_PRIOR)


class Future(nn.Module):
    """The branch that forecasts object states from an action chunk (Eq. 10 and 11). Layers have the paper's names."""

    def __init__(self, config: Config, width: int, horizon: int, action_width: int) -> None:
        super().__init__()
        inner = config.policy.object_width
        self.gamma = config.policy.gamma
        self.proposal_head = mlp(width, inner, horizon * action_width)
        self.p_h = nn.Parameter(torch.randn(horizon, STEP_WIDTH))
        self.p_a = mlp(action_width + STEP_WIDTH, inner, width)
        self.p_beta = mlp(width, inner, 1)
        self.d_fut = StateDecoder(config, width, config.policy.future_steps)

    def propose(self, o: Tensor, valid: Tensor) -> Tensor:
        """Predicts a coarse action chunk A-tilde [B, H, A] from the object tokens' final hidden states [B, N, D]."""
        return self.proposal_head(masked_mean(o.detach(), valid[..., None], 1)).unflatten(1, (len(self.p_h), -1))

    def embed_actions(self, actions: Tensor) -> Tensor:
        """Returns the embedding e_a [B, D] of an action chunk [B, H, A] (Eq. 10)."""
        return self.p_a(torch.cat([actions.detach(), self.p_h.expand(len(actions), -1, -1)], dim=-1)).mean(1)

    def forward(self, o: Tensor, e_a: Tensor) -> Prediction:
        """Forecasts the objects' states from their hidden states `o` and the action embedding `e_a` (Eq. 10 and 11).

        The robot's slots are left out, because the actions already describe the robot's motion.
        """
        o = o[:, :-ROBOT_SLOTS]
        beta = self.p_beta(o.detach()).sigmoid()
        return self.d_fut(o + self.gamma * beta * e_a[:, None])


def split_targets(targets: Targets, valid: Tensor) -> tuple[Targets, Targets]:
    """Splits `targets` [B, 1 + F, N, ...] into the current frame's, and the future frames' without the robot's slots.

    Slots that are not `valid` [B, N] count as unlabelled in both.
    """
    targets = targets._replace(labelled=targets.labelled & valid[:, None])
    current = Targets(*(part[:, :1] for part in targets))
    future = Targets(*(part[:, 1:, :-ROBOT_SLOTS] for part in targets))
    return current, future


class Dynamics(nn.Module):
    """The auxiliary heads that decode the objects' current and future states from the VLM's last layer."""

    def __init__(self, config: Config, final_norm: nn.Module, width: int, horizon: int, action_width: int) -> None:
        super().__init__()
        self.final_norm = final_norm  # the VLM's final norm, which no other part of the policy uses
        self.geometry_weight = config.stage2.geometry_weight
        self.d_cur = StateDecoder(config, width, steps=1)
        self.future = Future(config, width, horizon, action_width) if config.components.dynamics else None

    def predict(self, hidden: Tensor, valid: Tensor) -> tuple[Prediction, Prediction | None]:
        """Returns the current object states, and the future ones under the proposed actions if that branch exists."""
        o = self.final_norm(hidden)
        current = self.d_cur(o)
        if self.future is None:
            return current, None
        proposal = self.future.propose(o, valid).float()
        return current, self.future(o, self.future.embed_actions(proposal))

    def forward(
        self, hidden: Tensor, valid: Tensor, targets: Targets, actions: Tensor, action_mask: Tensor, demonstrated: bool
    ) -> dict[str, Tensor]:
        """Returns the losses L_cur, L_fut and L_prop, from the object tokens' last hidden states [B, N, D].

        `targets` is [B, 1 + F, N, ...], and `action_mask` [B, H] is false at padding. If `demonstrated` is true, the
        forecast is conditioned on the demonstrated `actions`, and otherwise on the proposed ones.
        """
        o = self.final_norm(hidden)
        now, later = split_targets(targets, valid)
        losses = {"current": self.d_cur(o).loss(now, self.geometry_weight)}
        if self.future is not None:
            proposal = self.future.propose(o, valid).float()
            future = self.future(o, self.future.embed_actions(actions if demonstrated else proposal))
            losses["future"] = future.loss(later, self.geometry_weight)
            losses["proposal"] = masked_mean((proposal - actions) ** 2, action_mask[..., None])
        return losses
