"""One call of a policy, from pixels to normalised actions: tensors alone, static shapes, no waiting for the host.

Every tensor has the batch first, with a row for each episode.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from objdream.core.nn.speed import CudaGraph, beside
from objdream.encoder.model import ObjectState, Queries
from objdream.encoder.perception import History, Perception
from objdream.vla.backbone import Context, Prefix
from objdream.vla.model import ObjDream
from objdream.vla.tokens import Objects
from objdream.vla.vlm import Instruction


class Request(NamedTuple):
    views: Tensor  # uint8 [B, V, S, S, 3], at the VLM's size
    external: Tensor | None  # uint8 [B, S, S, 3], at the encoder's
    state: Tensor  # [B, state width], normalised
    noise: Tensor  # [B, H, A]
    given: Tensor  # [B, H, A], normalised
    committed: Tensor  # bool [B, H]


class Memory(NamedTuple):
    """What an episode's first frame settles, and its history since."""

    identity: Tensor
    addresses: Tensor | None
    history: History


class Episode(NamedTuple):
    text: Instruction | Prefix
    queries: Queries | None  # None, as the memory is, without the object interface
    memory: Memory | None


class Seen(NamedTuple):
    """What a call made of the objects."""

    state: ObjectState
    mask_logits: Tensor  # [B, N, M, M]
    importance: Tensor | None  # [B, N], and None without the relation token


class Reply(NamedTuple):
    actions: Tensor  # [B, H, A], normalised
    memory: Memory | None
    seen: Seen | None
    done_logit: Tensor | None  # [B], and None for a policy that does not say


class Call:
    """A back end replaces some of the steps, and the logic between them stays."""

    def __init__(self, model: ObjDream, perception: Perception | None, device: torch.device) -> None:
        self.perception, self.device = perception, device
        self.prefill: Callable[[Instruction], Instruction | Prefix] = model.backbone.prefill
        self.encode: Callable[..., Sequence[Tensor]] | None = perception.step if perception else None
        self.address: Callable[[Tensor, Tensor], Tensor | None] = model.addresses
        self.see: Callable[[Tensor], Any] = model.backbone.see
        self.contextualise: Callable[..., tuple[Context, Tensor | None]] = model.context
        self.denoise: Callable[..., Tensor] = model.expert
        self.judge: Callable[[Context], Tensor | None] = model.done_logit
        self.run: Callable[[Request, Episode, bool], Reply] = self.forward
        self.replaced: set[str] = set()
        """The graphs that a back end runs."""

    def replay(self) -> None:
        """As one CUDA graph, or, around a back end, as one for each step that is left."""
        if "backbone" not in self.replaced:
            self.prefill = CudaGraph(self.prefill, self.device)
        if not self.replaced:
            self.run = CudaGraph(self.forward, self.device)
        elif "backbone" not in self.replaced:
            self.see, self.contextualise = (CudaGraph(step, self.device) for step in (self.see, self.contextualise))

    @cached_property
    def empty_memory(self) -> Memory | None:
        if self.perception is None:
            return None
        shape = 1, self.perception.config.slots, self.perception.encoder.identity_width
        identity = torch.zeros(shape, device=self.device)
        addresses = self.address(identity, torch.zeros(shape[:2], dtype=torch.bool, device=self.device))
        return Memory(identity, addresses, self.perception.empty_history(1))

    def forward(self, request: Request, episode: Episode, starting: bool) -> Reply:
        """`starting` says whether this is the first frame of any of the episodes."""
        request = tree_map_only(Tensor, lambda each: each.to(self.device), request)
        perceived, sight = beside(
            lambda: self._perceive(request.external, episode, starting),
            lambda: self.see(request.views.movedim(-1, 2) / 255),
            self.device,
        )
        objects, memory, mask_logits = perceived
        addresses = memory.addresses if memory else None
        context, importance = self.contextualise(episode.text, sight, request.state, objects, addresses)
        actions = self.denoise(*context, request.noise, request.given, request.committed)
        done_logit = self.judge(context)
        if objects is None or mask_logits is None:
            return Reply(actions, None, None, done_logit)
        return Reply(actions, memory, Seen(objects.state, mask_logits, importance), done_logit)

    def _perceive(
        self, pixels: Tensor | None, episode: Episode, starting: bool
    ) -> tuple[Objects | None, Memory | None, Tensor | None]:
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
            Objects(identity, state, queries.valid),
            Memory(identity, addresses, History(slots, present)),
            mask_logits,
        )
