"""Loading a trained policy, speeding it up, and starting its episodes. `runner.py` shows what one call does."""

import gc
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from objdream.core.config.schema import LOCAL_SETTINGS, QUANTISED, Config
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.models.pretrained import locate_model
from objdream.core.plugins import load_plugin
from objdream.core.runtime.compilation import compile_submodules, is_compiled
from objdream.core.runtime.device import pick_device, pick_dtype
from objdream.core.storage.run import Run
from objdream.core.utils.files import digest
from objdream.core.utils.hub import locate_policy
from objdream.encoder.frozen import Patches, forget_backbone
from objdream.encoder.perception import EncoderStep, Perception
from objdream.vla.inference.accuracy import check_action_change
from objdream.vla.inference.inputs import validate_instruction, validate_phrases
from objdream.vla.inference.interlocks.calibration import calibrate_on_frames
from objdream.vla.inference.interlocks.monitor import InterlockMonitor, ObservationValidator
from objdream.vla.inference.rollout import NO_INTERLOCKS, Rollout
from objdream.vla.inference.runner import CallResult, InferenceRunner
from objdream.vla.model.dynamics import Dynamics
from objdream.vla.model.network import COMPILED_MODULES, ObjDream
from objdream.vla.model.tokens import ObjectInputs
from objdream.vla.spec.interlock_limits import InterlockLimits
from objdream.vla.spec.policy_spec import PolicySpec
from objdream.vla.storage.calibration_samples import CalibrationSample, load_calibration_samples, synthetic_sample
from objdream.vla.storage.loading import load_trained
from objdream.vla.storage.saving import save_policy


class Policy:
    """A trained policy, ready for inference. Create one with `load`, and begin each episode with `start`.

    Several threads can use one policy. They take turns to run the model.
    """

    run: Run
    """The run that the policy was loaded from."""
    weights: dict[str, str]
    """The hash of each weight file that the policy was loaded from."""
    quantisation_error = 0.0
    """The largest change that quantisation made to an action, as a fraction of that dimension's range, or else 0."""
    dynamics: Dynamics | None = None
    """The dynamics module. Inference does not use it, so it is kept only for `objdream replay`."""

    def __init__(self, config: Config, spec: PolicySpec, model: ObjDream, perception: Perception | None) -> None:
        """Freezes the given modules in place and moves them to the device. They run eagerly until `speed_up`."""
        self.config = config
        self.spec = spec
        self.device = pick_device(config)
        self.dtype = pick_dtype(config)
        self.model = model.freeze(self.device, self.dtype)
        self.perception = perception.place(self.device, self.dtype).requires_grad_(False) if perception else None
        self.runner = InferenceRunner(config, spec, self.model, self.perception, self.device, self.parse)
        self.instructions = self.runner.instructions
        self.tokenizer = self.instructions.tokenizer
        self.validator = ObservationValidator(spec, spec.limits or InterlockLimits())
        self._parser_lock = threading.Lock()

    @classmethod
    def load(
        cls,
        run: str | Path,
        backend: str = "torch",
        device: str = "auto",
        precision: str = "auto",
        compile: bool | None = None,
        interlocks: Mapping[str, bool] | None = None,
    ) -> Self:
        """Loads the policy from a run folder or a Hugging Face id.

        `backend` is `torch`, or else `onnx` or `trt` after `objdream export`. `interlocks` can turn groups of
        interlocks off, as in `{"objects": False}`.
        """
        settings = {"device": device, "precision": precision, "compile": compile, "interlocks": interlocks or {}}
        return cls.from_run(Run.open(locate_policy(run), settings), backend)

    @classmethod
    def from_run(cls, run: Run, backend: str = "torch") -> Self:
        """Loads the policy of an open run, with the run's device and precision, and makes it ready for a first call."""
        config = run.config
        policy = cls.eager(run)
        if backend != "torch":
            load_plugin("backends", backend)(run, policy)
            _require_same_weights(run, policy.weights)
        if policy.spec.limits is None:  # an old policy, which was saved without interlock limits
            frames = [list(sample.images.values()) for sample in load_calibration_samples(run, policy.spec)]
            policy.validator = ObservationValidator(policy.spec, calibrate_on_frames(frames))
        options = backend, config.precision, str(policy.dtype), config.annotate.parser, dict(config.interlocks)
        policy.description["fingerprint"] = digest(policy.weights, *options)
        policy.description["weights"] = policy.weights
        policy.speed_up(load_calibration_samples(run, policy.spec) if config.precision in QUANTISED else ())
        return policy

    @classmethod
    def eager(cls, run: Run, with_dynamics: bool = False) -> Self:
        """Loads the policy of an open run as plain PyTorch, with no quantisation, compilation or CUDA graph.

        `with_dynamics` keeps the dynamics module as `policy.dynamics`, for scoring its forecasts.
        """
        if pick_device(run.config).type == "cuda":
            gc.collect()  # a policy has reference cycles, so an earlier one may still hold GPU memory
        weights = run.weights()
        header, spec, model = load_trained(run)
        perception = Perception.load(run.artifact(1)) if header.config.components.object_interface else None
        _require_same_weights(run, weights)
        local_settings = {name: getattr(run.config, name) for name in LOCAL_SETTINGS}
        dynamics = model.dynamics if with_dynamics else None
        policy = cls(header.config.model_copy(update=local_settings), spec, model, perception)
        forget_backbone()  # The policy has its own copies, and may run for days.
        policy.run = run
        policy.weights = weights
        policy.dynamics = dynamics.to(policy.device) if dynamics else None
        return policy

    def save(self, folder: str | Path, with_observations: bool = False) -> None:
        """Writes the policy to `folder` in the Hugging Face Hub's layout, with its weights as they were trained.

        `folder` must be absent or empty. The weights are copied from the run, so this raises an error if training has
        replaced them since loading. `with_observations` adds the training frames that quantisation needs.
        """
        _require_same_weights(self.run, self.weights)
        save_policy(self.run, Path(folder).expanduser(), with_observations)

    @cached_property
    def description(self) -> dict[str, Any]:
        """What a robot's program needs to know about the policy, such as its cameras and rate, as plain values."""
        return self.spec.description()

    @property
    def cameras(self) -> list[str]:
        """The names of the cameras whose frames every call needs."""
        return list(self.spec.cameras)

    @property
    def horizon(self) -> int:
        """The number of actions in a chunk."""
        return self.spec.horizon

    def start(
        self, instruction: str, phrases: Sequence[str] | None = None, seed: int | None = None, interlocks: bool = True
    ) -> Rollout:
        """Begins an episode. `phrases` names the task's objects, and `seed` makes the noise repeatable.

        Without `phrases`, an instruction about known objects gets their phrases from training. Any other goes to the
        parser, in the episode's first call whose observation has no fault.

        With `interlocks=False` the policy acts on any input. Use that for recordings, and never for a robot.
        """
        validate_instruction(instruction)
        self.prepare_instruction(instruction)
        if phrases is None:
            ordered = self.instructions.known_phrases(instruction)
        else:
            validate_phrases(phrases)
            ordered = self.instructions.vocabulary.in_slot_order(phrases, instruction)
        queries = None if ordered is None else self.instructions.embed_phrases(tuple(ordered))
        monitor = InterlockMonitor(self.validator, self.config.interlocks if interlocks else NO_INTERLOCKS)
        return Rollout(self, instruction, ordered, queries, monitor, seed)

    @torch.inference_mode()
    def act(
        self,
        rollouts: Sequence[Rollout],
        images: Sequence[Mapping[str, Any]],
        states: Sequence[Any],
        committed: Sequence[Any] | None = None,
        noise: Sequence[Any] | None = None,
    ) -> np.ndarray:
        """Does `Rollout.act` for several episodes in one batch, and returns float32 [len(rollouts), horizon, A]."""
        committed = [None] * len(rollouts) if committed is None else committed
        noise = [None] * len(rollouts) if noise is None else noise
        lengths = {len(rollouts), len(set(rollouts)), len(images), len(states), len(committed), len(noise)}
        if len(lengths) != 1 or {rollout.policy for rollout in rollouts} != {self}:
            raise ObjDreamError(
                "the batch is not valid: list each rollout once, use only rollouts that this policy started, and give "
                "one set of images and one state for each rollout"
            )
        results = self.runner.act(zip(rollouts, images, states, committed, noise, strict=True))
        for rollout, result in zip(rollouts, results, strict=True):
            attention = self.attention(result) if rollout.detail and rollout.detail != "masks" else None
            rollout.details = rollout.describe_objects(attention) if rollout.detail else []
        return np.stack([result.actions for result in results])

    def attention(self, result: CallResult) -> list[float] | None:
        """Runs a call's VLM again, and returns the fraction of the action prompt's attention that each slot got.

        The fractions are means over all layers and heads. The result is None for a policy without routing, and when
        a back end runs the VLM.
        """
        inputs, episode = result.inputs
        memory = result.outputs.memory
        estimates = result.outputs.objects
        is_exported = "backbone" in self.runner.steps.exported
        if is_exported or not (self.model.routers and memory and estimates and episode.queries):
            return None
        objects = ObjectInputs(memory.identity, estimates.state, episode.queries.valid)
        by_layer: list[Tensor] = []
        with (
            self.runner.model_lock,
            torch.compiler.set_stance("force_eager") if is_compiled(self.config) else nullcontext(),
        ):
            vision_features = self.model.backbone.encode_images(inputs.views.movedim(-1, 2) / 255)
            state = inputs.state.to(self.device)
            self.model.context(episode.text, vision_features, state, objects, memory.identity_keys, by_layer)
        return torch.stack(by_layer).mean(0)[0, : self.model.slots].tolist()

    def prepare_instruction(self, instruction: str) -> None:
        """Encodes and caches an instruction now, so that no robot waits for that work.

        Raises an error if the instruction is blank, or has more than `vlm.instruction_tokens` tokens.
        """
        self.instructions.prefill(instruction)

    def parse(self, instruction: str, frame: np.ndarray | None) -> list[str]:
        """Finds an instruction's object phrases with the parser, and returns them in slot order.

        `frame` is the external camera's first frame, or None to parse the text alone.
        """
        with self._parser_lock:
            phrases = self.parser(instruction, frame)
        return self.instructions.vocabulary.in_slot_order(phrases, instruction)

    @cached_property
    def parser(self) -> Callable[[str, np.ndarray | None], list[str]]:
        """The model that finds object phrases in an instruction. It is loaded when it is first needed."""
        from objdream.core.models.parser import PhraseParser

        locate_model(self.config.annotate.parser)  # any download happens outside the lock, so that it delays no call
        # While transformers builds a model it changes torch's default dtype for every thread, so no call may run.
        with self.runner.model_lock:
            # The parser runs on the CPU, because the `paper` preset's parser and policy do not fit in 24 GB together.
            return PhraseParser(self.config.model_copy(update={"device": "cpu", "precision": "auto"}))

    def speed_up(self, observations: Sequence[CalibrationSample] = ()) -> None:
        """Applies quantisation, compilation and CUDA graphs, as the settings and the device allow.

        Quantisation is refused if `observations` is empty, or if it moves an action on them by over 2% of its range.
        A policy that is compiled or on a GPU is then warmed up.
        """
        if self.config.precision in QUANTISED:
            self._quantise(observations)
        compiled = is_compiled(self.config)
        if compiled:
            compile_submodules(
                nn.ModuleList(filter(None, [self.model, self.perception])), *COMPILED_MODULES, EncoderStep, Patches
            )
        if self.device.type == "cuda":
            self.runner.use_cuda_graphs()
        self.instructions.prefill.cache_clear()
        if compiled or self.device.type == "cuda":
            self.warm_up()

    def warm_up(self, batch: int = 1) -> None:
        """Runs a few calls with this batch size, so that no robot waits for compilation during an episode."""
        instruction, images, state = synthetic_sample(self.spec)
        phrases = self.spec.phrases.most_common_phrases(instruction)
        rollouts = [self.start(instruction, phrases, interlocks=False) for _ in range(batch)]
        for _ in range(3):
            self.act(rollouts, [images] * batch, [state] * batch)

    def _quantise(self, observations: Sequence[CalibrationSample]) -> None:
        from objdream.vla.inference import quantisation  # torchao is slow to import

        precision = self.config.precision
        is_exported = "backbone" in self.runner.steps.exported
        quantisation.require_quantisable(precision, self.device, is_exported, bool(observations))
        before = self.seeded_actions(observations)
        quantisation.quantise_vlm(self.model, self.config, self.device)
        after = self.seeded_actions(observations)
        cause = f"precision {precision}"
        self.quantisation_error = check_action_change(before, after, self.spec, cause, "leave precision unset")

    def seeded_actions(self, observations: Sequence[CalibrationSample]) -> np.ndarray:
        """Returns a chunk for each observation, with the same noise every time."""
        self.instructions.prefill.cache_clear()
        rollouts = [
            self.start(instruction, self.spec.phrases.most_common_phrases(instruction) or [], seed, interlocks=False)
            for seed, (instruction, *_) in enumerate(observations)
        ]
        images = [sample.images for sample in observations]
        return self.act(rollouts, images, [sample.state for sample in observations])


def _require_same_weights(run: Run, weights: dict[str, str]) -> None:
    """Raises an error if training has replaced the run's weights, so that parts of two policies are never mixed.

    `weights` has the hashes that `run.weights()` returned when the policy was loaded.
    """
    if run.weights() != weights:
        raise ObjDreamError(
            f"the policy in {run.folder} has been replaced, so its weight files are no longer those that this program "
            "opened: load the policy again",
            ErrorCode.OUT_OF_DATE,
        )
