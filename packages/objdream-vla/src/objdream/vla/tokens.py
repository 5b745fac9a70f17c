"""The object block X_obj: factorized injection, the relation token and the prospective tokens (Sec. 3.2).

Axes: B batch, N slots, D the VLM's width.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from objdream.core.config import Config
from objdream.core.masks import GEOMETRY_WIDTH
from objdream.core.nn.layers import fourier, fourier_width, masked_mean, mlp
from objdream.encoder.model import ObjectState

PROSPECTIVE = 2  # N_p
OCTAVES = 4
VALIDITY_WIDTH = 16


class Objects(NamedTuple):
    """O_t."""

    identity: Tensor  # [B, N, identity width]: e_id
    state: ObjectState  # [B, N, ...]: e_state
    valid: Tensor  # bool [B, N]: nu

    def cleaned(self) -> "Objects":
        """With zeros in the invalid slots, so that nothing in them, not even a NaN, can reach an output."""

        def clean(part: Tensor) -> Tensor:
            return torch.where(self.valid if part.ndim == 2 else self.valid[..., None], part, 0)

        return Objects(clean(self.identity), ObjectState(*map(clean, self.state)), self.valid)


class Block(NamedTuple):
    tokens: Tensor  # [B, K, D]: N base tokens, then the relation token and the prospective ones
    valid: Tensor  # bool [B, K]
    importance: Tensor | None  # [B, N]: the slot importance gates, zero for invalid slots


def block_length(config: Config) -> int:
    if not config.components.object_interface:
        return 0
    return config.encoder.slots + (1 + PROSPECTIVE) * config.components.relation


def state_features(state: ObjectState) -> Tensor:
    """e_state [B, N, ...], with the geometry in Fourier features: a grasp turns on a hundredth of the image."""
    visibility = state.visibility_logit.sigmoid()[..., None]
    return torch.cat([state.appearance, fourier(state.geometry, OCTAVES), visibility, state.rank], dim=-1)


class ObjectTokens(nn.Module):
    def __init__(self, config: Config, identity_width: int, width: int) -> None:
        super().__init__()
        inner = config.policy.object_width
        state_width = config.encoder.width + fourier_width(GEOMETRY_WIDTH, OCTAVES) + 1 + config.encoder.window
        injection = FactorizedInjection if config.components.factorized_injection else JointInjection
        self.injection = injection(identity_width, state_width, inner, width)
        self.relation = Relation(inner, width) if config.components.relation else None

    def forward(self, objects: Objects) -> Block:
        objects = objects.cleaned()
        tokens = self.injection(objects.identity, state_features(objects.state), objects.valid)
        if self.relation is None:
            return Block(tokens, objects.valid, None)
        return self.relation(tokens, objects.state.geometry, objects.valid)


class FactorizedInjection(nn.Module):
    def __init__(self, identity_width: int, state_width: int, inner: int, width: int) -> None:
        super().__init__()
        self.p_id = nn.Linear(identity_width, width // 2)
        self.p_state = nn.Sequential(nn.Linear(state_width, inner), nn.SiLU())
        self.phi_valid = nn.Embedding(2, VALIDITY_WIDTH)
        self.p_obj = nn.Linear(inner + VALIDITY_WIDTH, width - width // 2)

    def forward(self, identity: Tensor, state: Tensor, valid: Tensor) -> Tensor:
        """Eq. 5: h_obj [B, N, D], with identity in one half and state in the other."""
        dynamic = self.p_obj(torch.cat([self.p_state(state), self.phi_valid(valid.long())], dim=-1))
        return torch.cat([self.p_id(identity), dynamic], dim=-1)


class JointInjection(nn.Module):
    """The ablation of `FactorizedInjection`."""

    def __init__(self, identity_width: int, state_width: int, inner: int, width: int) -> None:
        super().__init__()
        self.phi_valid = nn.Embedding(2, VALIDITY_WIDTH)
        self.p_joint = mlp(identity_width + state_width + VALIDITY_WIDTH, inner, width)

    def forward(self, identity: Tensor, state: Tensor, valid: Tensor) -> Tensor:
        return self.p_joint(torch.cat([identity, state, self.phi_valid(valid.long())], dim=-1))


class Relation(nn.Module):
    def __init__(self, inner: int, width: int) -> None:
        super().__init__()
        # Differences are encoded before they are pooled: as they are, those of (i, j) and (j, i) would cancel.
        self.pair = nn.Sequential(nn.Linear(fourier_width(GEOMETRY_WIDTH, OCTAVES), inner), nn.SiLU())
        self.phi_rel = mlp(width + inner, inner, width)
        self.gate = nn.Linear(width, 1)
        self.phi_pro = mlp(2 * width, inner, width)

    def forward(self, tokens: Tensor, geometry: Tensor, valid: Tensor) -> Block:
        """Eq. 6 and 7: h_rel and h_pro, after the base `tokens` [B, N, D]."""
        delta_g = self.pair(fourier(geometry[:, :, None] - geometry[:, None], OCTAVES))
        pairs = valid[:, :, None] & valid[:, None] & ~torch.eye(valid.shape[1], dtype=torch.bool, device=valid.device)
        pooled = masked_mean(tokens, valid[..., None], 1), masked_mean(delta_g, pairs[..., None], (1, 2))
        relation = self.phi_rel(torch.cat(pooled, dim=-1))[:, None]

        logits = self.gate(tokens)[..., 0].float()
        importance = logits.sigmoid() * valid
        top = torch.where(valid, logits, -torch.inf).topk(PROSPECTIVE).indices
        chosen = tokens.gather(1, top[..., None].expand(-1, -1, tokens.shape[2]))
        # Top-k has no gradient. Scaling by the gate lets the action loss train it.
        prospective = self.phi_pro(torch.cat([chosen, relation.expand_as(chosen)], dim=-1))
        prospective = prospective * importance.gather(1, top)[..., None]
        valid = torch.cat([valid, valid.any(1, keepdim=True), valid.gather(1, top)], dim=1)
        return Block(torch.cat([tokens, relation, prospective], dim=1), valid, importance)


def gate_loss(importance: Tensor, valid: Tensor) -> Tensor:
    """L_gate: pulls the sum of the gates toward the number of slots chosen."""
    return ((importance.sum(1) - valid.sum(1).clamp(max=PROSPECTIVE)) ** 2).mean()
