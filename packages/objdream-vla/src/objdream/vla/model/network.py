"""The policy's network, and its training objective (Sec. 3.4)."""

from typing import Any, NamedTuple, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from objdream.core.config.schema import Config
from objdream.core.models.layers import fourier, fourier_width, masked_mean, mlp
from objdream.encoder.targets import Targets
from objdream.vla.model.backbones.layers import FusedProjections, Qwen3VisionLayer, SmolVisionLayer, TextLayer
from objdream.vla.model.backbones.pretrained import TokenizedInstruction
from objdream.vla.model.backbones.routed import Backbone, Context, Prefix, VisionFeatures
from objdream.vla.model.backbones.vision import Sam2Vision
from objdream.vla.model.dynamics import Dynamics, split_targets
from objdream.vla.model.expert import ActionExpert, ExpertBlock, FlowNoise
from objdream.vla.model.importance import gate_loss
from objdream.vla.model.routing import Router
from objdream.vla.model.tokens import ObjectInputs, ObjectTokens, block_length
from objdream.vla.spec.policy_spec import PolicySpec

STATE_OCTAVES = 2
UNFINISHED_LOGIT = -3.0  # where the done head starts, since few frames are finished
VLM_LAYERS = TextLayer, Qwen3VisionLayer, SmolVisionLayer
REPEATED = *VLM_LAYERS, ExpertBlock, ObjectTokens  # the parts that are compiled


class Observation(NamedTuple):
    images: Tensor  # [B, views, 3, S, S] in 0..1
    state: Tensor  # [B, state width], normalised
    objects: ObjectInputs | None  # None without the object interface
    features: Tensor | None = None  # [B, views, P, C]: a frozen image tower's cached output, used in place of `images`


class PolicyBatch(NamedTuple):
    instruction: TokenizedInstruction
    observation: Observation
    actions: Tensor  # [B, H, A], normalised
    action_mask: Tensor  # bool [B, H]: false past the episode's end
    targets: Targets | None  # [B, 1 + future steps, N, ...]
    done: Tensor  # bool [B]: whether the task is finished

    def counts(self, flow: FlowNoise) -> dict[str, Tensor]:
        """How many things each of `ObjDream`'s losses is the mean of."""
        counts = {
            "action": flow.counted(self.action_mask),
            "proposal": self.action_mask,
            "gate": self.action_mask[:, 0],
        }
        counts["done"] = torch.ones_like(self.done)
        if self.targets and self.observation.objects:
            now, later = split_targets(self.targets, self.observation.objects.valid)
            counts |= {"current": now.labelled, "future": later.labelled}
        return {name: each.sum() for name, each in counts.items()}

    def padded_actions(self) -> Tensor:
        """With the last real action repeated. Hiding the padding from attention would tell when the episode ends."""
        source = (self.action_mask.long().cumsum(1) - 1)[..., None]
        return self.actions.gather(1, source.expand_as(self.actions))


class ObjDream(nn.Module):
    def __init__(self, config: Config, spec: PolicySpec, vlm: Any) -> None:
        """`vlm` is the stock transformers model, whose weights this takes over."""
        super().__init__()
        self.slots = config.encoder.slots
        self.supervises_gate = config.policy.contextual_gate
        self.backbone = Backbone(vlm, spec.template, config, len(spec.cameras), block_length(config))
        width, layers = self.backbone.width, len(self.backbone.layers)
        self.state_token = mlp(fourier_width(spec.model_state_width, STATE_OCTAVES), config.policy.object_width, width)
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
        self.done_head = mlp(width, config.policy.object_width, 1) if config.policy.predicts_done else None

    def freeze(self, device: torch.device, dtype: torch.dtype, expert: bool = True) -> Self:
        """For inference. The large parts take `dtype`; what touches geometry, state or actions keeps float32."""
        self.dynamics = None
        if isinstance(self.backbone.vision, Sam2Vision):
            self.backbone.vision.load_frozen(dtype)
        for module in (self.backbone, self.routers, *[self.expert.blocks] * expert):
            for parameter in module.parameters():  # not buffers: rotary angles need float32
                parameter.data = parameter.data.to(device, dtype)
        self.to(device).requires_grad_(False).eval()
        for parts in [module for module in self.backbone.modules() if isinstance(module, FusedProjections)]:
            parts.fuse()
        if expert:
            self.expert.freeze()
        return self

    def addresses(self, identity: Tensor, valid: Tensor) -> Tensor | None:
        """Each layer's projection of the identities [B, L, N, routing width], which holds for a whole episode."""
        if not self.routers:
            return None
        identity = torch.where(valid[..., None], identity, 0)
        return torch.stack([router.address(identity) for router in self._routers()], dim=1)

    def context(
        self,
        text: TokenizedInstruction | Prefix,
        vision_features: VisionFeatures,
        state: Tensor,
        objects: ObjectInputs | None,
        addresses: Tensor | None,
        watched: list[Tensor] | None = None,
    ) -> tuple[Context, Tensor | None]:
        """Eq. 1: C_t = f_psi(x, I_t, s_t, O_t), and the slots' importance [B, N]. `watched` is as in `Route`."""
        tokens = self.state_token(fourier(state, STATE_OCTAVES))[:, None]
        valid, importance = torch.ones_like(state[:, :1], dtype=torch.bool), None
        if self.tokens is not None and objects is not None:
            situation = torch.cat([self.backbone.summary(text)[:, None].to(tokens), tokens], dim=1)
            block, in_block, importance = self.tokens(objects, situation)
            tokens, valid = torch.cat([tokens, block], dim=1), torch.cat([valid, in_block], dim=1)
        routes = [] if addresses is None else list(zip(self._routers(), addresses.unbind(1), strict=True))
        return self.backbone(text, vision_features, tokens, valid, routes, watched), importance

    def uncached_context(self, instruction: TokenizedInstruction, seen: Observation) -> tuple[Context, Tensor | None]:
        addresses = self.addresses(seen.objects.identity, seen.objects.valid) if seen.objects else None
        vision_features = self.backbone.encode_images(seen.images, seen.features)
        return self.context(instruction, vision_features, seen.state, seen.objects, addresses)

    def object_states(self, context: Context) -> Tensor:
        """The last layer's output [B, N, D] at the base object tokens."""
        start = self.backbone.block_start - self.backbone.offsets.shape[1]  # from the end
        return context.layers[-1, :, start:][:, : self.slots]

    def done_logit(self, context: Context) -> Tensor | None:
        """Returns [B]: whether the task is finished, from the last layer's output at the end of the action prompt."""
        if self.done_head is None:
            return None
        last = context.layers[-1, :, -1].float()
        return self.done_head(F.layer_norm(last, last.shape[-1:]))[:, 0].float() + UNFINISHED_LOGIT

    def action_error(self, batch: PolicyBatch, flow: FlowNoise) -> Tensor:
        """Returns the mean absolute error of the actions that inference gives from the first noise draw."""
        context, _ = self.uncached_context(batch.instruction, batch.observation)
        noise = flow.noise[:, 0]
        actions = self.expert(*context, noise, noise, torch.zeros_like(batch.action_mask))
        return masked_mean((actions - batch.actions).abs(), batch.action_mask[..., None])

    def _routers(self) -> list[Router]:
        return cast(list[Router], list(self.routers))

    def forward(self, batch: PolicyBatch, flow: FlowNoise, demonstrated: bool = False) -> dict[str, Tensor]:
        """Eq. 13, by term. While `demonstrated`, the demonstrated actions condition the dynamics module."""
        context, importance = self.uncached_context(batch.instruction, batch.observation)
        actions = batch.padded_actions()
        losses = {"action": self.expert.loss(context, actions, batch.action_mask, flow)}
        if (done := self.done_logit(context)) is not None:
            losses["done"] = F.binary_cross_entropy_with_logits(done, batch.done.float())
        if (objects := batch.observation.objects) is not None and self.dynamics is not None:
            hidden, valid = self.object_states(context), objects.valid
            losses |= self.dynamics(hidden, valid, batch.targets, actions, batch.action_mask, demonstrated)
            if importance is not None:
                losses["gate"] = gate_loss(importance, valid, batch.targets if self.supervises_gate else None)
        return losses
