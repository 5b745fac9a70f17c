"""The object block X_obj: factorized injection, the relation token and the prospective tokens (Sec. 3.2).

Axes: B batch, N slots, D the VLM's width.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from objdream.core.config.schema import Config
from objdream.core.models.layers import masked_mean, mlp
from objdream.encoder.model import ObjectState
from objdream.vla.model.geometry import GEOMETRY_FEATURES

PROSPECTIVE = 2  # N_p
VALIDITY_WIDTH = 16


class ObjectInputs(NamedTuple):
    """O_t."""

    identity: Tensor  # [B, N, identity width]: e_id
    state: ObjectState  # [B, N, ...]: e_state
    valid: Tensor  # bool [B, N]: nu

    def cleaned(self) -> "ObjectInputs":
        """With zeros in the invalid slots, so that nothing in them, not even a NaN, can reach an output."""

        def clean(part: Tensor) -> Tensor:
            return torch.where(self.valid if part.ndim == 2 else self.valid[..., None], part, 0)

        return ObjectInputs(clean(self.identity), ObjectState(*map(clean, self.state)), self.valid)


class ObjectBlock(NamedTuple):
    tokens: Tensor  # [B, K, D]: N base tokens, then the relation token and the prospective ones
    valid: Tensor  # bool [B, K]
    importance: Tensor | None  # [B, N]: the slot importance gates, zero for invalid slots


def block_length(config: Config) -> int:
    if not config.components.object_interface:
        return 0
    return config.encoder.slots + (1 + PROSPECTIVE) * config.components.relation


class ObjectTokens(nn.Module):
    def __init__(self, config: Config, identity_width: int, width: int) -> None:
        super().__init__()
        inner = config.policy.object_width
        self.geometry = GEOMETRY_FEATURES[config.policy.geometry_features]
        state_width = config.encoder.width + self.geometry.slot_width + 1 + config.encoder.window
        injection = FactorizedInjection if config.components.factorized_injection else JointInjection
        self.injection = injection(identity_width, state_width, inner, width)
        self.relation = None
        if config.components.relation:
            self.relation = Relation(self.geometry.pair_width, inner, width, config.policy.contextual_gate)

    def forward(self, objects: ObjectInputs, situation: Tensor) -> ObjectBlock:
        """`situation` [B, 2, D] is the instruction's summary and the state token, which the importance gate reads."""
        objects = objects.cleaned()
        state = objects.state
        visibility = state.visibility_logit.sigmoid() * objects.valid
        geometry = self.geometry.slots(state.geometry, visibility)
        e_state = torch.cat(
            [self.geometry.other_scale * state.appearance, geometry, visibility[..., None], state.rank], dim=-1
        )
        tokens = self.injection(self.geometry.other_scale * objects.identity, e_state, objects.valid)
        if self.relation is None:
            return ObjectBlock(tokens, objects.valid, None)
        return self.relation(tokens, self.geometry.pairs(state.geometry, visibility), objects.valid, situation)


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
    def __init__(self, pair_width: int, inner: int, width: int, contextual_gate: bool) -> None:
        super().__init__()
        # Differences are encoded before they are pooled: as they are, those of (i, j) and (j, i) would cancel.
        self.pair = nn.Sequential(nn.Linear(pair_width, inner), nn.SiLU())
        self.phi_rel = mlp(width + inner, inner, width)
        self.contextual_gate = contextual_gate
        self.gate = mlp(4 * width, inner, 1) if contextual_gate else nn.Linear(width, 1)
        self.phi_pro = mlp(2 * width, inner, width)

    def forward(self, tokens: Tensor, differences: Tensor, valid: Tensor, situation: Tensor) -> ObjectBlock:
        """Eq. 6 and 7: h_rel and h_pro, after the base `tokens` [B, N, D]."""
        delta_g = self.pair(differences)
        pairs = valid[:, :, None] & valid[:, None] & ~torch.eye(valid.shape[1], dtype=torch.bool, device=valid.device)
        pooled = masked_mean(tokens, valid[..., None], 1), masked_mean(delta_g, pairs[..., None], (1, 2))
        relation = self.phi_rel(torch.cat(pooled, dim=-1))[:, None]

        gate_inputs = tokens
        if self.contextual_gate:
            shared = F.layer_norm(torch.cat([situation.to(relation), relation], dim=1), relation.shape[-1:])
            gate_inputs = torch.cat([tokens, shared.flatten(1)[:, None].expand(-1, tokens.shape[1], -1)], dim=-1)
        logits = self.gate(gate_inputs)[..., 0].float()
        importance = logits.sigmoid() * valid
        top = torch.where(valid, logits, -torch.inf).topk(PROSPECTIVE).indices
        chosen = tokens.gather(1, top[..., None].expand(-1, -1, tokens.shape[2]))
        # Top-k has no gradient. Scaling by the gate lets the action loss train it.
        prospective = self.phi_pro(torch.cat([chosen, relation.expand_as(chosen)], dim=-1))
        prospective = prospective * importance.gather(1, top)[..., None]
        valid = torch.cat([valid, valid.any(1, keepdim=True), valid.gather(1, top)], dim=1)
        return ObjectBlock(torch.cat([tokens, relation, prospective], dim=1), valid, importance)
