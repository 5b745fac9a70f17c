"""The frozen encoder's outputs for training, cached for a few fixed augmentations of each episode."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from objdream.core.config.schema import Config
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.defaults import choose_augmentations
from objdream.core.data.masks import GEOMETRY_WIDTH
from objdream.core.models.images import resize_frames
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.annotations import Annotation
from objdream.core.storage.run import Run
from objdream.core.train.augmentation import Augmentation, draw_seeds
from objdream.core.train.cache import CachedArrays, CacheFiles, FrameGrid
from objdream.encoder.model import ObjectState, Queries
from objdream.encoder.perception import Perception
from objdream.encoder.targets import Targets, resized_masks, slot_targets
from objdream.vla.model.tokens import ObjectInputs

CHUNK_FRAMES = 32
TARGET_TOLERANCE = (
    0.25  # A cached frame can be a forecast's target if it is early by at most this fraction of the look-ahead.
)


def episode_rng(config: Config, episode: Episode, *purpose: int) -> np.random.Generator:
    """Returns a random generator seeded by the episode's content, so that adding episodes does not change it.

    `purpose` has further seed numbers, which give each use of an episode a separate random stream.
    """
    return np.random.default_rng([config.seed, int(episode.rows_hash, 16), *purpose])


def fixed_augmentation(config: Config, episode: Episode, copy: int) -> Augmentation:
    """Returns the episode's fixed augmentation number `copy`."""
    return Augmentation.draw(config.stage2.augment, episode_rng(config, episode, 0, copy))


def cached_rows(config: Config, episode: Episode) -> range:
    """Returns the episode's rows whose frames are cached."""
    return range(0, len(episode), config.stage2.frame_stride or 1)


def reference_rows(config: Config, episode: Episode) -> np.ndarray:
    """Returns the rows for which the objects' visual references are cached, which needs a slow pass of DINOv2.

    They are the first row, and an evenly spaced fraction `stage2.single_frame_share` of the cached rows.
    """
    rows = np.array(cached_rows(config, episode))
    is_chosen = np.diff(np.floor(np.arange(len(rows) + 1) * config.stage2.single_frame_share)) > 0
    is_chosen[0] = True
    return rows[is_chosen]


def augmented_files(run: Run, name: str, dataset: Dataset, keys: Sequence[object]) -> CacheFiles:
    """Returns the paths of a cache with a file for each episode and fixed augmentation. Nothing is computed.

    `name` is the cache's name. `keys` has a value for each episode, which must change whenever its cached data would.
    """
    config = run.config
    settings = config.seed, config.stage2.augment.model_dump(), config.stage2.frame_stride or 1
    copies = range(choose_augmentations(config, dataset))
    named = {
        episode: [(key, episode.rows_hash, settings, copy) for copy in copies]
        for episode, key in zip(dataset, keys, strict=True)
    }
    return CacheFiles(run, name, named, {episode: len(cached_rows(config, episode)) for episode in dataset})


def slot_files(run: Run, dataset: Dataset, annotations: Mapping[int, Annotation], key: object) -> CacheFiles:
    """Returns the file paths of the cache of the encoder's outputs. `key` identifies the encoder's weights."""
    settings = run.config.stage2.single_frame_share, run.config.policy.mask_size
    keys = []
    for episode in dataset:
        annotation = annotations[episode.index]
        keys.append((key, settings, episode.fingerprint(annotation.camera), annotation.fingerprint))
    return augmented_files(run, "object slots", dataset, keys)


def slot_cache_bytes(config: Config, frames: int) -> float:
    """Estimates the slot cache's bytes for one augmentation, assuming references as wide as DINOv2-base's."""
    slot = 4 * (config.encoder.width + 2 * GEOMETRY_WIDTH) + config.policy.mask_size**2 + 1
    return frames * config.encoder.slots * (slot + 4 * 768 * config.stage2.single_frame_share)


class SlotCache:
    """The encoder's outputs and the dynamics module's targets for every cached frame.

    Frame numbers run across episodes.

    Only the output of the encoder's spatial stage is stored. Its temporal stage runs whenever a batch is made.
    """

    def __init__(
        self,
        run: Run,
        dataset: Dataset,
        annotations: Mapping[int, Annotation],
        perception: Perception,
        key: object,
        distributed: DistributedContext,
        self_labelling: bool = True,
    ) -> None:
        """Fills the cache. With `self_labelling`, the encoder's predictions are the targets where a frame has no mask.

        `key` identifies the encoder's weights.
        """
        self.self_labelling = self_labelling
        self.copies = choose_augmentations(run.config, dataset)
        self.config = run.config
        self.annotations = annotations
        self.perception = perception
        self.device = perception.encoder.grid.device
        self.positions = {episode: position for position, episode in enumerate(dataset)}
        self.queries = perception.embedder.queries([annotations[episode.index].objects for episode in dataset])
        self.grid = FrameGrid(map(len, dataset), run.config.stage2.frame_stride or 1)
        firsts = zip(self.grid.bounds, dataset, strict=False)
        self.starts = np.concatenate([first + reference_rows(run.config, episode) for first, episode in firsts])
        self.has_reference = np.isin(np.arange(self.grid.bounds[-1]), self.starts)
        self.files = slot_files(run, dataset, annotations, key if self_labelling else (key, "annotations only"))
        self.files.fill(distributed, self._compute)
        self.arrays = CachedArrays(self.files)

    @torch.no_grad()
    def objects(self, episode: np.ndarray, copy: np.ndarray, window: np.ndarray, first: np.ndarray) -> ObjectInputs:
        """Returns the policy's object inputs for B samples.

        `window` [B, T] has the frames that the encoder sees, and is negative where there are fewer than T. The visual
        references are taken from the frame `first` [B]. `episode` [B] has positions in the dataset, and `copy` [B] says
        which of the episode's fixed augmentations to read.
        """
        queries = Queries(*(part[episode].to(self.device) for part in self.queries))
        slots = self._read("slots", np.maximum(window, first[:, None]), copy)
        state = self.perception.encoder.newest(slots, torch.from_numpy(window >= 0).to(self.device))
        rows = np.searchsorted(self.starts, first) - np.searchsorted(self.starts, self.grid.bounds[episode])
        reference = torch.from_numpy(self.arrays.read("references", episode, copy, rows)).to(self.device)
        return ObjectInputs(self.perception.encoder.identity(queries, reference), state, queries.valid)

    def targets(self, copy: np.ndarray, frames: np.ndarray, in_episode: Tensor) -> Targets:
        """Returns the targets [B, steps, N, ...] for `frames` [B, steps], whose first column is the present frame.

        An uncached frame gets the targets of the last cached frame before it. A target is unlabelled if that frame is
        too early (`TARGET_TOLERANCE`), or if `in_episode` [B, steps] is false. `copy` [B] says which of the episode's
        fixed augmentations to read.
        """
        masks, geometry, labelled = (self._read(field, frames, copy) for field in Targets._fields)
        is_near = frames - self.grid.snapped(frames) <= TARGET_TOLERANCE * (frames - frames[:, :1])
        is_usable = in_episode & torch.from_numpy(is_near).to(self.device)
        return Targets(masks / 255, geometry, labelled & is_usable[..., None])

    def _read(self, field: str, frames: np.ndarray, copy: np.ndarray) -> Tensor:
        """Returns the cached `field` [B, K, ...] for `frames` [B, K]. A sample's K frames must be from one episode."""
        episodes, rows = self.grid.locate(frames)
        return torch.from_numpy(self.arrays.read(field, episodes[:, 0], copy, rows)).to(self.device)

    def _compute(self, episode: Episode) -> list[dict[str, np.ndarray]]:
        annotation = self.annotations[episode.index]
        position = self.positions[episode]
        size = self.perception.config.image_size
        queries = Queries(*(part[position : position + 1].to(self.device) for part in self.queries))
        draws = [fixed_augmentation(self.config, episode, copy) for copy in range(self.copies)]
        noise = [episode_rng(self.config, episode, 1, copy) for copy in range(self.copies)]
        pieces: list[list[dict[str, Tensor]]] = [[] for _ in draws]
        for frames, images in _chunks(episode, annotation.camera, cached_rows(self.config, episode), size):
            starts = torch.from_numpy(self.has_reference[self.grid.bounds[position] + frames])
            masks = resized_masks(annotation, frames, size, self.device)
            for draw, rng, chunks in zip(draws, noise, pieces, strict=True):
                encoded, predicted = self._encode(draw.apply(images.to(self.device), draw_seeds(rng)), queries, starts)
                outputs = encoded | self._targets(annotation, frames, masks, draw, predicted)
                chunks.append({field: values.cpu() for field, values in outputs.items()})
        return [
            {field: torch.cat([chunk[field] for chunk in chunks]).numpy() for field in chunks[0]} for chunks in pieces
        ]

    @torch.no_grad()
    def _encode(self, images: Tensor, queries: Queries, starts: Tensor) -> tuple[dict[str, Tensor], Targets]:
        """Returns the slots and references to cache, and the encoder's single-frame predictions as targets."""
        queries = Queries(*(part.expand(len(images), *part.shape[1:]) for part in queries))
        frame = self.perception.step.frame(images, queries)
        alone = self.perception.encoder.newest(frame.slots[:, None], torch.ones_like(queries.valid[:, :1]))
        references = images.new_zeros(0, self.perception.config.slots, self.perception.widths.reference)
        if starts.any():
            state = ObjectState(*(part[starts] for part in alone))
            regions = frame.mask_logits[starts]
            references = self.perception.predicted_reference(images[starts], regions, state, queries.valid[starts])
        masks = F.adaptive_avg_pool2d(frame.mask_logits.sigmoid(), self.config.policy.mask_size)
        shows = alone.visibility_logit[..., None] > 0
        predicted = Targets(masks * shows[..., None], alone.geometry * shows, queries.valid)
        return {"slots": frame.slots, "references": references}, Targets(*(part.cpu() for part in predicted))

    def _targets(
        self, annotation: Annotation, frames: np.ndarray, masks: Tensor, draw: Augmentation, predicted: Targets
    ) -> dict[str, Tensor]:
        targets = slot_targets(annotation, frames, masks, draw, self.perception.config, self.config.policy.mask_size)
        if self.self_labelling:
            unlabelled = ~targets.labelled
            for annotated, prediction in zip(targets, predicted, strict=True):
                annotated[unlabelled] = prediction[unlabelled]
        return targets._replace(masks=(255 * targets.masks).round().to(torch.uint8))._asdict()


def _chunks(episode: Episode, camera: str, rows: range, size: int) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yields rows and their images [n, 3, size, size] in 0..1, a few at a time."""
    stream = episode.sample(camera, rows)
    for start in range(0, len(rows), CHUNK_FRAMES):
        chunk = np.array(rows[start : start + CHUNK_FRAMES])
        yield chunk, resize_frames(itertools.islice(stream, len(chunk)), size) / 255
