"""Builds the object block X_obj, which is the run of object tokens in the VLM's sequence (Sec. 3.2).

Axes: B batch, N slots, K the block's length, D the VLM's width.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from objdream.core.config.schema import Config
from objdream.core.models.layers import masked_mean, mlp
from objdream.encoder.model import ObjectState
from objdream.vla.model.geometry import GEOMETRY_FEATURES

PROSPECTIVE_TOKENS = 2  # N_p in the paper
VALIDITY_WIDTH = 16


class ObjectInputs(NamedTuple):
    """The object encoder's output for the current frame, which is O_t in the paper."""

    identity: Tensor  # [B, N, identity width]: e_id, which stays the same for an episode
    state: ObjectState  # [B, N, ...]: e_state, which changes with each frame
    valid: Tensor  # bool [B, N]: nu, which is false for an unused slot

    def without_invalid(self) -> "ObjectInputs":
        """Returns a copy with zeros in the invalid slots, so that no value in them, even NaN, can reach an output."""

        def zero_invalid(part: Tensor) -> Tensor:
            return torch.where(self.valid if part.ndim == 2 else self.valid[..., None], part, 0)

        return ObjectInputs(zero_invalid(self.identity), ObjectState(*map(zero_invalid, self.state)), self.valid)


class ObjectBlock(NamedTuple):
    """The tokens that are inserted into the VLM's sequence for the objects (Eq. 7)."""

    tokens: Tensor  # [B, K, D]: N base tokens, then the relation token and the prospective ones
    valid: Tensor  # bool [B, K]
    importance: Tensor | None  # [B, N]: the slot importance gates, zero for invalid slots


def block_length(config: Config) -> int:
    """Returns K, the number of tokens in the object block."""
    if not config.components.object_interface:
        return 0
    return config.encoder.slots + (1 + PROSPECTIVE_TOKENS) * config.components.relation


class ObjectTokens(nn.Module):
    """The module that turns the object encoder's slots into the object block."""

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

    def forward(self, objects: ObjectInputs, gate_context: Tensor) -> ObjectBlock:
        """Builds the block. `gate_context` [B, 2, D] is the instruction's mean embedding and the robot's state token.

        Only the importance gate reads `gate_context`.
        """
        objects = objects.without_invalid()
        state = objects.state
        visibility = state.visibility_logit.sigmoid() * objects.valid
        geometry = self.geometry.slots(state.geometry, visibility)
        e_state = torch.cat(
            [self.geometry.non_geometry_scale * state.appearance, geometry, visibility[..., None], state.rank], dim=-1
        )
        tokens = self.injection(self.geometry.non_geometry_scale * objects.identity, e_state, objects.valid)
        if self.relation is None:
            return ObjectBlock(tokens, objects.valid, None)
        return self.relation(tokens, self.geometry.pairs(state.geometry, visibility), objects.valid, gate_context)


class FactorizedInjection(nn.Module):
    """The projection of a slot to a token that has the identity in one half and the state in the other (Eq. 5)."""

    def __init__(self, identity_width: int, state_width: int, inner: int, width: int) -> None:
        super().__init__()
        self.p_id = nn.Linear(identity_width, width // 2)
        self.p_state = nn.Sequential(nn.Linear(state_width, inner), nn.SiLU())
        self.phi_valid = nn.Embedding(2, VALIDITY_WIDTH)
        self.p_obj = nn.Linear(inner + VALIDITY_WIDTH, width - width // 2)

    def forward(self, identity: Tensor, state: Tensor, valid: Tensor) -> Tensor:
        """Returns the base object tokens h_obj [B, N, D]."""
        dynamic = self.p_obj(torch.cat([self.p_state(state), self.phi_valid(valid.long())], dim=-1))
        return torch.cat([self.p_id(identity), dynamic], dim=-1)


class JointInjection(nn.Module):
    """A projection of a slot to a token that mixes identity and state. It is the ablation of `FactorizedInjection`."""

    def __init__(self, identity_width: int, state_width: int, inner: int, width: int) -> None:
        super().__init__()
        self.phi_valid = nn.Embedding(2, VALIDITY_WIDTH)
        self.p_joint = mlp(identity_width + state_width + VALIDITY_WIDTH, inner, width)

    def forward(self, identity: Tensor, state: Tensor, valid: Tensor) -> Tensor:
        return self.p_joint(torch.cat([identity, state, self.phi_valid(valid.long())], dim=-1))


class Relation(nn.Module):
    """The module that adds the relation token and the prospective tokens to the base object tokens (Eq. 6 and 7).

    The relation token summarises the scene. A prospective token combines it with one of the most important slots.
    """

    def __init__(self, pair_width: int, inner: int, width: int, contextual_gate: bool) -> None:
        super().__init__()
        # Differences are encoded before pooling, because the raw differences of (i, j) and (j, i) would cancel.
        self.pair = nn.Sequential(nn.Linear(pair_width, inner), nn.SiLU())
        self.phi_rel = mlp(width + inner, inner, width)
        self.contextual_gate = contextual_gate
        self.gate = mlp(4 * width, inner, 1) if contextual_gate else nn.Linear(width, 1)
        self.phi_pro = mlp(2 * width, inner, width)

    def forward(self, tokens: Tensor, differences: Tensor, valid: Tensor, gate_context: Tensor) -> ObjectBlock:
        """Appends h_rel and h_pro to `tokens` [B, N, D]. `differences` [B, N, N, ...] is the pairwise geometry."""
        delta_g = self.pair(differences)
        pairs = valid[:, :, None] & valid[:, None] & ~torch.eye(valid.shape[1], dtype=torch.bool, device=valid.device)
        pooled_tokens = masked_mean(tokens, valid[..., None], 1)
        pooled_pairs = masked_mean(delta_g, pairs[..., None], (1, 2))
        relation = self.phi_rel(torch.cat([pooled_tokens, pooled_pairs], dim=-1))[:, None]

        gate_inputs = tokens
        if self.contextual_gate:
            shared = F.layer_norm(torch.cat([gate_context.to(relation), relation], dim=1), relation.shape[-1:])
            gate_inputs = torch.cat([tokens, shared.flatten(1)[:, None].expand(-1, tokens.shape[1], -1)], dim=-1)
        logits = self.gate(gate_inputs)[..., 0].float()
        importance = logits.sigmoid() * valid
        top = torch.where(valid, logits, -torch.inf).topk(PROSPECTIVE_TOKENS).indices
        chosen = tokens.gather(1, top[..., None].expand(-1, -1, tokens.shape[2]))
        # Top-k has no gradient. Scaling by the gate lets the action loss train it.
        prospective = self.phi_pro(torch.cat([chosen, relation.expand_as(chosen)], dim=-1))
        prospective = prospective * importance.gather(1, top)[..., None]
        valid = torch.cat([valid, valid.any(1, keepdim=True), valid.gather(1, top)], dim=1)
        return ObjectBlock(torch.cat([tokens, relation, prospective], dim=1), valid, importance)
