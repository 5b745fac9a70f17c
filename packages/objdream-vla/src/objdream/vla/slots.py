"""The frozen encoder's outputs for training, cached for a few fixed augmentations of each episode."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from objdream.core.annotations import Annotation
from objdream.core.config import Config
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.defaults import choose_augmentations
from objdream.core.masks import GEOMETRY_WIDTH
from objdream.core.nn.augment import Augmentation, draw_seeds
from objdream.core.nn.cache import cached
from objdream.core.nn.images import resize_each
from objdream.core.nn.team import Team
from objdream.core.run import Run
from objdream.encoder.frozen import cached_queries
from objdream.encoder.model import ObjectState, Queries
from objdream.encoder.perception import Perception
from objdream.encoder.targets import Targets, resized_masks, slot_targets
from objdream.vla.tokens import Objects

CHUNK_FRAMES = 32


def fixed_augmentations(config: Config, dataset: Dataset) -> Augmentation:
    """Draw `copy` of the episode at `position` is row `position * augmentations + copy`."""
    rng = np.random.default_rng([config.seed, 0])
    return Augmentation.draw(config.stage2.augment, rng, len(dataset) * choose_augmentations(config, dataset))


def reference_frames(config: Config, dataset: Dataset) -> np.ndarray:
    """bool [frames]: those that can start an episode. DINOv2 is too costly for all, so it sees a spread of them."""
    share = config.stage2.single_frame_share
    starts = np.diff(np.floor(np.arange(sum(map(len, dataset)) + 1) * share)) > 0
    starts[np.cumsum([0, *map(len, dataset)])[:-1]] = True
    return starts


def slot_cache_bytes(config: Config, frames: int) -> float:
    """Of one augmentation, with a reference as wide as DINOv2-base's."""
    slot = 4 * (config.encoder.width + 2 * GEOMETRY_WIDTH) + config.policy.mask_size**2 + 1
    return frames * config.encoder.slots * (slot + 4 * 768 * config.stage2.single_frame_share)


class SlotCache:
    """Frames are numbered through the whole dataset. The spatial stage is stored, and the temporal stage runs live."""

    def __init__(
        self,
        run: Run,
        dataset: Dataset,
        annotations: Mapping[int, Annotation],
        perception: Perception,
        key: object,
        team: Team,
        self_labelling: bool = True,
    ):
        """With `self_labelling`, the encoder's own predictions are the targets wherever a frame has no mask."""
        self.self_labelling = self_labelling
        self.copies = choose_augmentations(run.config, dataset)
        self.config, self.dataset, self.annotations, self.perception = run.config, dataset, annotations, perception
        self.device = perception.encoder.grid.device
        phrases = [annotations[episode.index].objects for episode in dataset]
        self.queries = cached_queries(run, team, perception.embedder, phrases, "phrases")
        self.has_reference = reference_frames(run.config, dataset)
        self.starts = np.flatnonzero(self.has_reference)
        rows = dict.fromkeys(("slots", *Targets._fields), len(self.has_reference))
        rows["references"] = len(self.starts)
        settings = run.config.stage2.model_dump(include={"augment", "single_frame_share"})
        key = key, settings, self.copies, self_labelling, run.config.seed, run.config.policy.mask_size
        self.arrays = cached(run, team, "object slots", key, rows, self._pieces)  # each [rows, augmentations, N, ...]

    @torch.no_grad()
    def objects(self, episode: np.ndarray, copy: np.ndarray, window: np.ndarray, first: np.ndarray) -> Objects:
        """For B samples: `window` [B, T] is negative where short, and the reference is taken from frame `first`."""
        queries = Queries(*(part[episode].to(self.device) for part in self.queries))
        slots = self._read("slots", window.clip(0), copy[:, None])
        state = self.perception.encoder.newest(slots, torch.from_numpy(window >= 0).to(self.device))
        reference = self._read("references", np.searchsorted(self.starts, first), copy)
        return Objects(self.perception.encoder.identity(queries, reference), state, queries.valid)

    def targets(self, copy: np.ndarray, frames: np.ndarray, in_episode: Tensor) -> Targets:
        """[B, steps, N, ...] for `frames` [B, steps]."""
        masks, geometry, labelled = (self._read(field, frames, copy[:, None]) for field in Targets._fields)
        return Targets(masks / 255, geometry, labelled & in_episode[..., None])

    def _read(self, field: str, rows: np.ndarray, copy: np.ndarray) -> Tensor:
        return torch.from_numpy(self.arrays[field][rows, copy]).to(self.device)

    def _pieces(self) -> Iterator[dict[str, np.ndarray]]:
        copies = self.copies
        draws, done = fixed_augmentations(self.config, self.dataset), 0
        for position, episode in enumerate(self.dataset):
            annotation, rng = self.annotations[episode.index], np.random.default_rng([self.config.seed, position])
            queries = Queries(*(part[position : position + 1].to(self.device) for part in self.queries))
            for frames, images in _chunks(episode, annotation.camera, self.perception.config.image_size):
                starts = torch.from_numpy(self.has_reference[done : done + len(frames)])
                masks = resized_masks(annotation, frames, self.perception.config.image_size, self.device)
                outputs = []
                for row in range(position * copies, (position + 1) * copies):
                    draw = Augmentation(*(part[row : row + 1] for part in draws))
                    encoded, predicted = self._encode(
                        draw.apply(images.to(self.device), draw_seeds(rng)), queries, starts
                    )
                    outputs.append(encoded | self._targets(annotation, frames, masks, draw, predicted))
                yield {field: torch.stack([each[field].cpu() for each in outputs], 1).numpy() for field in outputs[0]}
                done += len(frames)

    @torch.no_grad()
    def _encode(self, images: Tensor, queries: Queries, starts: Tensor) -> tuple[dict[str, Tensor], Targets]:
        """What is stored of the frames, and what the encoder makes of each on its own, in the form of targets."""
        queries = Queries(*(part.expand(len(images), *part.shape[1:]) for part in queries))
        frame = self.perception.step.frame(images, queries)
        alone = self.perception.encoder.newest(frame.slots[:, None], torch.ones_like(queries.valid[:, :1]))
        references = images.new_zeros(0, self.perception.config.slots, self.perception.widths.reference)
        if starts.any():
            state, regions = ObjectState(*(part[starts] for part in alone)), frame.mask_logits[starts]
            references = self.perception.predicted_reference(images[starts], regions, state, queries.valid[starts])
        masks = F.adaptive_avg_pool2d(frame.mask_logits.sigmoid(), self.config.policy.mask_size)
        shows = alone.visibility_logit[..., None] > 0
        predicted = Targets(masks * shows[..., None], alone.geometry * shows, queries.valid)
        return {"slots": frame.slots, "references": references}, Targets(*(part.cpu() for part in predicted))

    def _targets(
        self, annotation: Annotation, frames: np.ndarray, masks: Tensor, draw: Augmentation, predicted: Targets
    ) -> dict[str, Tensor]:
        targets = slot_targets(annotation, frames, masks, draw, self.perception.config, self.config.policy.mask_size)
        for own, other in zip(targets, predicted, strict=True) if self.self_labelling else ():
            own[~targets.labelled] = other[~targets.labelled]  # `labelled` itself comes last
        return targets._replace(masks=(255 * targets.masks).round().to(torch.uint8))._asdict()


def _chunks(episode: Episode, camera: str, size: int) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Frame numbers and images [n, 3, size, size] in 0..1, a few at a time."""
    stream = episode.stream(camera)
    for start in range(0, len(episode), CHUNK_FRAMES):
        images = resize_each(itertools.islice(stream, CHUNK_FRAMES), size) / 255
        yield start + np.arange(len(images)), images
