"""The tensors that go into the model and come out of it in one policy call.

Every tensor has the batch axis first, with one row for each episode. Axes: B batch, V camera views, S image side,
H horizon, A action width, N object slots, M mask side.
"""

from typing import NamedTuple

from torch import Tensor

from objdream.encoder.model import ObjectState, Queries
from objdream.encoder.perception import History
from objdream.vla.model.backbones.pretrained import TokenizedInstruction
from objdream.vla.model.backbones.routed import Prefix


class StepInputs(NamedTuple):
    """The model inputs that are new in every call."""

    views: Tensor  # uint8 [B, V, S, S, 3]: all cameras, at the VLM's image size
    external_view: Tensor | None  # uint8 [B, S, S, 3]: the external camera, at the object encoder's image size
    state: Tensor  # [B, state width], normalised
    noise: Tensor  # [B, H, A]: the starting point of flow matching
    committed_actions: Tensor  # [B, H, A], normalised: the actions that the chunk must begin with
    committed_mask: Tensor  # bool [B, H]: which rows of `committed_actions` are in use


class RolloutMemory(NamedTuple):
    """What the model remembers about an episode's objects from one call to the next."""

    identity: Tensor  # [B, N, identity width]: computed once, from the episode's first frame
    identity_keys: Tensor | None  # every VLM layer's projection of `identity`, or None without routing
    history: History  # the object encoder's outputs for the most recent frames


class EpisodeInputs(NamedTuple):
    """The model inputs that belong to the episode. Without the object interface, the last two are None."""

    text: TokenizedInstruction | Prefix  # the prefilled instruction, or only its tokens if a back end runs the VLM
    queries: Queries | None  # the embedded object phrases
    memory: RolloutMemory | None


class ObjectOutputs(NamedTuple):
    """The model's estimates about the objects in the newest frame."""

    state: ObjectState
    mask_logits: Tensor  # [B, N, M, M]
    importance: Tensor | None  # [B, N], or None without the relation token


class StepOutputs(NamedTuple):
    """All that the model computes in one call. Without the object interface, `memory` and `objects` are None."""

    actions: Tensor  # [B, H, A], normalised
    memory: RolloutMemory | None
    objects: ObjectOutputs | None
    done_logit: Tensor | None  # [B], or None for a policy that does not predict the end of the task
