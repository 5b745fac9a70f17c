"""A trained policy: loading it, making it fast, and running the calls of its rollouts."""

import gc
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from objdream.core.config.schema import LOCAL_SETTINGS, QUANTISED, Config
from objdream.core.errors import ObjDreamError
from objdream.core.models.pretrained import locate_model
from objdream.core.plugins import load_plugin
from objdream.core.runtime.compilation import allow_recompilation, compile_parts, is_compiled
from objdream.core.runtime.device import pick_device, pick_dtype
from objdream.core.storage.run import Run
from objdream.core.utils.files import digest
from objdream.core.utils.hub import locate_policy
from objdream.encoder.frozen import Patches
from objdream.encoder.model import Queries
from objdream.encoder.perception import EncoderStep, Perception
from objdream.vla.inference.interlocks.calibration import calibrate_on_frames
from objdream.vla.inference.interlocks.monitor import ObservationValidator
from objdream.vla.inference.rollout import Rollout
from objdream.vla.inference.runner import EpisodeInputs, InferenceRunner, StepInputs, StepOutputs
from objdream.vla.inference.vocabulary import Vocabulary
from objdream.vla.model.backbones.pretrained import TokenizedInstruction, Tokenizer
from objdream.vla.model.backbones.routed import Prefix
from objdream.vla.model.dynamics import Dynamics
from objdream.vla.model.network import REPEATED, ObjDream
from objdream.vla.model.tokens import ObjectInputs
from objdream.vla.spec.interlock_limits import InterlockLimits
from objdream.vla.spec.policy_spec import PolicySpec
from objdream.vla.storage.calibration_samples import CalibrationSample, load_calibration_samples, synthetic_sample
from objdream.vla.storage.loading import load_trained
from objdream.vla.storage.saving import save_policy

MAX_BATCH = 32
LISTED_OBJECTS = 10  # in a message
REMEMBERED_PROMPTS = 64  # 21 MB each at the paper's size. No rollout holds its own, so that this bounds them all


class Policy:
    """It may be called from several threads, which take turns."""

    run: Run
    weights: dict[str, str]
    """The hash of each artifact that it was loaded from."""
    quantisation_error = 0.0
    """The most that quantising moved an action on the stored observations, as a share of its range."""
    dynamics: Dynamics | None = None
    """No call uses it. It is kept only for `objdream replay`."""

    def __init__(self, config: Config, spec: PolicySpec, model: ObjDream, perception: Perception | None) -> None:
        """Takes the modules over. Until `speed_up`, they run eagerly."""
        self.config, self.spec, self.device, self.dtype = config, spec, pick_device(config), pick_dtype(config)
        self.model = model.freeze(self.device, self.dtype)
        self.perception = perception.place(self.device, self.dtype).requires_grad_(False) if perception else None
        self.tokenizer, self.call = Tokenizer(config.vlm), InferenceRunner(self.model, self.perception, self.device)
        self.vocabulary = Vocabulary(spec.phrases)
        self.checks = ObservationValidator(spec, spec.limits or InterlockLimits())
        self.unknown_objects = lru_cache(REMEMBERED_PROMPTS)(self._unknown_objects)
        self.text = lru_cache(REMEMBERED_PROMPTS)(self._text)
        self.queries = lru_cache(REMEMBERED_PROMPTS)(self._queries)
        self._turn, self._parsing = threading.Lock(), threading.Lock()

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
        """From a run folder or a Hugging Face id. `backend` is `torch`, or `onnx` or `trt` after `objdream export`.

        `interlocks` can turn some off, as in `{"objects": False}`.
        """
        local = {"device": device, "precision": precision, "compile": compile, "interlocks": interlocks or {}}
        return cls.from_run(Run.open(locate_policy(run), local), backend)

    @classmethod
    def from_run(cls, run: Run, backend: str = "torch") -> Self:
        """On the device and in the precision of the run's settings, and ready for its first call."""
        policy = cls.eager(run)
        if backend != "torch":
            load_plugin("backends", backend)(run, policy)
            _require_same(run, policy.weights)
        if policy.spec.limits is None:
            frames = [list(stored.images.values()) for stored in load_calibration_samples(run, policy.spec)]
            policy.checks = ObservationValidator(policy.spec, calibrate_on_frames(frames))
        ways = backend, run.config.precision, str(policy.dtype), run.config.annotate.parser, dict(run.config.interlocks)
        policy.description["fingerprint"] = digest(policy.weights, *ways)
        policy.description["weights"] = policy.weights
        policy.speed_up(load_calibration_samples(run, policy.spec) if run.config.precision in QUANTISED else ())
        return policy

    @classmethod
    def eager(cls, run: Run, with_dynamics: bool = False) -> Self:
        if pick_device(run.config).type == "cuda":
            gc.collect()  # a policy that was dropped still holds its memory, since it refers to itself
        weights = run.weights()
        header, spec, model = load_trained(run)
        perception = Perception.load(run.artifact(1)) if header.config.components.object_interface else None
        _require_same(run, weights)
        here = {name: getattr(run.config, name) for name in LOCAL_SETTINGS}
        dynamics = model.dynamics if with_dynamics else None
        policy = cls(header.config.model_copy(update=here), spec, model, perception)
        policy.run = run
        policy.weights = weights
        policy.dynamics = dynamics.to(policy.device) if dynamics else None
        return policy

    def save(self, folder: str | Path, with_observations: bool = False) -> None:
        """As it was trained, in the Hugging Face Hub's layout."""
        _require_same(self.run, self.weights)
        save_policy(self.run, Path(folder).expanduser(), with_observations)

    def speed_up(self, observations: Sequence[CalibrationSample] = ()) -> None:
        """Quantise, compile and record, as the settings say. Quantising is checked on `observations`."""
        if self.config.precision in QUANTISED:
            from objdream.vla.inference.quantisation import quantise

            self.quantisation_error = quantise(self, observations)
        if compiled := is_compiled(self.config):
            compile_parts(nn.ModuleList(filter(None, [self.model, self.perception])), *REPEATED, EncoderStep, Patches)
        if self.device.type == "cuda":
            self.call.replay()
        self.text.cache_clear()
        if compiled or self.device.type == "cuda":
            self.warm_up()

    def warm_up(self, batch: int = 1) -> None:
        """Do now all that is done once for a batch size, so that no robot waits for it in mid-episode."""
        instruction, images, state = synthetic_sample(self.spec)
        phrases = self.spec.phrases.commonest(instruction)
        rollouts = [self.start(instruction, phrases, interlocks=False) for _ in range(batch)]
        for _ in range(3):
            self.act(rollouts, [images] * batch, [state] * batch)

    @cached_property
    def description(self) -> dict[str, Any]:
        return self.spec.description()

    @property
    def cameras(self) -> list[str]:
        return list(self.spec.cameras)

    @property
    def horizon(self) -> int:
        return self.spec.horizon

    def start(
        self, instruction: str, phrases: Sequence[str] | None = None, seed: int | None = None, interlocks: bool = True
    ) -> Rollout:
        """Begin an episode. `phrases` names its objects; `seed` makes the noise repeatable.

        Without `interlocks` it answers whatever it is shown, which suits recordings and no robot.
        """
        return Rollout(self, instruction, phrases, seed, interlocks)

    @torch.inference_mode()
    def act(
        self,
        rollouts: Sequence[Rollout],
        images: Sequence[Mapping[str, Any]],
        states: Sequence[Any],
        committed: Sequence[Any] | None = None,
        noise: Sequence[Any] | None = None,
    ) -> np.ndarray:
        """`Rollout.act` for several episodes at once: float32 [len(rollouts), horizon, A]."""
        columns = [
            rollouts,
            images,
            states,
            *([None] * len(rollouts) if each is None else each for each in (committed, noise)),
        ]
        if {len(each) for each in columns} != {len(set(rollouts))} or {each.policy for each in rollouts} != {self}:
            raise ObjDreamError("give rollouts of this policy, each once, and each its own images and state")
        asked = [rollout.ask(*rest) for rollout, *rest in zip(*columns, strict=True)]
        size, replies = 1 if self.call.replaced else MAX_BATCH, []  # exports take one row
        for at in range(0, len(asked), size):
            starting = any(rollout.is_new for rollout in rollouts[at : at + size])
            replies += self._run([each.inputs for each in asked[at : at + size]], starting)
        if not all(reply.actions.isfinite().all() for reply in replies):
            raise ObjDreamError(
                "the policy computed NaN or infinite actions, so none are returned: its weights are bad"
            )
        return np.stack(list(map(Rollout.take, rollouts, asked, replies)))

    def _run(self, rows: list[tuple[StepInputs, EpisodeInputs]], starting: bool) -> list[StepOutputs]:
        count = len(rows)
        if self.device.type == "cuda" or is_compiled(self.config):  # few sizes, since each is compiled and recorded
            rows = rows + rows[:1] * (2 ** (count - 1).bit_length() - count)
        request, episode = rows[0] if len(rows) == 1 else tree_map(_joined, *rows)
        with self._turn:
            allow_recompilation()
            actions, *rest = self.call.run(request, episode, starting)
            # Copied, since a graph or a back end writes its next outputs into the same memory.
            kept = [tree_map_only(Tensor, lambda each: each[n : n + 1].clone(), rest) for n in range(count)]  # noqa: B023
            return [StepOutputs(own, *each) for own, each in zip(actions.cpu().split(1), kept, strict=False)]

    def attention(self, request: StepInputs, episode: EpisodeInputs, reply: StepOutputs) -> list[float] | None:
        """The share of the action prompt's attention that each slot got in a call, over all layers and heads.

        None without routing, and where a back end has taken the VLM's place.
        """
        memory, seen, queries, watched = reply.memory, reply.seen, episode.queries, list[Tensor]()
        if not (self.model.routers and memory and seen and queries) or "backbone" in self.call.replaced:
            return None
        objects = ObjectInputs(memory.identity, seen.state, queries.valid)
        with self._turn, torch.compiler.set_stance("force_eager") if is_compiled(self.config) else nullcontext():
            vision_features = self.model.backbone.encode_images(request.views.movedim(-1, 2) / 255)
            self.model.context(
                episode.text, vision_features, request.state.to(self.device), objects, memory.addresses, watched
            )
        return torch.stack(watched).mean(0)[0, : self.model.slots].tolist()

    @torch.inference_mode()
    def _text(self, instruction: str) -> TokenizedInstruction | Prefix:
        # Padded to the limit, so that every instruction has the one shape.
        with self._turn:
            tokens = self.tokenizer([instruction], self.config.vlm.instruction_tokens)
            prefix = self.call.prefill(TokenizedInstruction(*(part.to(self.device) for part in tokens)))
            return tree_map_only(Tensor, torch.clone, prefix)

    @torch.inference_mode()
    def _queries(self, phrases: tuple[str, ...]) -> Queries | None:
        if self.perception is None:
            return None
        with self._turn:
            names = [self.vocabulary.trained_name(phrase) for phrase in phrases]
            queries = self.perception.embedder.queries([self.spec.phrases.with_grippers(names)])
        return Queries(*(part.to(self.device) for part in queries))

    def _unknown_objects(self, phrases: tuple[str, ...]) -> str | None:
        """Returns why the policy cannot know these objects, if it cannot."""
        known = ", ".join(sorted(self.vocabulary.slots)[:LISTED_OBJECTS])
        if unknown := [phrase for phrase in phrases if not self.vocabulary.knows(phrase)]:
            return f"the policy was never trained on {unknown[0]!r}, but on objects such as {known}"
        if not phrases and all(all(lists) for lists in self.spec.phrases.entries.values()):
            return f"the instruction names no object, and the policy was trained on objects such as {known}"
        return None

    def parse(self, instruction: str, frame: np.ndarray | None) -> list[str]:
        with self._parsing:
            phrases = self.parser(instruction, frame)
        return self.vocabulary.in_slot_order(phrases, instruction)

    @cached_property
    def parser(self) -> Callable[[str, np.ndarray | None], list[str]]:
        from objdream.core.models.parser import PhraseParser

        locate_model(self.config.annotate.parser)  # a download must hold up no call
        # While transformers builds a model it changes torch's default dtype, for every thread, so no call may run.
        with self._turn:
            # On the CPU, since the `paper` parser and policy do not fit in 24 GB together.
            return PhraseParser(self.config.model_copy(update={"device": "cpu", "precision": "auto"}))


def _require_same(run: Run, weights: dict[str, str]) -> None:
    """Training may replace a run's policy at any moment, and parts of two policies must never be put together."""
    if run.weights() != weights:
        raise ObjDreamError(f"the policy in {run.folder} has been replaced since loading began: load it again")


def _joined(*rows: Tensor | None) -> Tensor | None:
    return None if rows[0] is None else torch.cat([each for each in rows if each is not None])
