"""A literal transcription of the paper's equations onto unchanged ("stock") transformers modules.

This reference is slow, and takes one sample at a time. It shares its weights with ObjDream's optimised network, and the
tests compare the two. The benchmarks use it as their baseline, because it runs as research code does: it caches only
what the paper says is cached, and it uses no padding. Variables are named after the paper's symbols.
"""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, Qwen2VLImageProcessor, Sam2VideoModel
from transformers.modeling_layers import GradientCheckpointingLayer

from objdream.core.config.schema import ROBOT_SLOTS, Config
from objdream.core.models.images import imagenet_normalise, resize
from objdream.core.models.layers import fourier
from objdream.core.models.pretrained import load_model
from objdream.core.runtime.compilation import compile_submodules
from objdream.encoder.model import ObjectState, Queries
from objdream.encoder.targets import Targets
from objdream.vla import Policy
from objdream.vla.model.backbones.pretrained import TokenizedInstruction
from objdream.vla.model.expert import QUADRATIC_ERROR, TIME_OCTAVES, FlowNoise
from objdream.vla.model.importance import SUM_WEIGHT, handled_objects
from objdream.vla.model.network import STATE_OCTAVES, UNFINISHED_LOGIT, PolicyBatch
from objdream.vla.model.tokens import PROSPECTIVE_TOKENS, ObjectInputs
from objdream.vla.spec.policy_spec import PolicySpec


def routed_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    """Computes attention with the logits s = q.k / sqrt(d_k) + eta * b + M (Eq. 9), for every token and head."""
    key = key.repeat_interleave(module.num_key_value_groups, dim=1)
    value = value.repeat_interleave(module.num_key_value_groups, dim=1)
    scores = query @ key.transpose(2, 3) / math.sqrt(query.shape[-1]) + module.routing_and_mask
    return (scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value).transpose(1, 2), None


AttentionInterface.register("routed", routed_attention)


class Reference:
    """The policy's network and its losses, computed literally with the weights of an `ObjDream` model."""

    def __init__(self, config: Config, spec: PolicySpec, model: Any, vlm: Any) -> None:
        """Takes the `ObjDream` network `model`, and the stock `vlm` around which that was built."""
        self.config = config
        self.spec = spec
        self.model = model
        self.vlm = vlm
        self.text = vlm.get_decoder()
        self.is_qwen = vlm.config.model_type == "qwen3_vl"
        if self.is_qwen:
            half = [0.5] * 3
            patch = vlm.config.vision_config.patch_size
            self.processor = Qwen2VLImageProcessor(patch_size=patch, image_mean=half, image_std=half)

    def object_block(self, objects: ObjectInputs, gate_context: Tensor) -> tuple[Tensor, list[bool], dict[int, Tensor]]:
        """Returns the object block X_obj [K, D], which of its tokens are valid, and each valid slot's importance.

        `objects` is a batch of one sample.
        """
        injection = self.model.tokens.injection
        relation = self.model.tokens.relation
        features = self.model.tokens.geometry
        appearance, g, visibility_logit, rank = objects.state
        visibility = visibility_logit.sigmoid() * objects.valid
        e_id = features.non_geometry_scale * objects.identity[0]
        parts = features.non_geometry_scale * appearance, features.slots(g, visibility), visibility[..., None], rank
        e_state = torch.cat(parts, dim=2)[0]
        nu = objects.valid[0].tolist()
        phi = injection.phi_valid(objects.valid[0].long())
        if self.config.components.factorized_injection:
            h = torch.cat([injection.p_id(e_id), injection.p_obj(torch.cat([injection.p_state(e_state), phi], 1))], 1)
        else:
            h = injection.p_joint(torch.cat([e_id, e_state, phi], 1))
        if not self.config.components.relation:
            return h, nu, {}

        valid = [i for i, is_valid in enumerate(nu) if is_valid]
        differences = features.pairs(g, visibility)[0]
        delta_g = [relation.pair(differences[i, j]) for i in valid for j in valid if i != j]
        pooled_pairs = torch.stack(delta_g).mean(0) if delta_g else h.new_zeros(self.config.policy.object_width)
        h_rel = relation.phi_rel(torch.cat([h[valid].mean(0), pooled_pairs]))
        shared = F.layer_norm(torch.cat([gate_context, h_rel[None]]), h_rel.shape).flatten()
        read = torch.cat([h, shared.expand(len(h), -1)], 1) if self.config.policy.contextual_gate else h
        gates = {i: relation.gate(read[i])[0].sigmoid() for i in valid}
        top = sorted(valid, key=lambda i: -gates[i].item())[:PROSPECTIVE_TOKENS]
        h_pro = [gates[i] * relation.phi_pro(torch.cat([h[i], h_rel])) for i in top]
        spare = PROSPECTIVE_TOKENS - len(top)
        tokens = torch.stack([*h, h_rel, *h_pro, *[torch.zeros_like(h_rel)] * spare])
        return tokens, [*nu, True, *[True] * len(top), *[False] * spare], gates

    def context(
        self,
        ids: list[int],
        images: Tensor,
        state: Tensor,
        objects: ObjectInputs | None,
        features: Tensor | None = None,
    ) -> dict[str, Any]:
        """Computes the context C_t of one sample.

        The result has `layers` (each layer's output [S, D]), `keys` (bool [S], false at invalid slots), `o` (the object
        tokens' final hidden states) and `gates` (each valid slot's importance).
        """
        inserted = self.model.state_token(fourier(state, STATE_OCTAVES))[None]
        valid = []
        gates = {}
        if objects is not None:
            words = self.text.embed_tokens.weight[ids].detach().mean(0, keepdim=True)
            block, valid, gates = self.object_block(objects, torch.cat([words.to(inserted), inserted]))
            inserted = torch.cat([inserted, block])
        ids = torch.tensor([ids], device=images.device)
        valid = torch.tensor([[True, *valid]], device=images.device)
        features = None if features is None else features[None]
        instruction = TokenizedInstruction(ids, torch.ones_like(ids, dtype=torch.bool))
        layers, keys, o = self.hidden_states(instruction, images[None], inserted[None], valid, objects, features)
        return {"layers": [layer[0] for layer in layers], "keys": keys[0], "o": o[0], "gates": gates}

    def hidden_states(
        self,
        instruction: TokenizedInstruction,
        images: Tensor,
        inserted: Tensor,
        valid: Tensor,
        objects: ObjectInputs | None,
        features: Tensor | None = None,
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Runs the stock VLM on a batch. Returns each layer's output, the valid keys, and the objects' final states.

        `inserted` [B, 1 + K, D] has the state token and the object block, and `valid` marks those that count. Without
        objects, transformers' attention and mask run unchanged. If `vlm.image_tower` is `sam2`, that tower's tokens are
        inserted in place of word embeddings.
        """
        template = self.spec.template
        ids, real = instruction
        count = inserted.shape[1]
        per_image = self.model.backbone.vision.tokens_per_side**2
        uses_vlm_tower = self.config.vlm.image_tower != "sam2"
        view = template.before_image + [self.vlm.config.image_token_id] * per_image + template.after_image
        views = view * images.shape[1]
        is_image = F.pad(ids.new_tensor(views) == self.vlm.config.image_token_id, (ids.shape[1], 0))
        j = ids.shape[1] + len(views) + 1  # the position of the first object token
        ids = torch.cat([ids, ids.new_tensor(views + [0] * count + template.action_prompt).expand(len(ids), -1)], 1)
        keys = F.pad(real, (0, ids.shape[1] - real.shape[1]), value=True)
        padding = {} if real.all() else {"attention_mask": keys.long()}
        keys[:, j - 1 : j - 1 + count] = valid

        eye = torch.eye(ids.shape[1], dtype=torch.bool, device=ids.device)
        allowed = torch.ones_like(eye).tril()
        allowed[j : j - 1 + count, j : j - 1 + count] = True
        mask = torch.where(allowed & keys[:, None] | eye, 0, -torch.inf)[:, None]

        def insert(_: Any, __: Any, embedded: Tensor) -> Tensor:
            early = embedded[:, : j - 1].clone()
            if not uses_vlm_tower:
                image_tokens = self.model.backbone.encode_images(images, features).tokens
                early[:, is_image] = image_tokens.view(len(ids), -1, early.shape[2])
            return torch.cat([early, inserted.to(embedded), embedded[:, j - 1 + count :]], 1)

        # A layer's output, after DeepStack, is what the next layer or the final norm is given.
        layer_inputs: list[Tensor] = []

        def route(layer: Any, arguments: tuple[Tensor, ...]) -> None:
            bias = mask.expand(-1, self.model.backbone.heads, -1, -1).clone()
            if objects is not None and self.config.components.routing:
                router = self.model.routers[len(layer_inputs)]
                h_bar = layer.input_layernorm(arguments[0])
                b = F.cosine_similarity(router.u(h_bar)[:, :, None], router.a(objects.identity.to(h_bar))[:, None], -1)
                eta = self.config.policy.eta_max * router.gate(h_bar).sigmoid()
                bias[..., j : j + b.shape[2]] += eta.mT[..., None] * (b * objects.valid[:, None])[:, None]
            layer.self_attn.routing_and_mask = bias
            layer_inputs.append(arguments[0])

        with ExitStack() as hooks:
            hooks.enter_context(self.text.embed_tokens.register_forward_hook(insert))
            for layer in self.text.layers:
                hooks.enter_context(layer.register_forward_pre_hook(route))
            hooks.enter_context(self.text.norm.register_forward_pre_hook(lambda _, last: layer_inputs.append(last[0])))
            self.text.config._attn_implementation = "sdpa" if objects is None else "routed"
            model = self.vlm if uses_vlm_tower else self.text
            pixels = self.image_inputs(images, ids) if uses_vlm_tower else {}
            final = model(input_ids=ids, use_cache=False, **padding, **pixels).last_hidden_state
        return layer_inputs[1:], keys, final[:, j : j + self.config.encoder.slots]

    def image_inputs(self, images: Tensor, ids: Tensor) -> dict[str, Tensor]:
        """Returns the stock VLM's arguments for `images` [B, V, 3, H, W] in 0..1. Override this for another family."""
        if not self.is_qwen:
            return {"pixel_values": 2 * images - 1}
        inputs = self.processor(list(images.flatten(0, 1)), do_resize=False, do_rescale=False, return_tensors="pt")
        return {**inputs.to(images.device), "mm_token_type_ids": (ids == self.vlm.config.image_token_id).int()}

    def velocity(self, context: dict[str, Any], noisy: Tensor, tau: Tensor, committed: Tensor) -> Tensor:
        """Returns the flow's velocity v_theta(A_tau, tau; C_t), as [H, A]."""
        expert = self.model.expert
        x = (expert.action_in(torch.cat([noisy, committed[:, None].float()], 1)) + expert.position).to(expert.dtype)
        time = expert.time_in(fourier(tau[None], TIME_OCTAVES)).to(expert.dtype)
        attention_mask = F.pad(context["keys"], (0, len(x)), value=True)
        for block, layer in zip(expert.blocks, context["layers"], strict=True):
            x = self.expert_block(block, x, time, layer, attention_mask)
        output = expert.action_out(x.float())
        return (output - noisy) / (1 - tau) if self.config.policy.prediction == "action" else output

    @staticmethod
    def expert_block(block: Any, x: Tensor, time: Tensor, layer: Tensor, attention_mask: Tensor) -> Tensor:
        """Runs one block of the action expert on the action tokens `x`, with one VLM `layer` as its context."""
        scale, shift = block.modulation(time).chunk(2)
        q, k, v = block.query_key_value(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift).chunk(3, dim=1)
        context_k, context_v = block.context_key_value(F.layer_norm(layer, layer.shape[-1:])).chunk(2, dim=1)
        q, k, v = (
            tensor.unflatten(1, (block.heads, -1)).transpose(0, 1)
            for tensor in (q, torch.cat([context_k, k]), torch.cat([context_v, v]))
        )
        weights = (q @ k.transpose(1, 2) / math.sqrt(q.shape[-1])).masked_fill(~attention_mask, -torch.inf).softmax(-1)
        x = x + block.out((weights @ v).transpose(0, 1).flatten(1))
        return x + block.mlp(F.layer_norm(x, x.shape[-1:]))

    def actions(self, context: dict[str, Any], noise: Tensor) -> Tensor:
        """Integrates the flow from `noise` [H, A] to normalised actions, in Euler steps."""
        steps = self.config.policy.flow_steps
        actions = self.config.policy.noise_scale * noise
        committed = torch.zeros(len(noise), dtype=torch.bool, device=noise.device)
        for step in range(steps):
            actions = actions + self.velocity(context, actions, noise.new_tensor(step / steps), committed) / steps
        return actions

    def gate_loss(self, gates: dict[int, Tensor], targets: Targets, valid: Tensor) -> Tensor:
        """Returns L_gate for a batch of one sample."""
        excess = (sum(gates.values()) - min(PROSPECTIVE_TOKENS, len(gates))) ** 2
        if not self.config.policy.contextual_gate:
            return excess
        targets = targets._replace(labelled=targets.labelled & valid)
        handled = handled_objects(targets)[0].float()
        known = [i for i in range(len(handled)) if targets.labelled[0, 0, i]]
        return SUM_WEIGHT * excess + sum(F.binary_cross_entropy(gates[i], handled[i]) / len(known) for i in known)

    def losses(self, batch: PolicyBatch, flow: FlowNoise, demonstrated: bool) -> dict[str, Tensor]:
        """Returns the terms of stage 2's loss. A term is the mean over all the items in the batch that it covers."""
        terms: dict[str, list[Tensor]] = {name: [] for name in ("action", "done", "proposal", "gate")}
        current = []
        future = []
        for n, (images, state) in enumerate(zip(batch.observation.images, batch.observation.state, strict=True)):
            objects = sample_of(batch.observation.objects, n)
            features = None if batch.observation.features is None else batch.observation.features[n]
            ids = batch.instruction.ids[n, batch.instruction.mask[n]].tolist()
            context = self.context(ids, images, state, objects, features)
            real = batch.action_mask[n]
            a_star = torch.where(real[:, None], batch.actions[n], batch.actions[n, real][-1])
            for z, tau, committed in zip(flow.noise[n], flow.time[n], flow.committed[n], strict=True):
                a_tau = torch.where(committed[:, None], a_star, (1 - tau) * z + tau * a_star)
                error = self.velocity(context, a_tau, tau, committed) - (a_star - z)
                error = error[real & ~committed].flatten()
                if self.config.policy.prediction == "action":
                    size = (1 - tau) * error.abs()
                    small = size**2 / (2 * QUADRATIC_ERROR)
                    terms["action"].append(torch.where(size < QUADRATIC_ERROR, small, size - QUADRATIC_ERROR / 2))
                else:
                    terms["action"].append(error**2)
            if self.model.done_head:
                last = context["layers"][-1][-1].float()
                p_done = (self.model.done_head(F.layer_norm(last, last.shape)) + UNFINISHED_LOGIT).sigmoid()
                terms["done"].append(-(p_done if batch.done[n] else 1 - p_done).log())
            if objects is None:
                continue

            o = context["o"]
            valid = objects.valid[0]
            dynamics = self.model.dynamics
            current.append(dynamics.d_cur(o[None]))
            if context["gates"]:
                targets = Targets(*(part[n : n + 1] for part in batch.targets))
                terms["gate"].append(self.gate_loss(context["gates"], targets, valid)[None])
            if self.config.components.dynamics:
                f = dynamics.future
                a_tilde = f.proposal_head(o[valid].detach().mean(0)).view_as(a_star)
                terms["proposal"].append((a_tilde - a_star)[real].flatten() ** 2)
                condition = a_star if demonstrated else a_tilde.detach()
                e_a = sum(f.p_a(torch.cat([a, p])) for a, p in zip(condition, f.p_h, strict=True)) / len(condition)
                beta = f.p_beta(o.detach()).sigmoid()
                future.append(f.d_fut((o + self.config.policy.gamma * beta * e_a)[None]))

        losses = {name: torch.cat(values).mean() for name, values in terms.items() if values}
        for name, predictions, steps in ("current", current, slice(0, 1)), ("future", future, slice(1, None)):
            if predictions:
                masks, geometry, labelled = (part[:, steps] for part in batch.targets)
                labelled = labelled & batch.observation.objects.valid[:, None]
                if name == "future":
                    labelled[..., -ROBOT_SLOTS:] = False
                stacked = type(predictions[0])(*map(torch.cat, zip(*predictions, strict=True)))
                losses[name] = stacked.loss(Targets(masks, geometry, labelled), self.config.stage2.geometry_weight)
        return losses


def sample_of(objects: ObjectInputs | None, n: int) -> ObjectInputs | None:
    """Returns sample `n` of a batch of objects, as a batch of one."""
    if objects is None:
        return None
    state = ObjectState(*(part[n : n + 1] for part in objects.state))
    return ObjectInputs(objects.identity[n : n + 1], state, objects.valid[n : n + 1])


class StockHiera(torch.nn.Module):
    """SAM2's image backbone as transformers runs it, with the interface of ObjDream's `Hiera`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        hiera = load_model(Sam2VideoModel, config.encoder.backbone).vision_encoder.backbone
        self.hiera = hiera
        # Stages that the encoder does not read would only slow the baseline.
        hiera.blocks = hiera.blocks[: hiera.stage_ends[config.encoder.backbone_stages - 1] + 1]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.hiera(imagenet_normalise(images).to(self.hiera.dtype)).intermediate_hidden_states


class ReferencePolicy:
    """A policy without caches. Every call encodes the whole window of frames, runs the VLM and integrates the flow."""

    def __init__(self, policy: Policy, vlm: Any) -> None:
        self.policy = policy
        self.reference = Reference(policy.config, policy.spec, policy.model, vlm.to(policy.device))
        vlm.get_decoder().norm.to(policy.dtype)
        self.hiera = StockHiera(policy.config).to(policy.device, policy.dtype)

    def compile(self) -> None:
        """Compiles the parts that torch.compile can handle: the stock layers, SAM2 and the expert's blocks."""
        compile_submodules(self.reference.vlm, GradientCheckpointingLayer)
        compile_submodules(self.hiera, StockHiera)
        self.reference.expert_block = torch.compile(self.reference.expert_block, dynamic=False)

    def start(self, instruction: str, phrases: list[str]) -> None:
        """Begins an episode with this instruction and these object phrases."""
        policy = self.policy
        self.ids = policy.tokenizer([instruction]).ids[0].tolist()
        queries = policy.perception.embedder.queries([policy.spec.phrases.with_grippers(phrases)])
        self.queries = Queries(*(part.to(policy.device) for part in queries))
        self.window: list[Tensor] = []
        self.states: list[np.ndarray] = []

    @torch.inference_mode()
    def act(self, images: dict[str, np.ndarray], state: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Returns an action chunk [H, A] for one observation, starting the flow from `noise`."""
        policy = self.policy
        spec = policy.spec
        perception = policy.perception
        pictures = {camera: torch.tensor(images[camera], device=policy.device)[None] for camera in spec.cameras}
        image = resize(pictures[spec.external_camera], policy.config.encoder.image_size) / 255
        self.window = [*self.window, image][-policy.config.encoder.window :]

        stages = self.hiera(torch.cat(self.window))
        queries = Queries(*(part.expand(len(self.window), *part.shape[1:]) for part in self.queries))
        frames = perception.encoder.spatial([stage.float() for stage in stages], queries)
        present = torch.ones(1, len(self.window), dtype=torch.bool, device=policy.device)
        e_state = perception.encoder.newest(frames.slots[None], present)
        if len(self.window) == 1:
            d = perception.predicted_reference(image, frames.mask_logits, e_state, self.queries.valid)
            self.e_id = perception.encoder.identity(self.queries, d)

        views = torch.cat([resize(picture, policy.config.vlm.image_size) for picture in pictures.values()]) / 255
        self.states = [*self.states[-1:], state]
        s_t = torch.tensor(spec.model_state(state, self.states[0]), device=policy.device)
        context = self.reference.context(self.ids, views, s_t, ObjectInputs(self.e_id, e_state, self.queries.valid))
        actions = self.reference.actions(context, torch.tensor(noise, dtype=torch.float32, device=policy.device))
        return spec.actions.restore(actions.cpu().numpy())
