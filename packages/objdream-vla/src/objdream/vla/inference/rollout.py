"""One episode of a policy. A rollout owns its episode's state, and nothing else does."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from objdream.core.config.schema import ROBOT_SLOTS, InterlocksConfig
from objdream.core.data.masks import BOX, CENTRE
from objdream.core.data.phrases import MAX_PHRASE_CHARS, slot_indices
from objdream.core.errors import ObjDreamError
from objdream.core.models.images import resize
from objdream.vla.inference.inputs import count_rows, validate_images, validate_numbers
from objdream.vla.inference.interlocks.monitor import InterlockMonitor
from objdream.vla.inference.interlocks.reasons import Interlock
from objdream.vla.inference.runner import EpisodeInputs, RolloutMemory, StepInputs, StepOutputs

if TYPE_CHECKING:
    from objdream.vla.inference.policy import Policy

DONE = 0.7  # the probability from which a task counts as finished
NO_INTERLOCKS = InterlocksConfig(cameras=False, wiring=False, state=False, objects=False)


class PreparedInput(NamedTuple):
    """A call that has been checked, and has changed nothing yet."""

    inputs: tuple[StepInputs, EpisodeInputs]
    state: np.ndarray
    committed: np.ndarray  # [k, A]
    phrases: list[str] | None
    size: tuple[int, ...]  # the external frame's height and width
    monitor: InterlockMonitor  # a copy of the rollout's, which has taken this call in
    fault: Interlock | None


class SeenObject(NamedTuple):
    phrase: str
    box: tuple[float, ...]  # x0, y0, x1, y1 in pixels of the external frame
    visibility: float
    importance: float | None  # None without the relation token


class Rollout:
    def __init__(
        self, policy: "Policy", instruction: str, phrases: Sequence[str] | None, seed: int | None, interlocks: bool
    ) -> None:
        if not isinstance(instruction, str):
            raise ObjDreamError(f"the instruction must be text, and is {type(instruction).__name__}")
        self.policy, self.instruction = policy, instruction
        policy.text(instruction)  # is checked and computed now, and not while a robot waits
        self.phrases = policy.spec.phrases.settled(instruction)
        """None until the parser has seen the first frame."""
        if phrases is not None:
            self.phrases = policy.vocabulary.in_slot_order(_checked_phrases(phrases), instruction)
        self._queries = None if self.phrases is None else policy.queries(tuple(self.phrases))
        self._rng = np.random.default_rng(seed)
        self._noise: np.ndarray | None = None
        self._state: np.ndarray | None = None  # at the last call
        self._last: tuple[StepOutputs, tuple[int, ...]] | None = None
        self._memory: RolloutMemory | None = None
        self.monitor = InterlockMonitor(policy.checks, policy.config.interlocks if interlocks else NO_INTERLOCKS)
        self.interlock: Interlock | None = None
        """Why the last chunk holds the robot still, if it does."""
        self.done = False
        """Whether the task looked finished in the last call."""
        self.sent: Any = None
        """The actions [k, A] that the robot has run since the last call, for a caller that can tell the next one."""
        self.detail: bool | Literal["masks"] = False
        """Whether to fill `details`. `masks` leaves out the attention, which takes a second pass of the VLM."""
        self.details: list[dict[str, Any]] = []
        """`objects` as dictionaries, each with its `mask` and the routed `attention` that it gets."""

    @property
    def is_new(self) -> bool:
        return self._state is None

    def act(self, images: Mapping[str, Any], state: Any, committed: Any = None, noise: Any = None) -> np.ndarray:
        """The next actions, float32 [horizon, A], in the dataset's units and within its range.

        `images` holds uint8 [H, W, 3] RGB by camera. `committed` [k, A] fixes the first k actions, for a chunk that
        must join one still running. `noise` [horizon, A] replaces the random draw. A refused call changes nothing.
        If the input cannot be trusted, the actions hold the robot still, and `interlock` says why.
        """
        return self.policy.act([self], [images], [state], [committed], [noise])[0]

    @property
    def objects(self) -> list[SeenObject]:
        """What the policy made of the last frame: its objects, then its grippers."""
        if self._last is None or (seen := self._last[0].seen) is None:
            return []
        boxes = seen.state.geometry[0, :, BOX].cpu().numpy().clip(0, 1) * np.tile(self._last[1][::-1], 2)
        visibility = seen.state.visibility_logit[0].sigmoid().tolist()
        importance = [None] * len(boxes) if seen.importance is None else seen.importance[0].tolist()
        return [
            SeenObject(phrase, tuple(boxes[n].tolist()), visibility[n], importance[n]) for phrase, n in self._slots()
        ]

    def _slots(self) -> list[tuple[str, int]]:
        named = self.policy.spec.phrases.with_grippers(self.phrases or ())
        return list(
            zip([each.text for each in named], slot_indices(named, self.policy.config.encoder.slots), strict=True)
        )

    def _details(self, asked: PreparedInput, reply: StepOutputs) -> list[dict[str, Any]]:
        if reply.seen is None:
            return []
        masks = (255 * reply.seen.mask_logits[0].sigmoid()).round().byte().cpu().numpy()
        attention = None if self.detail == "masks" else self.policy.attention(*asked.inputs, reply)
        return [
            each._asdict() | {"mask": masks[n], "attention": attention[n] if attention else None}
            for each, (_, n) in zip(self.objects, self._slots(), strict=True)
        ]

    def ask(self, images: Mapping[str, Any], state: Any, committed: Any, noise: Any) -> PreparedInput:
        policy, spec = self.policy, self.policy.spec
        frames = validate_images(spec, images)
        state = validate_numbers("state", state, (len(spec.states),))
        committed = self._checked_committed(committed)
        sent = None if self.sent is None else _checked_actions("sent", self.sent, len(spec.actions))
        # Only an expert that was trained to go on from given actions gets them.
        count = len(committed) if policy.config.stage2.committed_share else 0
        given = np.zeros((spec.horizon, len(spec.actions)), np.float32)
        given[:count] = spec.normalise_actions(committed[:count], state)
        is_committed = np.arange(spec.horizon) < count
        if noise is None:  # kept until it has been used, so that a refused call draws none
            noise = self._noise = self._rng.standard_normal(given.shape) if self._noise is None else self._noise
        previous = state if self._state is None else spec.motion.states.nearest(self._state, state)
        if sent is not None and len(sent):  # the model knows the change over one replanning interval
            previous = state + (previous - state) * spec.replan / len(sent)
        numbers = spec.model_state(state, previous), validate_numbers("noise", noise, given.shape).astype(np.float32)

        phrases, queries, external = self.phrases, self._queries, None
        # Copied, since torch takes neither read-only nor flipped arrays.
        frames = {camera: frame.copy() for camera, frame in frames.items()}
        monitor = copy.copy(self.monitor)
        fault = monitor.observe(list(frames.values()), state, sent)
        if fault and fault.reason == "state_out_of_range" and monitor.chunk is None:
            raise ObjDreamError(fault.message)
        pictures = {camera: torch.from_numpy(frame)[None].to(policy.device) for camera, frame in frames.items()}
        views = torch.stack([_resized(picture, policy.config.vlm.image_size) for picture in pictures.values()], dim=1)
        if policy.perception:
            external = _resized(pictures[spec.external_camera], policy.perception.config.image_size)
            if phrases is None and fault:  # the parser waits for a picture that can be trusted
                queries = policy.queries(())
            elif phrases is None:
                phrases = policy.parse(self.instruction, frames[spec.external_camera])
                queries = policy.queries(tuple(phrases))
        request = StepInputs(
            views, external, *(torch.from_numpy(each)[None] for each in (*numbers, given, is_committed))
        )
        episode = EpisodeInputs(policy.text(self.instruction), queries, self._memory or policy.call.empty_memory)
        size = frames[spec.external_camera].shape[:2]
        return PreparedInput((request, episode), state, committed, phrases, size, monitor, fault)

    def take(self, asked: PreparedInput, reply: StepOutputs) -> np.ndarray:
        spec = self.policy.spec
        asked = asked._replace(fault=asked.fault or self._gripper_fault(asked, reply))
        fault = asked.fault or self._object_fault(asked, reply)
        if fault:
            actions = asked.monitor.holding_chunk(fault, asked.committed)
        else:
            committed = spec.motion.near(asked.committed, spec.motion.states.nearest(asked.state))
            chunk = spec.restore_actions(reply.actions[0].numpy(), asked.state)
            actions = spec.commands(chunk, committed, bool(self.policy.config.stage2.committed_share))
            actions = spec.motion.near(actions, asked.state)
        asked.monitor.chunk = actions.copy()
        self.monitor = asked.monitor
        self.interlock = fault
        is_blind = asked.fault or (fault and fault.reason == "object_unknown")
        self.done = not is_blind and reply.done_logit is not None and reply.done_logit.sigmoid().item() > DONE
        self.sent = None
        self.phrases = asked.phrases
        self._queries = asked.inputs[1].queries
        self._last = reply, asked.size
        self._noise = None
        if not asked.fault:  # or else the episode would remember what a broken camera showed
            self._memory = reply.memory
            self._state = asked.state
        self.details = self._details(asked, reply) if self.detail else []
        return actions

    def _gripper_fault(self, asked: PreparedInput, reply: StepOutputs) -> Interlock | None:
        if reply.seen is None or reply.seen.state.visibility_logit[0, -ROBOT_SLOTS] < 0:
            return None
        return asked.monitor.locate_gripper(reply.seen.state.geometry[0, -ROBOT_SLOTS, CENTRE].cpu().numpy())

    def _object_fault(self, asked: PreparedInput, reply: StepOutputs) -> Interlock | None:
        if reply.seen is None or asked.phrases is None or not asked.monitor.enabled.objects:
            return None
        if unknown := self.policy.unknown_objects(tuple(asked.phrases)):
            return Interlock("object_unknown", unknown)
        is_visible = reply.seen.state.visibility_logit[0, : len(asked.phrases)] > 0
        return asked.monitor.sight(asked.phrases, is_visible.cpu().numpy())

    def _checked_committed(self, committed: Any) -> np.ndarray:
        """Returns the committed actions as [k, A], where k may be 0."""
        spec = self.policy.spec
        count = 0 if committed is None else count_rows(committed)
        if count >= spec.horizon:
            raise ObjDreamError(f"{count} actions are committed, which leaves none of {spec.horizon} to predict")
        return _checked_actions("committed", committed if count else [], len(spec.actions))


def _checked_actions(name: str, actions: Any, width: int) -> np.ndarray:
    shape = count_rows(actions), width
    return validate_numbers(name, actions, shape) if shape[0] else np.zeros(shape)


def _resized(picture: Tensor, size: int) -> Tensor:
    """Before the call proper, whose shapes must not depend on a camera's."""
    return resize(picture, size).movedim(1, -1).contiguous()


def _checked_phrases(phrases: Sequence[str]) -> Sequence[str]:
    if isinstance(phrases, str) or not all(isinstance(each, str) and each.strip() for each in phrases):
        raise ObjDreamError(f"phrases must be a list of names, such as ['red cup', 'plate'], and is {phrases!r:.80}")
    if any(len(phrase) > MAX_PHRASE_CHARS for phrase in phrases):
        raise ObjDreamError(f"a phrase is over {MAX_PHRASE_CHARS} characters: name the object in a few words")
    return phrases
