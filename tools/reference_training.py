"""The three stages as StarVLA would train them: the baseline of `bench_train.py`.

Each sample is decoded from video and passed through the frozen models, the VLM is transformers' own, on whole batches,
and each noise draw gets its own copy of the context. The loop, the fused optimiser and the losses are ObjDream's, and
there is no language head, all of which favours the baseline.
"""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from objdream.core.data.dataset import Episode
from objdream.core.models.images import resize_frames
from objdream.core.models.layers import fourier
from objdream.core.train.augmentation import Augmentation
from objdream.core.train.memory import MemoryFootprint
from objdream.encoder.model import ObjectState, Queries
from objdream.encoder.targets import Targets, resized_masks, slot_targets
from objdream.encoder.training import EncoderStage
from objdream.vla.model.backbones.pretrained import TokenizedInstruction, initial_vlm
from objdream.vla.model.backbones.routed import Context
from objdream.vla.model.backbones.vision import Sam2Vision
from objdream.vla.model.expert import FlowNoise
from objdream.vla.model.network import STATE_OCTAVES, ObjDream, Observation
from objdream.vla.model.tokens import ObjectInputs
from objdream.vla.train.stages import ExpertStage, JointStage
from reference import Reference, StockHiera

_LOADERS = ThreadPoolExecutor(torch.get_num_threads())


class Decoded:
    """In the place of a `FrameStore`. Frames of one episode that follow each other share a seek."""

    def __init__(self, episodes: Sequence[Episode], cameras: Sequence[str], size: int) -> None:
        self.episodes = episodes
        self.cameras = cameras
        self.size = size
        self.bounds = np.cumsum([0, *map(len, episodes)])

    def __getitem__(self, frames: np.ndarray) -> Tensor:
        episodes = np.searchsorted(self.bounds, frames, side="right") - 1
        runs = np.split(frames, np.flatnonzero((np.diff(episodes) != 0) | (np.diff(frames) <= 0)) + 1)
        return torch.cat(list(_LOADERS.map(self._read, runs)))

    def _read(self, frames: np.ndarray) -> Tensor:
        at = np.searchsorted(self.bounds, frames[0], side="right") - 1
        rows = frames - self.bounds[at]
        wanted = np.isin(np.arange(rows[0], rows[-1] + 1), rows)
        streams = (self.episodes[at].stream(camera, rows[0]) for camera in self.cameras)
        return torch.stack([resize_frames(itertools.compress(each, wanted), self.size) for each in streams], dim=1)


class ReferenceEncoderStage(EncoderStage):
    def prepare(self) -> None:
        self.set("stage1.reuse", 1)
        super().prepare()
        self.perception.step.backbone = StockHiera(self.config).to(self.device, self.dtype)
        self.sampler.frames = Decoded(self.dataset.episodes, [self.data.camera], self.config.encoder.image_size)
        self.sampler.references = self

    @torch.no_grad()
    def __getitem__(self, episodes: list[int]) -> Tensor:
        """d_i for each frame, computed for each episode among them."""
        distinct, inverse = np.unique(episodes, return_inverse=True)
        _, images, masks = zip(*(self.sampler._read(each, np.zeros(1, int)) for each in distinct), strict=True)
        masks = torch.cat(masks)
        found = self.perception.reference(torch.cat(images), masks, masks.flatten(2).any(2))
        return torch.nn.functional.pad(found, (0, 0, 0, self.config.encoder.slots - found.shape[1]))[inverse]


class LiveSlots:
    """In the place of a `SlotCache`."""

    def __init__(self, stage: Any) -> None:
        self.stage = stage
        self.perception = stage.perception
        self.sampler = stage.sampler
        self.perception.step.backbone = StockHiera(stage.config).to(stage.device, stage.dtype)
        self.frames = Decoded(stage.dataset.episodes, [stage.data.camera], stage.config.encoder.image_size)
        self.queries = stage.sampler.slots.queries

    def _draws(self, episode: np.ndarray, copy: np.ndarray) -> Augmentation:
        return Augmentation(*(part[episode * self.sampler.copies + copy] for part in self.sampler.augmentations))

    @torch.no_grad()
    def objects(self, episode: np.ndarray, copy: np.ndarray, window: np.ndarray, first: np.ndarray) -> ObjectInputs:
        perception = self.perception
        device = self.stage.device
        numbers = np.column_stack([first, window])
        owner = np.nonzero(numbers >= 0)[0]
        present = torch.from_numpy(numbers >= 0).to(device)
        images = self._draws(episode[owner], copy[owner]).apply(
            self.frames[numbers[numbers >= 0]][:, 0].to(device) / 255, [0]
        )
        frames = perception.step.frame(images, Queries(*(part[episode[owner]].to(device) for part in self.queries)))
        slots = frames.slots.new_zeros(*numbers.shape, *frames.slots.shape[1:])
        slots[present] = frames.slots
        queries = Queries(*(part[episode].to(device) for part in self.queries))
        firsts = np.searchsorted(owner, range(len(first)))
        alone, state = (
            perception.encoder.newest(slots[:, span], present[:, span]) for span in (slice(1), slice(1, None))
        )
        reference = perception.predicted_reference(images[firsts], frames.mask_logits[firsts], alone, queries.valid)
        return ObjectInputs(perception.encoder.identity(queries, reference), ObjectState(*state), queries.valid)

    def targets(self, copy: np.ndarray, frames: np.ndarray, action_mask: Tensor) -> Targets:
        stage = self.stage
        config = self.stage.config
        made = []
        for n, episode in enumerate(self.sampler.episode_of[frames[:, 0]]):
            annotation = stage.data.annotations[stage.dataset[episode].index]
            rows = frames[n] - self.sampler.bounds[episode]
            masks = resized_masks(annotation, rows, config.encoder.image_size, stage.device)
            draw = self._draws(episode, copy[n : n + 1])
            made.append(slot_targets(annotation, rows, masks, draw, config.encoder, config.policy.mask_size))
        masks, geometry, labelled = (torch.stack(part).to(stage.device) for part in zip(*made, strict=True))
        return Targets(masks, geometry, labelled & action_mask[..., None])


def stock_policy(stage: Any) -> ObjDream:
    """And it has the stage's sampler do without its caches."""
    vlm = initial_vlm(stage.config.vlm)
    model = ObjDream(stage.config, stage.spec, vlm)
    reference = Reference(stage.config, stage.spec, model, vlm.to(stage.device))
    shared_loss = model.expert.loss

    def context(instruction: TokenizedInstruction, seen: Observation) -> tuple[Context, Tensor | None]:
        state = model.state_token(fourier(seen.state, STATE_OCTAVES))[:, None]
        block = model.tokens(
            seen.objects, torch.cat([model.backbone.mean_embedding(instruction)[:, None], state], dim=1)
        )
        inserted = torch.cat([state, block.tokens], dim=1)
        valid = torch.nn.functional.pad(block.valid, (1, 0), value=True)
        layers, keys, _ = reference.hidden_states(instruction, seen.images, inserted, valid, seen.objects)
        return Context(torch.stack(layers), keys), block.importance

    def loss(context: Context, actions: Tensor, action_mask: Tensor, flow: FlowNoise) -> Tensor:
        draws = flow.time.shape[1]
        mask, actions, action_mask = (each.repeat_interleave(draws, 0) for each in (context.mask, actions, action_mask))
        repeated = Context(context.layers.repeat_interleave(draws, 1), mask)
        return shared_loss(repeated, actions, action_mask, FlowNoise(*(each.flatten(0, 1)[:, None] for each in flow)))

    model.uncached_context = context
    model.expert.loss = loss
    stage.sampler.views = Decoded(stage.dataset.episodes, stage.spec.views, stage.config.vlm.image_size)
    stage.sampler.slots = LiveSlots(stage)
    stage.sampler.features = None
    if isinstance(model.backbone.vision, Sam2Vision):
        model.backbone.vision.load_frozen(stage.dtype)
    return model.to(stage.device)


class ReferenceJointStage(JointStage):
    def footprint(self) -> MemoryFootprint:
        """It keeps more of each sample, and has no checkpointing."""
        sample = (own := super().footprint()).sample_bytes * 1.5
        return own._replace(sample_bytes=sample, checkpointed_bytes=sample)

    def prepare(self) -> None:
        super().prepare()
        del self.model
        self.model = stock_policy(self)


class ReferenceExpertStage(ExpertStage):
    def prepare(self) -> None:
        super().prepare()
        del self.policy, self.model
        self.policy = stock_policy(self).requires_grad_(False)
        self.model = self.policy.expert.requires_grad_(True)

    def losses(self, batch: Any, progress: float) -> dict[str, Tensor]:
        samples, flow = batch
        context, _ = self.policy.uncached_context(samples.instruction, samples.observation)
        return {"action": self.model.loss(context, samples.padded_actions(), samples.action_mask, flow)}


REFERENCE_STAGES = {1: ReferenceEncoderStage, 2: ReferenceJointStage, 3: ReferenceExpertStage}
