"""One call of a policy, from pixels to normalised actions: tensors alone, static shapes, no waiting for the host.

Every tensor has the batch first, with a row for each episode.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from objdream.core.runtime.compilation import CudaGraph, run_on_side_stream
from objdream.encoder.model import ObjectState, Queries
from objdream.encoder.perception import History, Perception
from objdream.vla.model.backbones.pretrained import TokenizedInstruction
from objdream.vla.model.backbones.routed import Context, Prefix
from objdream.vla.model.network import ObjDream
from objdream.vla.model.tokens import ObjectInputs


class StepInputs(NamedTuple):
    views: Tensor  # uint8 [B, V, S, S, 3], at the VLM's size
    external: Tensor | None  # uint8 [B, S, S, 3], at the encoder's
    state: Tensor  # [B, state width], normalised
    noise: Tensor  # [B, H, A]
    given: Tensor  # [B, H, A], normalised
    committed: Tensor  # bool [B, H]


class RolloutMemory(NamedTuple):
    """What an episode's first frame settles, and its history since."""

    identity: Tensor
    addresses: Tensor | None
    history: History


class EpisodeInputs(NamedTuple):
    text: TokenizedInstruction | Prefix
    queries: Queries | None  # None, as the memory is, without the object interface
    memory: RolloutMemory | None


class ObjectOutputs(NamedTuple):
    """What a call made of the objects."""

    state: ObjectState
    mask_logits: Tensor  # [B, N, M, M]
    importance: Tensor | None  # [B, N], and None without the relation token


class StepOutputs(NamedTuple):
    actions: Tensor  # [B, H, A], normalised
    memory: RolloutMemory | None
    seen: ObjectOutputs | None
    done_logit: Tensor | None  # [B], and None for a policy that does not say


class InferenceRunner:
    """A back end replaces some of the steps, and the logic between them stays."""

    def __init__(self, model: ObjDream, perception: Perception | None, device: torch.device) -> None:
        self.perception, self.device = perception, device
        self.prefill: Callable[[TokenizedInstruction], TokenizedInstruction | Prefix] = model.backbone.prefill
        self.encode: Callable[..., Sequence[Tensor]] | None = perception.step if perception else None
        self.address: Callable[[Tensor, Tensor], Tensor | None] = model.addresses
        self.encode_images: Callable[[Tensor], Any] = model.backbone.encode_images
        self.contextualise: Callable[..., tuple[Context, Tensor | None]] = model.context
        self.denoise: Callable[..., Tensor] = model.expert
        self.judge: Callable[[Context], Tensor | None] = model.done_logit
        self.run: Callable[[StepInputs, EpisodeInputs, bool], StepOutputs] = self.forward
        self.replaced: set[str] = set()
        """The graphs that a back end runs."""

    def replay(self) -> None:
        """As one CUDA graph, or, around a back end, as one for each step that is left."""
        if "backbone" not in self.replaced:
            self.prefill = CudaGraph(self.prefill, self.device)
        if not self.replaced:
            self.run = CudaGraph(self.forward, self.device)
        elif "backbone" not in self.replaced:
            self.encode_images, self.contextualise = (
                CudaGraph(step, self.device) for step in (self.encode_images, self.contextualise)
            )

    @cached_property
    def empty_memory(self) -> RolloutMemory | None:
        if self.perception is None:
            return None
        shape = 1, self.perception.config.slots, self.perception.encoder.identity_width
        identity = torch.zeros(shape, device=self.device)
        addresses = self.address(identity, torch.zeros(shape[:2], dtype=torch.bool, device=self.device))
        return RolloutMemory(identity, addresses, self.perception.empty_history(1))

    def forward(self, request: StepInputs, episode: EpisodeInputs, starting: bool) -> StepOutputs:
        """`starting` says whether this is the first frame of any of the episodes."""
        request = tree_map_only(Tensor, lambda each: each.to(self.device), request)
        perceived, vision_features = run_on_side_stream(
            lambda: self._perceive(request.external, episode, starting),
            lambda: self.encode_images(request.views.movedim(-1, 2) / 255),
            self.device,
        )
        objects, memory, mask_logits = perceived
        addresses = memory.addresses if memory else None
        context, importance = self.contextualise(episode.text, vision_features, request.state, objects, addresses)
        actions = self.denoise(*context, request.noise, request.given, request.committed)
        done_logit = self.judge(context)
        if objects is None or mask_logits is None:
            return StepOutputs(actions, None, None, done_logit)
        return StepOutputs(actions, memory, ObjectOutputs(objects.state, mask_logits, importance), done_logit)

    def _perceive(
        self, pixels: Tensor | None, episode: EpisodeInputs, starting: bool
    ) -> tuple[ObjectInputs | None, RolloutMemory | None, Tensor | None]:
        perception, (_, queries, memory) = self.perception, episode
        if perception is None or self.encode is None or pixels is None or queries is None or memory is None:
            return None, None, None
        image, (identity, addresses, history) = pixels.movedim(-1, 1) / 255, memory
        *parts, mask_logits, slots, present = self.encode(image, *queries, *history)
        state = ObjectState(*parts)
        if starting:
            reference = perception.predicted_reference(image, mask_logits, state, queries.valid)
            begun = history.present[:, -1, None, None]
            identity = torch.where(begun, identity, perception.encoder.identity(queries, reference))
            addresses = self.address(identity, queries.valid)
        return (
            ObjectInputs(identity, state, queries.valid),
            RolloutMemory(identity, addresses, History(slots, present)),
            mask_logits,
        )
