"""A trained policy, and its rollouts. A rollout owns its episode's state, and nothing else does."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from objdream.core.artifacts import read_tensors
from objdream.core.config import Config
from objdream.core.errors import ObjDreamError
from objdream.core.nn.device import pick_device, pick_dtype
from objdream.core.nn.images import resize
from objdream.core.nn.pretrained import load_weights
from objdream.core.phrases import MAX_PHRASE_CHARS, mention_order
from objdream.core.plugins import load_plugin
from objdream.core.run import Run
from objdream.encoder.model import ObjectState, Queries
from objdream.encoder.perception import History, Perception
from objdream.vla.inputs import checked_images, checked_numbers
from objdream.vla.model import ObjDream, Observation
from objdream.vla.spec import PolicySpec
from objdream.vla.store import last_stage, load_stage2
from objdream.vla.tokens import Objects
from objdream.vla.vlm import Instruction, Tokenizer


class Policy:
    """`encode`, `contextualise` and `denoise` take tensors and give tensors, so a back end can replace them."""

    def __init__(self, config: Config, spec: PolicySpec, model: ObjDream, perception: Perception | None) -> None:
        self.config, self.spec, self.device, self.dtype = config, spec, pick_device(config), pick_dtype(config)
        model.dynamics = None
        self.model = model.place(self.device, self.dtype)
        self.perception = perception.place(self.device, self.dtype).requires_grad_(False) if perception else None
        self.tokenizer = Tokenizer(config.vlm)
        self.encode: Callable[..., Sequence[Tensor]] | None = perception.step if perception else None
        self.contextualise: Callable[..., Any] = model.context
        self.denoise: Callable[..., Tensor] = model.expert

    @classmethod
    def load(cls, run: str | Path, backend: str = "torch", device: str = "auto", precision: str = "auto") -> Self:
        """The policy in a run folder. `backend` is `torch`, or `onnx` or `trt` after `objdream export`."""
        return cls.from_run(Run.open(run, {"device": device, "precision": precision}), backend)

    @classmethod
    def from_run(cls, run: Run, backend: str = "torch") -> Self:
        """On the device and in the precision of the run's settings."""
        header, spec, model = load_stage2(run)
        if last_stage(run) == 3:
            run.require(3)
            load_weights(model.expert, read_tensors(run.artifact(3), "pt"), run.artifact(3), assign=True)
        perception = Perception.load(run.artifact(1)) if header.config.components.object_interface else None
        here = {name: getattr(run.config, name) for name in ("device", "precision", "annotate")}
        policy = cls(header.config.model_copy(update=here), spec, model, perception)
        if backend != "torch":
            load_plugin("backends", backend)(run, policy)
        return policy

    @property
    def cameras(self) -> list[str]:
        return list(self.spec.cameras)

    @property
    def horizon(self) -> int:
        return self.spec.horizon

    def start(self, instruction: str, phrases: Sequence[str] | None = None, seed: int | None = None) -> "Rollout":
        """Begin an episode. `phrases` names its objects; `seed` makes the noise repeatable."""
        return Rollout(self, instruction, phrases, seed)

    @cached_property
    def parser(self) -> Callable[[str, np.ndarray], list[str]]:
        from objdream.core.nn.parser import PhraseParser

        # On the CPU, since the `paper` parser and policy do not fit in 24 GB together.
        return PhraseParser(self.config.model_copy(update={"device": "cpu", "precision": "auto"}))


class _Memory(NamedTuple):
    """What an episode's first frame settles, and its history since."""

    identity: Tensor
    addresses: list[Tensor]
    history: History


class Rollout:
    def __init__(self, policy: Policy, instruction: str, phrases: Sequence[str] | None, seed: int | None) -> None:
        if not isinstance(instruction, str):
            raise ObjDreamError(f"the instruction must be text, and is {type(instruction).__name__}")
        self.policy, self.instruction = policy, instruction
        tokens = policy.tokenizer([instruction], policy.config.vlm.instruction_tokens)
        with torch.inference_mode():
            self._prefix = policy.model.backbone.prefill(Instruction(*(part.to(policy.device) for part in tokens)))
        self.phrases = policy.spec.phrases.settled(instruction) if phrases is None else _in_order(phrases, instruction)
        """None until the parser has seen the first frame."""
        self._queries: Queries | None = None
        if policy.perception and self.phrases is not None:
            self._queries = self._embed(policy.perception, self.phrases)
        self._rng = np.random.default_rng(seed)
        self._memory: _Memory | None = None

    @torch.inference_mode()
    def act(self, images: Mapping[str, Any], state: Any, committed: Any = None, noise: Any = None) -> np.ndarray:
        """The next actions, float32 [horizon, A], in the dataset's units and within its range.

        `images` holds uint8 [H, W, 3] RGB by camera. `committed` [k, A] fixes the first k actions, for a chunk that
        must join one still running. `noise` [horizon, A] replaces the random draw. A refused call changes nothing.
        """
        policy, spec = self.policy, self.policy.spec
        frames = checked_images(spec, images)
        state = checked_numbers("state", state, (len(spec.states),))
        given, is_committed = self._committed(committed, state)
        noise = (
            self._rng.standard_normal(given.shape) if noise is None else checked_numbers("noise", noise, given.shape)
        )

        pictures = {camera: self._tensor(frame) for camera, frame in frames.items()}
        objects, memory = self._perceive(pictures[spec.external_camera], frames[spec.external_camera])
        views = torch.stack([resize(picture, policy.config.vlm.image_size) for picture in pictures.values()], dim=1)
        seen = Observation(views / 255, self._tensor(spec.states.normalise(state)), objects)
        context, _ = policy.contextualise(self._prefix, memory.addresses if memory else [], seen)
        chunk = policy.denoise(*context, *map(self._tensor, (noise.astype(np.float32), given, is_committed)))
        actions = chunk[0].cpu().numpy()
        if not np.isfinite(actions).all():
            raise ObjDreamError(
                "the policy computed NaN or infinite actions, so none are returned: its weights are bad"
            )
        self._memory = memory
        return spec.restore_actions(actions, state)

    def _perceive(self, picture: Tensor, frame: np.ndarray) -> tuple[Objects | None, _Memory | None]:
        policy, perception, memory = self.policy, self.policy.perception, self._memory
        if perception is None or policy.encode is None:
            return None, None
        if self._queries is None:
            self.phrases = policy.parser(self.instruction, frame)
            self._queries = self._embed(perception, self.phrases)
        queries, image = self._queries, resize(picture, perception.config.image_size) / 255
        history = memory.history if memory else perception.empty_history(1)
        *parts, mask_logits, slots, present = policy.encode(image, *queries, *history)
        # Copied, since a back end may write its next outputs into the same memory.
        state, history = ObjectState(*parts), History(slots.clone(), present.clone())
        if memory is None:
            reference = perception.predicted_reference(image, mask_logits, state, queries.valid)
            identity = perception.encoder.identity(queries, reference)
            memory = _Memory(identity, policy.model.addresses(identity, queries.valid), history)
        return Objects(memory.identity, state, queries.valid), memory._replace(history=history)

    def _embed(self, perception: Perception, phrases: Sequence[str]) -> Queries:
        queries = perception.embedder.queries([self.policy.spec.phrases.with_grippers(phrases)])
        return Queries(*(part.to(self.policy.device) for part in queries))

    def _committed(self, committed: Any, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Normalised actions [horizon, A], and which of them are given."""
        spec, count = self.policy.spec, 0 if committed is None else len(committed)
        if count >= spec.horizon:
            raise ObjDreamError(f"{count} actions are committed, which leaves none of {spec.horizon} to predict")
        given = np.zeros((spec.horizon, len(spec.actions)), np.float32)
        if count:
            given[:count] = spec.normalise_actions(checked_numbers("committed", committed, given[:count].shape), state)
        return given, np.arange(spec.horizon) < count

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array)[None].to(self.policy.device)


def _in_order(phrases: Sequence[str], instruction: str) -> list[str]:
    if isinstance(phrases, str) or not all(isinstance(each, str) and each.strip() for each in phrases):
        raise ObjDreamError(f"phrases must be a list of names, such as ['red cup', 'plate'], and is {phrases!r:.80}")
    if any(len(phrase) > MAX_PHRASE_CHARS for phrase in phrases):
        raise ObjDreamError(f"a phrase is over {MAX_PHRASE_CHARS} characters: name the object in a few words")
    return [phrases[at] for at in mention_order(phrases, instruction)]
