"""The state of one episode of a policy."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from objdream.core.config.schema import Config, InterlocksConfig
from objdream.core.data.masks import BOX
from objdream.core.data.phrases import slot_indices
from objdream.encoder.model import Queries
from objdream.vla.inference.interlocks.monitor import InterlockMonitor
from objdream.vla.inference.interlocks.reasons import InterlockFault
from objdream.vla.inference.tensors import ObjectOutputs, RolloutMemory
from objdream.vla.spec.policy_spec import PolicySpec

NO_INTERLOCKS = InterlocksConfig(cameras=False, wiring=False, state=False, objects=False)


class RolloutPolicy(Protocol):
    """The part of `Policy` that a rollout uses."""

    config: Config
    spec: PolicySpec

    def act(
        self,
        rollouts: Sequence["Rollout"],
        images: Sequence[Mapping[str, Any]],
        states: Sequence[Any],
        committed: Sequence[Any] | None = None,
        noise: Sequence[Any] | None = None,
    ) -> np.ndarray: ...


class ObjectEstimate(NamedTuple):
    """The policy's estimate of one object or gripper in the latest frame."""

    phrase: str
    box: tuple[float, ...]  # x0, y0, x1, y1 in pixels of the external camera's frame
    visibility: float  # the probability that the object is visible
    importance: float | None  # from 0 to 1, or None without the relation token


class Rollout:
    """One episode of a policy. `Policy.start` creates a rollout, and `act` returns its next chunk of actions.

    All the state of the episode is kept here, so one policy can run many episodes at the same time.
    """

    def __init__(
        self,
        policy: RolloutPolicy,
        instruction: str,
        phrases: list[str] | None,
        queries: Queries | None,
        monitor: InterlockMonitor,
        seed: int | None,
    ) -> None:
        self.policy = policy
        self.instruction = instruction
        self.phrases = phrases
        """The phrases that name the objects. If the parser must find them, this is None until the first call."""

        # The caller may set these before a call.
        self.sent: Any = None
        """The actions [k, A] that the robot has run since the last call. Set this before a call, if you know them."""
        self.detail: bool | Literal["masks"] = False
        """Whether a call fills `details`. `"masks"` leaves out the attention, which takes a second pass of the VLM."""

        # The caller may read these after a call.
        self.interlock: InterlockFault | None = None
        """The fault that made the last chunk hold the robot still, or None if there was no fault."""
        self.done = False
        """Whether the task looked finished in the last call."""
        self.details: list[dict[str, Any]] = []
        """The entries of `objects` as dictionaries, each with the object's `mask` and its routed `attention`."""

        # The policy keeps these from one call to the next.
        self.monitor = monitor
        self.queries = queries
        self.memory: RolloutMemory | None = None
        self.previous_state: np.ndarray | None = None  # in the last call whose observation had no fault
        self.object_outputs: ObjectOutputs | None = None
        self.frame_size: tuple[int, ...] = ()  # the height and width of the external camera's last frame
        self.unused_noise: np.ndarray | None = None
        self._rng = np.random.default_rng(seed)

    def act(self, images: Mapping[str, Any], state: Any, committed: Any = None, noise: Any = None) -> np.ndarray:
        """Returns the next actions, float32 [horizon, A], in the dataset's units.

        The predicted actions are clipped to the dataset's range, but an angle that wraps around continues from the
        value in `state`, and so can leave that range.

        `images` maps each camera's name to a uint8 [H, W, 3] RGB frame. `committed` [k, A] fixes the first k actions,
        so that the chunk can join one that is still running. `noise` [horizon, A] replaces the random noise.

        A call that raises an error leaves the rollout unchanged. If the input cannot be trusted, the returned actions
        hold the robot still, and `interlock` says why.
        """
        return self.policy.act([self], [images], [state], [committed], [noise])[0]

    @property
    def is_new(self) -> bool:
        """Whether the episode has not yet had a call with an observation that could be trusted."""
        return self.previous_state is None

    def next_noise(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns the next call's noise. It is kept until a call succeeds, so errors do not disturb a seeded run."""
        if self.unused_noise is None:
            self.unused_noise = self._rng.standard_normal(shape)
        return self.unused_noise

    @property
    def objects(self) -> list[ObjectEstimate]:
        """The policy's estimates for the last frame: first the named objects, and then the grippers."""
        outputs = self.object_outputs
        if outputs is None:
            return []
        height, width = self.frame_size
        boxes = outputs.state.geometry[0, :, BOX].cpu().numpy().clip(0, 1) * np.array([width, height, width, height])
        visibility = outputs.state.visibility_logit[0].sigmoid().tolist()
        importance = [None] * len(boxes) if outputs.importance is None else outputs.importance[0].tolist()
        return [
            ObjectEstimate(phrase, tuple(boxes[slot].tolist()), visibility[slot], importance[slot])
            for phrase, slot in self._slots()
        ]

    def describe_objects(self, attention: list[float] | None) -> list[dict[str, Any]]:
        """Returns the value for `details`. `attention` has one number for each slot, if it was computed."""
        if self.object_outputs is None:
            return []
        masks = (255 * self.object_outputs.mask_logits[0].sigmoid()).round().byte().cpu().numpy()
        return [
            estimate._asdict() | {"mask": masks[slot], "attention": attention[slot] if attention else None}
            for estimate, (_, slot) in zip(self.objects, self._slots(), strict=True)
        ]

    def _slots(self) -> list[tuple[str, int]]:
        """Returns the phrase and the slot index of every object and gripper."""
        phrases = self.policy.spec.phrases.with_grippers(self.phrases or ())
        slots = slot_indices(phrases, self.policy.config.encoder.slots)
        return [(phrase.text, slot) for phrase, slot in zip(phrases, slots, strict=True)]
