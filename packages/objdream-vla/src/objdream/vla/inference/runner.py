"""One policy call, from camera frames to robot actions.

1. Preprocess: validate the input, normalise the numbers and resize the frames.
2. Check the frames and the state with the interlocks.
3. Encode the objects, and at the same time the images.
4. Run the VLM.
5. Sample a chunk of actions with the action expert.
6. Postprocess: convert the actions to the robot's units, or hold the robot still, and update the rollout.

`InferenceRunner.act` does these in order. Steps 3 to 5 are in `forward`, so that they can be one CUDA graph.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from objdream.core.config.schema import Config
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.runtime.compilation import CudaGraph, allow_recompilation, is_compiled, run_on_side_stream
from objdream.encoder.model import ObjectState
from objdream.encoder.perception import History, Perception
from objdream.vla.inference.instructions import InstructionEncoder
from objdream.vla.inference.processing import PreparedInput, Processor
from objdream.vla.inference.rollout import Rollout
from objdream.vla.inference.steps import ModelSteps
from objdream.vla.inference.tensors import EpisodeInputs, ObjectOutputs, RolloutMemory, StepInputs, StepOutputs
from objdream.vla.model.network import ObjDream
from objdream.vla.model.tokens import ObjectInputs
from objdream.vla.spec.policy_spec import PolicySpec

MAX_BATCH = 32

ModelInputs = tuple[StepInputs, EpisodeInputs]


class CallResult(NamedTuple):
    """The result of a call for one rollout, with the model's inputs and outputs for diagnostics."""

    actions: np.ndarray  # float32 [H, A], in the dataset's units
    inputs: ModelInputs
    outputs: StepOutputs


class InferenceRunner:
    """The runner of a policy's calls. An ONNX or TensorRT back end can replace single functions in `steps`."""

    def __init__(
        self,
        config: Config,
        spec: PolicySpec,
        model: ObjDream,
        perception: Perception | None,
        device: torch.device,
        parse: Callable[[str, np.ndarray], list[str]],
    ) -> None:
        """`parse` finds the object phrases of a new instruction, given the external camera's first frame."""
        self.config = config
        self.spec = spec
        self.perception = perception
        self.device = device
        self.parse = parse
        self.model_lock = threading.Lock()
        """The lock that a thread holds while it runs any part of the model."""
        self.steps = ModelSteps(model, perception)
        self.instructions = InstructionEncoder(config, spec, self.steps, perception, device, self.model_lock)
        encoder_image_size = perception.config.image_size if perception else None
        self.processor = Processor(config, spec, self.instructions, device, encoder_image_size)
        self.run_forward: Callable[[StepInputs, EpisodeInputs, bool], StepOutputs] = self.forward
        """Either `forward` itself or its CUDA graph."""

    def act(self, requests: Iterable[tuple[Rollout, Mapping[str, Any], Any, Any, Any]]) -> list[CallResult]:
        """Runs one call for each request, which is a rollout with its images, state, committed actions and noise."""
        # 1. Preprocess.
        calls = [self.processor.preprocess(*request) for request in requests]

        # 2. Check the frames and the state.
        for call in calls:
            self.processor.check(call)

        # 3 to 5. Run `forward`, which is below.
        inputs = [(call.tensors, self.episode_inputs(call)) for call in calls]
        outputs = self._forward_in_batches(inputs, [call.rollout.is_new for call in calls])
        if not all(output.actions.isfinite().all() for output in outputs):
            raise ObjDreamError(
                "the policy computed NaN or infinite actions, so none are returned: its weights are probably "
                "faulty, so train the policy again or load another one",
                ErrorCode.NOT_FINITE,
            )

        # 6. Postprocess. The rollouts change only once nothing can fail, so an error leaves them all as they were.
        outcomes = list(map(self.processor.postprocess, calls, outputs))
        results = []
        for call, model_inputs, output, outcome in zip(calls, inputs, outputs, outcomes, strict=True):
            self.processor.update_rollout(call, output, outcome)
            results.append(CallResult(outcome.actions, model_inputs, output))
        return results

    def forward(self, inputs: StepInputs, episode: EpisodeInputs, has_first_frame: bool) -> StepOutputs:
        """Runs the model on a batch. `has_first_frame` says whether any episode in the batch starts with this call.

        A CUDA graph records this method, so all shapes must be static and no tensor's value may be read on the host.
        """
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to(self.device), inputs)

        # 3. Encode the objects and the images. A GPU does both at the same time.
        encoded_objects, vision_features = run_on_side_stream(
            lambda: self._encode_objects(inputs.external_view, episode, has_first_frame),
            lambda: self.steps.encode_images(inputs.views.movedim(-1, 2) / 255),
            self.device,
        )
        objects, memory, mask_logits = encoded_objects

        # 4. Run the VLM on the instruction, the images, the state and the object tokens.
        identity_keys = memory.identity_keys if memory else None
        context, importance = self.steps.run_vlm(episode.text, vision_features, inputs.state, objects, identity_keys)

        # 5. Sample the actions, and predict whether the task is finished.
        actions = self.steps.sample_actions(*context, inputs.noise, inputs.committed_actions, inputs.committed_mask)
        done_logit = self.steps.predict_done(context)

        if objects is None or mask_logits is None:
            return StepOutputs(actions, None, None, done_logit)
        return StepOutputs(actions, memory, ObjectOutputs(objects.state, mask_logits, importance), done_logit)

    def _encode_objects(
        self, pixels: Tensor | None, episode: EpisodeInputs, has_first_frame: bool
    ) -> tuple[ObjectInputs | None, RolloutMemory | None, Tensor | None]:
        """Returns the VLM's object inputs, the updated memory and the mask logits, or Nones without an encoder."""
        perception = self.perception
        encode = self.steps.encode_objects
        _, queries, memory = episode
        if perception is None or encode is None or pixels is None or queries is None or memory is None:
            return None, None, None
        image = pixels.movedim(-1, 1) / 255
        identity, identity_keys, history = memory
        *state_fields, mask_logits, slots, present = encode(image, *queries, *history)
        state = ObjectState(*state_fields)
        if has_first_frame:
            reference = perception.predicted_reference(image, mask_logits, state, queries.valid)
            has_started = history.present[:, -1, None, None]  # these episodes of the batch keep their identities
            identity = torch.where(has_started, identity, perception.encoder.identity(queries, reference))
            identity_keys = self.steps.compute_identity_keys(identity, queries.valid)
        return (
            ObjectInputs(identity, state, queries.valid),
            RolloutMemory(identity, identity_keys, History(slots, present)),
            mask_logits,
        )

    def episode_inputs(self, call: PreparedInput) -> EpisodeInputs:
        """Returns the instruction, object queries and memory for a call. Runs the parser if the phrases are unknown."""
        rollout = call.rollout
        if self.perception and call.phrases is None:
            if not call.fault:  # the parser waits for a frame that can be trusted
                call.phrases = self.parse(rollout.instruction, call.frames[self.spec.external_camera])
            call.queries = self.instructions.embed_phrases(tuple(call.phrases or ()))
        text = self.instructions.prefill(rollout.instruction)
        return EpisodeInputs(text, call.queries, rollout.memory or self._empty_memory)

    @cached_property
    def _empty_memory(self) -> RolloutMemory | None:
        if self.perception is None:
            return None
        shape = 1, self.perception.config.slots, self.perception.encoder.identity_width
        identity = torch.zeros(shape, device=self.device)
        identity_keys = self.steps.compute_identity_keys(
            identity, torch.zeros(shape[:2], dtype=torch.bool, device=self.device)
        )
        return RolloutMemory(identity, identity_keys, self.perception.empty_history(1))

    def _forward_in_batches(self, rows: list[ModelInputs], is_first_frame: list[bool]) -> list[StepOutputs]:
        """Runs `forward` on the inputs of several episodes, and returns each episode's outputs."""
        batch_size = 1 if self.steps.exported else MAX_BATCH  # an exported graph takes one row
        outputs = []
        for start in range(0, len(rows), batch_size):
            batch = slice(start, start + batch_size)
            outputs += self._forward_batch(rows[batch], any(is_first_frame[batch]))
        return outputs

    def _forward_batch(self, rows: list[ModelInputs], has_first_frame: bool) -> list[StepOutputs]:
        count = len(rows)
        if self.device.type == "cuda" or is_compiled(self.config):
            # Every batch size is compiled and recorded separately, so batches are padded to a power of two.
            rows = rows + rows[:1] * (2 ** (count - 1).bit_length() - count)
        inputs, episode = rows[0] if len(rows) == 1 else tree_map(_concatenate, *rows)
        with self.model_lock:
            allow_recompilation()
            actions, *others = self.run_forward(inputs, episode, has_first_frame)
            # A CUDA graph or a back end writes its next outputs into the same memory, so these must be copied.
            copies = [_copy_row(others, row) for row in range(count)]
            chunks = actions.cpu().split(1)
            return [StepOutputs(chunk, *fields) for chunk, fields in zip(chunks, copies, strict=False)]

    def use_cuda_graphs(self) -> None:
        """Makes `forward` one CUDA graph, and the instruction's prefill another.

        If a back end runs other parts than the VLM, each VLM step gets a separate graph instead. If a back end runs the
        VLM, nothing changes.
        """
        steps = self.steps
        if "backbone" in steps.exported:
            return
        steps.prefill = CudaGraph(steps.prefill, self.device)
        if steps.exported:
            steps.encode_images = CudaGraph(steps.encode_images, self.device)
            steps.run_vlm = CudaGraph(steps.run_vlm, self.device)
        else:
            self.run_forward = CudaGraph(self.forward, self.device)


def _concatenate(*rows: Tensor | None) -> Tensor | None:
    return None if rows[0] is None else torch.cat([row for row in rows if row is not None])


def _copy_row(tensors: Any, row: int) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[row : row + 1].clone(), tensors)
