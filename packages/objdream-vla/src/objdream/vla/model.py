"""The policy's network, and its training objective (Sec. 3.4)."""

from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from objdream.core.config import Config
from objdream.core.nn.layers import fourier, fourier_width, mlp
from objdream.encoder.targets import Targets
from objdream.vla.backbone import Backbone, Context, Prefix
from objdream.vla.dynamics import Dynamics
from objdream.vla.expert import ActionExpert, Flow
from objdream.vla.routing import Router
from objdream.vla.spec import PolicySpec
from objdream.vla.tokens import Block, Objects, ObjectTokens, block_length, gate_loss
from objdream.vla.vlm import Instruction

STATE_OCTAVES = 2


class Observation(NamedTuple):
    images: Tensor  # [B, views, 3, S, S] in 0..1
    state: Tensor  # [B, state width], normalised
    objects: Objects | None  # None without the object interface


class Batch(NamedTuple):
    instruction: Instruction
    observation: Observation
    actions: Tensor  # [B, H, A], normalised
    in_episode: Tensor  # bool [B, H]: false past the episode's end
    targets: Targets | None  # [B, 1 + future steps, N, ...]

    def padded_actions(self) -> Tensor:
        """With the last real action repeated. Hiding the padding from attention would tell when the episode ends."""
        source = (self.in_episode.long().cumsum(1) - 1)[..., None]
        return self.actions.gather(1, source.expand_as(self.actions))


class ObjDream(nn.Module):
    def __init__(self, config: Config, spec: PolicySpec, vlm: Any) -> None:
        """`vlm` is the stock transformers model, whose weights this takes over."""
        super().__init__()
        self.slots = config.encoder.slots
        self.backbone = Backbone(vlm, spec.template, config.vlm.image_size, len(spec.cameras), block_length(config))
        width, layers = self.backbone.width, len(self.backbone.layers)
        self.state_token = mlp(fourier_width(len(spec.states), STATE_OCTAVES), config.policy.object_width, width)
        self.expert = ActionExpert(config.policy, layers, width, spec.horizon, len(spec.actions))
        self.tokens: ObjectTokens | None = None
        self.dynamics: Dynamics | None = None
        self.routers = nn.ModuleList()
        if config.components.object_interface:
            self.tokens = ObjectTokens(config, spec.identity_width, width)
            self.dynamics = Dynamics(config, vlm.get_decoder().norm, width, spec.horizon, len(spec.actions))
            if config.components.routing:
                heads = self.backbone.heads
                self.routers.extend(Router(config.policy, width, heads, spec.identity_width) for _ in range(layers))

    def place(self, device: torch.device, dtype: torch.dtype) -> Self:
        """For inference. The large parts take `dtype`; what touches geometry, state or actions keeps float32."""
        for module in (self.backbone, self.routers, self.expert.blocks):
            for parameter in module.parameters():  # not buffers: rotary angles need float32
                parameter.data = parameter.data.to(device, dtype)
        return self.to(device).requires_grad_(False).eval()

    def addresses(self, identity: Tensor, valid: Tensor) -> list[Tensor]:
        """Each layer's projection of the identities, which holds for a whole episode."""
        identity = torch.where(valid[..., None], identity, 0)
        return [cast(Router, router).address(identity) for router in self.routers]

    def context(self, prefix: Prefix, addresses: list[Tensor], seen: Observation) -> tuple[Context, Block | None]:
        """C_t = f_psi(x, I_t, s_t, O_t)."""
        tokens = self.state_token(fourier(seen.state, STATE_OCTAVES))[:, None]
        valid = torch.ones_like(seen.state[:, :1], dtype=torch.bool)
        block = None
        if self.tokens is not None and seen.objects is not None:
            block = self.tokens(seen.objects.cleaned())
            tokens, valid = torch.cat([tokens, block.tokens], dim=1), torch.cat([valid, block.valid], dim=1)

        def bias(layer: int, normed: Tensor) -> Tensor:
            return self.routers[layer](normed, addresses[layer])

        return self.backbone(prefix, seen.images, tokens, valid, bias if addresses else None), block

    def uncached_context(self, instruction: Instruction, seen: Observation) -> tuple[Context, Block | None]:
        addresses = self.addresses(seen.objects.identity, seen.objects.valid) if seen.objects else []
        return self.context(self.backbone.prefill(instruction), addresses, seen)

    def forward(self, batch: Batch, flow: Flow, demonstrated: bool = False) -> dict[str, Tensor]:
        """Stage 2's losses. While `demonstrated`, the demonstrated actions condition the dynamics module."""
        context, block = self.uncached_context(batch.instruction, batch.observation)
        actions = batch.padded_actions()
        losses = {"action": self.expert.loss(context, actions, batch.in_episode, flow)}
        if block is not None and self.dynamics is not None:
            start, valid = batch.instruction.ids.shape[1] + self.backbone.block_start, block.valid[:, : self.slots]
            hidden = context.layers[-1, :, start : start + self.slots]
            losses |= self.dynamics(hidden, valid, batch.targets, actions, batch.in_episode, demonstrated)
            if block.importance is not None:
                losses["gate"] = gate_loss(block.importance, valid)
        return losses
