"""The parts of a policy call before and after the model: preprocessing, the interlocks and postprocessing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from objdream.core.config.schema import ROBOT_SLOTS, Config
from objdream.core.data.masks import CENTRE
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.models.images import resize
from objdream.encoder.model import Queries
from objdream.vla.inference.inputs import validate_actions, validate_committed, validate_images, validate_numbers
from objdream.vla.inference.instructions import InstructionEncoder
from objdream.vla.inference.interlocks.monitor import InterlockMonitor
from objdream.vla.inference.interlocks.reasons import InterlockFault
from objdream.vla.inference.rollout import Rollout
from objdream.vla.inference.tensors import ObjectOutputs, StepInputs, StepOutputs
from objdream.vla.spec.policy_spec import PolicySpec

DONE_PROBABILITY = 0.7  # a task counts as finished above this probability


@dataclass
class PreparedInput:
    """One rollout's validated input to a call.

    Changes are collected here, and reach the rollout in `update_rollout`.
    """

    rollout: Rollout
    tensors: StepInputs
    frames: dict[str, np.ndarray]  # uint8 [H, W, 3] for each camera, at the resolution that the caller sent
    state: np.ndarray  # [S], in the dataset's units
    committed: np.ndarray  # [k, A], where k may be 0
    sent: np.ndarray | None  # [k, A]: the actions that the robot has run since the last call, if known
    monitor: InterlockMonitor  # a copy of the rollout's monitor
    phrases: list[str] | None
    queries: Queries | None
    fault: InterlockFault | None = None  # a fault of the cameras or the state


class CallOutcome(NamedTuple):
    """What one call decided for one rollout."""

    actions: np.ndarray  # float32 [H, A], in the dataset's units
    fault: InterlockFault | None
    observation_fault: InterlockFault | None  # the same as `fault`, if that is a fault of a camera or of the state


@dataclass(frozen=True)
class Processor:
    """The converter between a robot's arrays and the model's tensors. It also applies the interlocks."""

    config: Config
    spec: PolicySpec
    instructions: InstructionEncoder
    device: torch.device
    encoder_image_size: int | None
    """The side of the object encoder's input image, or None for a policy without the object interface."""

    def preprocess(
        self, rollout: Rollout, images: Mapping[str, Any], state: Any, committed: Any, noise: Any
    ) -> PreparedInput:
        """Validates the arguments of `Rollout.act`, normalises the numbers and resizes the frames."""
        spec = self.spec
        chunk_shape = spec.horizon, len(spec.actions)
        frames = validate_images(spec, images)
        state = validate_numbers("state", state, (len(spec.states),))
        committed = validate_committed(spec, committed)
        sent = None if rollout.sent is None else validate_actions(spec, "sent", rollout.sent)
        noise = validate_numbers("noise", rollout.next_noise(chunk_shape) if noise is None else noise, chunk_shape)

        # The expert gets the committed actions only if it was trained to continue from them.
        count = len(committed) if self.config.stage2.committed_share else 0
        committed_actions = np.zeros(chunk_shape, np.float32)
        committed_actions[:count] = spec.normalise_actions(committed[:count], state)
        committed_mask = np.arange(spec.horizon) < count
        model_state = self._model_state(state, rollout.previous_state, sent)

        # The frames are copied because torch accepts neither read-only nor flipped arrays.
        frames = {camera: frame.copy() for camera, frame in frames.items()}
        views, external_view = self._resize_frames(frames)
        arrays = model_state, noise.astype(np.float32), committed_actions, committed_mask
        return PreparedInput(
            rollout=rollout,
            tensors=StepInputs(views, external_view, *(torch.from_numpy(array)[None] for array in arrays)),
            frames=frames,
            state=state,
            committed=committed,
            sent=sent,
            monitor=rollout.monitor.copy(),
            phrases=rollout.phrases,
            queries=rollout.queries,
        )

    def check(self, call: PreparedInput) -> None:
        """Runs the interlocks on the frames and the state, and stores any fault in `call.fault`.

        A state that is out of range in an episode's first call raises an error instead.
        """
        call.fault = call.monitor.observe(list(call.frames.values()), call.state, call.sent)
        if call.fault and call.fault.reason == "state_out_of_range" and call.monitor.commands.chunk is None:
            # In an episode's first call there is no earlier command at which to hold the robot.
            raise ObjDreamError(call.fault.message, ErrorCode.INVALID_OBSERVATION)

    def postprocess(self, call: PreparedInput, outputs: StepOutputs) -> CallOutcome:
        """Returns the actions to send to the robot, and any fault. It does not change the rollout.

        The interlocks that need the object encoder's output run here. After any fault, the actions hold the robot,
        or an error is raised if no holding action is known.
        """
        observation_fault = call.fault or self._gripper_fault(call, outputs.objects)
        fault = observation_fault or self._object_fault(call, outputs.objects)
        actions = call.monitor.holding_chunk(fault, call.committed) if fault else self._robot_actions(call, outputs)
        call.monitor.record_chunk(actions)
        return CallOutcome(actions, fault, observation_fault)

    def update_rollout(self, call: PreparedInput, outputs: StepOutputs, outcome: CallOutcome) -> None:
        """Stores a finished call in its rollout.

        The observation is not remembered if a camera or the state was faulty.
        """
        _, fault, observation_fault = outcome
        can_judge_done = not (observation_fault or (fault and fault.reason == "object_unknown"))
        done_logit = outputs.done_logit if can_judge_done else None
        rollout = call.rollout
        rollout.done = done_logit is not None and done_logit.sigmoid().item() > DONE_PROBABILITY
        rollout.interlock = fault
        rollout.monitor = call.monitor
        rollout.phrases = call.phrases
        rollout.queries = call.queries
        rollout.object_outputs = outputs.objects
        rollout.frame_size = call.frames[self.spec.external_camera].shape[:2]
        rollout.sent = None
        rollout.unused_noise = None
        if not observation_fault:  # the episode must not remember what a faulty camera showed
            rollout.memory = outputs.memory
            rollout.previous_state = call.state

    def _model_state(self, state: np.ndarray, previous: np.ndarray | None, sent: np.ndarray | None) -> np.ndarray:
        """Returns the normalised state, followed by its change since the last call if `spec.state_motion` is set."""
        previous = state if previous is None else self.spec.motion.states.nearest(previous, state)
        if sent is not None and len(sent):  # the model was trained on the change over one replanning interval
            previous = state + (previous - state) * self.spec.replan / len(sent)
        return self.spec.model_state(state, previous)

    def _resize_frames(self, frames: dict[str, np.ndarray]) -> tuple[Tensor, Tensor | None]:
        """Returns the VLM's views and the encoder's view. No shape in the model then depends on a camera's size."""
        on_device = {camera: torch.from_numpy(frame)[None].to(self.device) for camera, frame in frames.items()}
        views = torch.stack([_resized(frame, self.config.vlm.image_size) for frame in on_device.values()], dim=1)
        if self.encoder_image_size is None:
            return views, None
        return views, _resized(on_device[self.spec.external_camera], self.encoder_image_size)

    def _robot_actions(self, call: PreparedInput, outputs: StepOutputs) -> np.ndarray:
        """Converts the model's chunk to the dataset's units, joins it to the committed actions and smooths it."""
        spec = self.spec
        committed = spec.motion.near(call.committed, spec.motion.states.nearest(call.state))
        chunk = spec.restore_actions(outputs.actions[0].numpy(), call.state)
        actions = spec.commands(chunk, committed, bool(self.config.stage2.committed_share))
        return spec.motion.near(actions, call.state)

    def _gripper_fault(self, call: PreparedInput, objects: ObjectOutputs | None) -> InterlockFault | None:
        if objects is None or not call.monitor.is_active or objects.state.visibility_logit[0, -ROBOT_SLOTS] < 0:
            return None
        return call.monitor.observe_gripper(objects.state.geometry[0, -ROBOT_SLOTS, CENTRE].cpu().numpy())

    def _object_fault(self, call: PreparedInput, objects: ObjectOutputs | None) -> InterlockFault | None:
        if objects is None or call.phrases is None or not call.monitor.enabled.objects:
            return None
        if message := self.instructions.explain_unknown(tuple(call.phrases)):
            return InterlockFault("object_unknown", message)
        is_visible = objects.state.visibility_logit[0, : len(call.phrases)] > 0
        return call.monitor.observe_objects(call.phrases, is_visible.cpu().numpy())


def _resized(frame: Tensor, size: int) -> Tensor:
    """Resizes uint8 [1, H, W, 3] to [1, size, size, 3]."""
    return resize(frame, size).movedim(1, -1).contiguous()
