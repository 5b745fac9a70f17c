"""Identity-guided object routing (Sec. 3.2). Axes: B batch, N slots, R query tokens, D the VLM's width."""

import torch.nn.functional as F
from torch import Tensor, nn

from objdream.core.config.schema import PolicyConfig

INITIAL_GATE_LOGIT = -4.0  # a small bias at first leaves the pretrained attention as it was


class Router(nn.Module):
    """The module that computes the identity-guided attention bias of one VLM layer (Eq. 8).

    A token attends more to an object's token when its hidden state matches that object's identity.
    """

    def __init__(self, config: PolicyConfig, width: int, heads: int, identity_width: int) -> None:
        super().__init__()
        self.eta_max = config.eta_max
        self.u = nn.Linear(width, config.routing_width, bias=False)
        self.a = nn.Linear(identity_width, config.routing_width, bias=False)
        self.gate = nn.Linear(width, heads)
        nn.init.zeros_(self.gate.weight)
        nn.init.constant_(self.gate.bias, INITIAL_GATE_LOGIT)

    def identity_keys(self, identity: Tensor) -> Tensor:
        """Projects identities to the unit keys A e_id [B, N, routing width], which stay fixed for an episode."""
        return F.normalize(self.a(identity.to(self.a.weight.dtype)), dim=-1)

    def forward(self, normed: Tensor, identity_keys: Tensor) -> Tensor:
        """Returns the bias eta * b [B, heads, R, N] for the normalised hidden states `normed` [B, R, D]."""
        b = F.normalize(self.u(normed), dim=-1) @ identity_keys.transpose(1, 2)
        eta = self.eta_max * self.gate(normed).sigmoid()
        return eta.transpose(1, 2)[..., None] * b[:, None]
