"""The policy's network, and its training objective (Sec. 3.4).

Axes: B batch, N slots, L the VLM's layers, D the VLM's width, H action horizon, A action width.
"""

from typing import Any, NamedTuple, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from objdream.core.config.schema import Config
from objdream.core.models.layers import fourier, fourier_width, masked_mean, mlp
from objdream.encoder.targets import Targets
from objdream.vla.model.backbones.base import VisionLayer
from objdream.vla.model.backbones.layers import FusedProjections, TextLayer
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
UNFINISHED_LOGIT = -3.0  # the done head's initial logit, which is low because few frames show a finished task
VLM_LAYERS = TextLayer, VisionLayer
COMPILED_MODULES = *VLM_LAYERS, ExpertBlock, ObjectTokens  # the classes of the modules that are compiled


class Observation(NamedTuple):
    """A batch of the network's inputs for one moment, apart from the instruction."""

    images: Tensor  # [B, views, 3, S, S] in 0..1
    state: Tensor  # [B, state width], normalised
    objects: ObjectInputs | None  # None without the object interface
    features: Tensor | None = None  # [B, views, P, C]: a frozen image tower's cached output, used in place of `images`


class PolicyBatch(NamedTuple):
    """A batch of training samples: the network's inputs, and the targets of its losses."""

    instruction: TokenizedInstruction
    observation: Observation
    actions: Tensor  # [B, H, A], normalised
    action_mask: Tensor  # bool [B, H]: false past the episode's end
    targets: Targets | None  # [B, 1 + future steps, N, ...]: the objects' annotated states
    done: Tensor  # bool [B]: whether the task is finished

    def counts(self, flow: FlowNoise) -> dict[str, Tensor]:
        """Returns the number of items over which each of `ObjDream`'s losses is averaged in this batch."""
        masks = {
            "action": flow.loss_mask(self.action_mask),
            "proposal": self.action_mask,
            "gate": self.action_mask[:, 0],
            "done": torch.ones_like(self.done),
        }
        if self.targets and self.observation.objects:
            now, later = split_targets(self.targets, self.observation.objects.valid)
            masks |= {"current": now.labelled, "future": later.labelled}
        return {name: mask.sum() for name, mask in masks.items()}

    def padded_actions(self) -> Tensor:
        """Returns the actions, with the last real action repeated past the episode's end.

        Masking the padding in attention instead would reveal to the policy when the episode ends.
        """
        source = (self.action_mask.long().cumsum(1) - 1)[..., None]
        return self.actions.gather(1, source.expand_as(self.actions))


class ObjDream(nn.Module):
    """The policy's network: the VLM, the object tokens and routing, the action expert and the auxiliary heads.

    The object encoder is not part of it. `forward` returns the training losses. Inference calls `context` and then
    `expert`.
    """

    def __init__(self, config: Config, spec: PolicySpec, vlm: Any) -> None:
        """Builds the network around `vlm`, a transformers model whose weights it shares and does not copy."""
        super().__init__()
        self.slots = config.encoder.slots
        self.supervises_gate = config.policy.contextual_gate
        self.backbone = Backbone(vlm, spec.template, config, len(spec.cameras), block_length(config))
        width = self.backbone.width
        layers = len(self.backbone.layers)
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
        """Prepares the network in place for inference on `device`, and drops the dynamics module.

        All weights stop taking gradients, and the VLM's projections are fused, so the VLM cannot be trained again. The
        VLM, the routers and the expert's blocks are converted to `dtype`. Layers that handle geometry, the state or
        actions stay in float32. With `expert=False`, the action expert stays in float32 and precomputes nothing, so
        stage 3 can unfreeze and train it.
        """
        self.dynamics = None
        if isinstance(self.backbone.vision, Sam2Vision):
            self.backbone.vision.load_frozen(dtype)
        large_parts: list[nn.Module] = [self.backbone, self.routers]
        if expert:
            large_parts.append(self.expert.blocks)
        for module in large_parts:
            for parameter in module.parameters():  # not buffers: rotary angles need float32
                parameter.data = parameter.data.to(device, dtype)
        self.to(device).requires_grad_(False).eval()
        for projections in [module for module in self.backbone.modules() if isinstance(module, FusedProjections)]:
            projections.fuse()
        if expert:
            self.expert.freeze()
        return self

    def identity_keys(self, identity: Tensor, valid: Tensor) -> Tensor | None:
        """Returns each layer's routing keys [B, L, N, routing width] for the identities, or None if routing is off.

        The keys stay the same for a whole episode, so a rollout computes them once.
        """
        if not self.routers:
            return None
        identity = torch.where(valid[..., None], identity, 0)
        return torch.stack([router.identity_keys(identity) for router in self._routers()], dim=1)

    def context(
        self,
        text: TokenizedInstruction | Prefix,
        vision_features: VisionFeatures,
        state: Tensor,
        objects: ObjectInputs | None,
        identity_keys: Tensor | None,
        attention_log: list[Tensor] | None = None,
    ) -> tuple[Context, Tensor | None]:
        """Runs the VLM. Returns the context C_t = f_psi(x, I_t, s_t, O_t) (Eq. 1), and the slots' importance [B, N].

        If `attention_log` is given, each routed layer appends to it the last token's attention, as `Route` describes.
        """
        tokens = self.state_token(fourier(state, STATE_OCTAVES))[:, None]
        valid = torch.ones_like(state[:, :1], dtype=torch.bool)
        importance = None
        if self.tokens is not None and objects is not None:
            gate_context = torch.cat([self.backbone.mean_embedding(text)[:, None].to(tokens), tokens], dim=1)
            block, block_valid, importance = self.tokens(objects, gate_context)
            tokens = torch.cat([tokens, block], dim=1)
            valid = torch.cat([valid, block_valid], dim=1)
        routes = [] if identity_keys is None else list(zip(self._routers(), identity_keys.unbind(1), strict=True))
        return self.backbone(text, vision_features, tokens, valid, routes, attention_log), importance

    def uncached_context(
        self, instruction: TokenizedInstruction, observation: Observation
    ) -> tuple[Context, Tensor | None]:
        """Returns what `context` does, but computes everything from the raw inputs, as training must."""
        objects = observation.objects
        identity_keys = self.identity_keys(objects.identity, objects.valid) if objects else None
        vision_features = self.backbone.encode_images(observation.images, observation.features)
        return self.context(instruction, vision_features, observation.state, objects, identity_keys)

    def object_states(self, context: Context) -> Tensor:
        """Returns the last VLM layer's output [B, N, D] at the base object tokens."""
        start = self.backbone.block_start - self.backbone.offsets.shape[1]  # counted from the sequence's end
        return context.layers[-1, :, start:][:, : self.slots]

    def done_logit(self, context: Context) -> Tensor | None:
        """Returns the logit [B] that the task is finished, from the last layer's output at the last token."""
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
        """Returns the unweighted terms of the training loss (Eq. 13), by name.

        If `demonstrated` is true, the dynamics module gets the demonstrated actions in place of those it proposes.
        """
        context, importance = self.uncached_context(batch.instruction, batch.observation)
        actions = batch.padded_actions()
        losses = {"action": self.expert.loss(context, actions, batch.action_mask, flow)}
        done = self.done_logit(context)
        if done is not None:
            losses["done"] = F.binary_cross_entropy_with_logits(done, batch.done.float())
        objects = batch.observation.objects
        if objects is not None and self.dynamics is not None:
            hidden = self.object_states(context)
            valid = objects.valid
            losses |= self.dynamics(hidden, valid, batch.targets, actions, batch.action_mask, demonstrated)
            if importance is not None:
                losses["gate"] = gate_loss(importance, valid, batch.targets if self.supervises_gate else None)
        return losses
