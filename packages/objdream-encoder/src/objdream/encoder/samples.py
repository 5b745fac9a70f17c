"""Draws stage 1's batches, which hold the backbone features and the targets of augmented windows of frames."""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from objdream.core.config.schema import ROBOT_SLOTS
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.defaults import choose_horizon
from objdream.core.data.phrases import slot_indices
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.annotations import Annotation
from objdream.core.storage.run import Run
from objdream.core.train.augmentation import Augmentation, draw_seeds
from objdream.core.train.cache import CachedArrays, CacheFiles
from objdream.core.train.frame_cache import FrameStore, frame_files
from objdream.encoder.absence import absent_phrases, blank_like, erase, mixed_phrase
from objdream.encoder.backgrounds import random_background
from objdream.encoder.model import Queries
from objdream.encoder.pasting import are_distinct, paste
from objdream.encoder.perception import Perception
from objdream.encoder.targets import Targets, draw_windows, mask_targets, resized_masks

FRAME_CACHE = "encoder frames"
MAX_DEPTH = 16  # A batch row keeps at most this many recent windows for reuse.
CACHED_ANNOTATIONS = 64
# The frames of one window are similar, so single frames teach more for each pass of the backbone.
SINGLE_FRAME_PROBABILITY = 0.6
MAX_ABSENT_PHRASES = 2  # A window asks for at most this many everyday things that are not in the dataset.
MAX_BORROWED_PHRASES = 4  # A window uses at most this many phrases from other episodes.
PASTE_PROBABILITY = 0.7  # A borrowed phrase's object is pasted in with this probability, and is otherwise absent.


class EncoderBatch(NamedTuple):
    """A stage 1 batch of B windows. The windows differ in length, so their F frames are concatenated."""

    stages: list[Tensor]  # The features [F, H, W, C] of each backbone stage.
    queries: Queries  # [F, N, ...]
    reference: Tensor  # [F, N, width]: the visual references d_i
    targets: Targets  # [F, N, ...]
    present: Tensor  # bool [B, T]: where each window has a frame, with F true entries in all
    images: list[Tensor]  # The newest frame [3, S, S] of each window, for the pictures in the log.


class _Window(NamedTuple):
    """One augmented window after the backbone has run. `episode` is a position in `WindowSampler.episodes`."""

    episode: int
    present: Tensor
    queries: Queries
    targets: Targets
    stages: list[Tensor]
    image: Tensor


def window_depth(reuse: int) -> int:
    """Returns how many of its most recent windows a batch row keeps and draws from.

    `reuse` is the number of training steps after which a row gets a new window.
    """
    return min(MAX_DEPTH, 2 * reuse - 1)


def masked_lengths(dataset: Dataset, annotations: Mapping[int, Annotation], stride: int = 1) -> dict[Episode, int]:
    """Returns for each episode the number of frames up to its last trusted mask.

    Only every `stride`th frame is considered. An episode with no trusted mask in those frames is left out.
    """
    lengths = {}
    for episode in dataset:
        masked = np.flatnonzero(annotations[episode.index].trusted[::stride].any(1))
        if masked.size:
            lengths[episode] = int(masked[-1]) * stride + 1
    return lengths


def encoder_frame_files(run: Run, dataset: Dataset, annotations: Mapping[int, Annotation], camera: str) -> CacheFiles:
    """Returns the file paths of stage 1's cache of decoded frames. Nothing is computed or written."""
    stride = run.config.stage1.frame_stride or 1
    lengths = masked_lengths(dataset, annotations, stride)
    return frame_files(run, FRAME_CACHE, lengths, [camera], run.config.encoder.image_size, stride)[0]


class WindowSampler:
    """The source of stage 1's batches.

    The frozen backbone costs far more than the encoder. So each batch row gets a new window only once in `reuse` steps,
    and in every step it draws one of its most recent windows. A window is determined by the seed, its row and its step,
    so a checkpoint does not need to store any windows.

    In the methods, `episode` is a position in `self.episodes`, which lists the dataset's indices of the episodes that
    have trusted masks.
    """

    def __init__(
        self,
        run: Run,
        dataset: Dataset,
        annotations: Mapping[int, Annotation],
        perception: Perception,
        distributed: DistributedContext,
        held_out: Collection[int] = (),
    ) -> None:
        self.config = run.config
        self.perception = perception
        self.device = perception.encoder.grid.device
        self.horizon = choose_horizon(run.config, dataset)
        self.stride = run.config.stage1.frame_stride or 1
        lengths = masked_lengths(dataset, annotations, self.stride)
        self.episodes = [episode.index for episode in lengths]
        phrases = []
        reference_keys = {}
        # For each phrase, the (episode, track) pairs from which its object can be cut out and pasted.
        self.donors: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        for position, episode in enumerate(lengths):
            annotation = annotations[episode.index]
            for track in np.flatnonzero((annotation.trusted & annotation.visible)[:: self.stride].any(0)).tolist():
                phrase = annotation.objects[track]
                if phrase.role == "object" and episode.index not in held_out:
                    self.donors[phrase.text].append((position, track))
            phrases.append(annotation.objects)
            video = episode.fingerprint(annotation.camera)
            reference_keys[episode] = [(video, annotation.fingerprint, perception.config.model_dump())]
        self._annotation = functools.lru_cache(CACHED_ANNOTATIONS)(lambda episode: annotations[self.episodes[episode]])
        self.is_held_out = np.isin(self.episodes, list(held_out))
        if self.is_held_out.all():
            raise ObjDreamError(
                "no training episode has masks that can be trusted: accept or correct the tracks in `objdream review`",
                ErrorCode.INVALID_DATASET,
            )
        self.lengths = np.array(list(lengths.values()))
        self.starts = np.cumsum(self.lengths) - self.lengths
        size = perception.config.image_size
        self.frames = FrameStore(run, FRAME_CACHE, lengths, [annotation.camera], size, distributed, self.stride)
        self.queries = perception.embedder.queries(phrases)
        known = {phrase.text for objects in phrases for phrase in objects if phrase.role == "object"}
        self.absent = absent_phrases(perception.embedder.embed_all, sorted(known))
        files = CacheFiles(run, "annotated references", reference_keys, dict.fromkeys(lengths, 1))
        files.fill(distributed, lambda episode: [{"d": self._reference(self.episodes.index(episode.index))}])
        zeros = np.zeros(len(lengths), int)
        self.references = torch.from_numpy(CachedArrays(files).read("d", np.arange(len(lengths)), zeros, zeros))
        self.caches = [self.frames.files, files]

        # The frames of one episode are similar, so an episode's sampling weight is only the square root of its length.
        self.cumulative_weights = {
            is_held_out: np.cumsum(np.sqrt(self.lengths) * (self.is_held_out == is_held_out))
            for is_held_out in (False, True)
        }
        self.reuse = run.config.stage1.reuse
        self.depth = window_depth(self.reuse)
        self._cached_new_windows = functools.lru_cache((self.depth + 1) * self.reuse + 4)(self._new_windows)

    def batch(
        self, step: int, size: int, rng: np.random.Generator, rows: np.ndarray, held_out: bool = False
    ) -> EncoderBatch:
        """Returns the given `rows` of this step's batch, which has `size` rows across all processes.

        With `held_out`, the windows come from the held-out episodes, and are never reused.
        """
        if held_out:
            return self._collate(self._make_windows([[2, step, row] for row in rows], held_out))
        # Steps count from `reuse` - 1 here, so that every row already has a window in the first step.
        now = step + self.reuse - 1
        row_indices = tuple(rows.tolist())
        latest = now - (now + rows) % self.reuse  # The step in which each row last got a new window.
        ages = (rng.random(size)[rows] * np.minimum(self.depth, latest // self.reuse + 1)).astype(int)
        # Every step that can still be drawn from is fetched, oldest first, so the LRU cache drops only the older steps.
        oldest = max(0, now - self.depth * self.reuse + 1)
        windows = {made: self._cached_new_windows(made, row_indices) for made in range(oldest, now + 1)}
        chosen_steps = latest - ages * self.reuse
        return self._collate([windows[made][row] for made, row in zip(chosen_steps, row_indices, strict=True)])

    def _new_windows(self, step: int, rows: tuple[int, ...]) -> dict[int, _Window]:
        """Returns a new window for each of the rows that is due one in this step."""
        due = [row for row in rows if (step + row) % self.reuse == 0]
        if not due:
            return {}
        return dict(zip(due, self._make_windows([[0, step, row] for row in due], held_out=False), strict=True))

    def _collate(self, windows: Sequence[_Window]) -> EncoderBatch:
        """Concatenates the windows into one batch on the device."""

        def concatenate(groups: Sequence[Sequence[Tensor]]) -> list[Tensor]:
            return [torch.cat(tensors).to(self.device) for tensors in zip(*groups, strict=True)]

        frame_episodes = [window.episode for window in windows for _ in window.targets.labelled]
        return EncoderBatch(
            stages=concatenate([window.stages for window in windows]),
            queries=Queries(*concatenate([window.queries for window in windows])),
            reference=self.references[frame_episodes].to(self.device),
            targets=Targets(*concatenate([window.targets for window in windows])),
            present=torch.stack([window.present for window in windows]).to(self.device),
            images=[window.image for window in windows],
        )

    @torch.no_grad()
    def _make_windows(self, seeds: Sequence[Sequence[int]], held_out: bool) -> list[_Window]:
        """Draws and augments one window for each seed, and runs the backbone on all of them together."""
        weights = self.cumulative_weights[held_out]
        windows = []
        window_images = []
        for seed in seeds:
            rng = np.random.default_rng([self.config.seed, 0, *seed])
            episode = int(np.searchsorted(weights, rng.random() * weights[-1], side="right"))
            newest = rng.integers(self.lengths[[episode]])
            [frames] = draw_windows(newest, self.config.encoder.window, self.horizon, rng)
            if rng.random() < SINGLE_FRAME_PROBABILITY:
                frames[:-1] = -1
            present = frames >= 0
            images, queries, targets = self._augment(episode, frames[present] // self.stride * self.stride, rng)
            windows.append(_Window(episode, torch.from_numpy(present), queries, targets, stages=[], image=images[-1]))
            window_images.append(images)
        lengths = [len(images) for images in window_images]
        for stage in self.perception.step.backbone(torch.cat(window_images)):
            for window, features in zip(windows, stage.split(lengths), strict=True):
                window.stages.append(features)
        return windows

    def _read(self, episode: int, frames: np.ndarray) -> tuple[Annotation, Tensor, Tensor]:
        """Returns an episode's annotation, and the images [T, 3, S, S] and masks [T, objects, S, S] of `frames`."""
        annotation = self._annotation(episode)
        images = self.frames[self.starts[episode] + frames][:, 0].to(self.device) / 255
        return annotation, images, resized_masks(annotation, frames, self.config.encoder.image_size, self.device)

    def _augment(self, episode: int, frames: np.ndarray, rng: np.random.Generator) -> tuple[Tensor, Queries, Targets]:
        """Returns the augmented images [T, 3, S, S] of one window, with its queries and targets."""
        config = self.config.encoder
        stage = self.config.stage1
        annotation, images, masks = self._read(episode, frames)
        trusted = annotation.trusted[frames]
        has_random_background = rng.random() < stage.background_share
        if has_random_background:
            background = random_background(config.image_size, rng).to(self.device)
            images = torch.lerp(background, images, masks.amax(1, keepdim=True))

        extra_queries: list[Tensor] = []  # The phrase embedding of each mask that is added to `masks`.
        borrowed = self._borrowed_phrases(annotation, rng) if rng.random() < stage.pasted_share else []
        for phrase in borrowed:
            donor, track = self.donors[phrase][rng.integers(len(self.donors[phrase]))]
            with_donor = F.pad(masks, (0, 0, 0, 0, 0, 1))
            if rng.random() < PASTE_PROBABILITY:
                donor_image, donor_mask = self._cut_out(donor, track, rng)
                images, with_donor = paste(images, masks, donor_image, donor_mask, rng)
            # A real background may contain the borrowed object without a label, so the phrase is not queried there.
            if has_random_background:
                masks = with_donor
                extra_queries.append(self._embedding(donor, track))
        if rng.random() < stage.absent_share:
            count = int(rng.integers(1, MAX_ABSENT_PHRASES + 1))
            masks = F.pad(masks, (0, 0, 0, 0, 0, count))
            extra_queries += [mixed_phrase(self.absent, rng) for _ in range(count)]

        # Objects vanish from a random frame on, so that the temporal stage learns not to rely on the earlier frames.
        start = rng.integers(len(frames))
        erasable = np.flatnonzero(trusted.all(0))
        if rng.random() < stage.erased_share and len(erasable):
            images[start:], masks[start:] = erase(images[start:], masks[start:], rng.choice(erasable), rng)
        augmentation = Augmentation.draw(stage.augment, rng)
        images = augmentation.apply(images, draw_seeds(rng))
        if rng.random() < stage.blank_share:
            images[start:] = blank_like(images[start:], rng)
            masks[start:] = 0

        # The extra queries take the slots that the episode does not use, as far as there is room.
        text = self.queries.text[episode].clone()
        valid = self.queries.valid[episode].clone()
        spare_slots = np.flatnonzero(~valid[:-ROBOT_SLOTS].numpy())[: len(extra_queries)].tolist()
        for slot, embedding in zip(spare_slots, extra_queries, strict=False):
            text[slot] = embedding
            valid[slot] = True
        slots = [*slot_indices(annotation.objects, config.slots), *spare_slots]
        labelled = np.pad(trusted, ((0, 0), (0, len(spare_slots))), constant_values=True)
        masks = augmentation.warp(masks[:, : len(slots)])
        targets = mask_targets(masks, labelled, slots, config.slots, config.image_size // 4)
        return images, Queries(text.expand(len(frames), -1, -1), valid.expand(len(frames), -1)), targets

    def _borrowed_phrases(self, annotation: Annotation, rng: np.random.Generator) -> list[str]:
        """Draws a few phrases of other episodes that are distinct from this episode's phrases and from each other."""
        known = list(self.donors)
        borrowed: list[str] = []
        for index in rng.choice(len(known), min(len(known), MAX_BORROWED_PHRASES), replace=False):
            if all(are_distinct(known[index], other) for other in (*annotation.phrases, *borrowed)):
                borrowed.append(known[index])
        return borrowed

    def _cut_out(self, episode: int, track: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Returns a random frame [3, S, S] in which a track's object is visible, and the object's mask [S, S]."""
        annotation = self._annotation(episode)
        areas = (annotation.geometry[:, track, -1] * annotation.trusted[:, track])[:: self.stride]
        # Only the half of the frames in which the object is least hidden is used.
        clear = self.stride * np.flatnonzero(areas >= np.median(areas[areas > 0]))
        _, images, masks = self._read(episode, rng.choice(clear, 1))
        return images[0], masks[0, track]

    def _embedding(self, episode: int, track: int) -> Tensor:
        """Returns the phrase embedding [E] of one track in an episode."""
        objects = self._annotation(episode).objects
        return self.queries.text[episode, slot_indices(objects, self.config.encoder.slots)[track]]

    @torch.no_grad()
    def _reference(self, episode: int) -> np.ndarray:
        """Returns the visual references d_i [1, N, width], pooled over the annotated first-frame masks (Appendix A).

        A slot that has no trusted, visible mask in the first frame gets zeros.
        """
        slots = self.config.encoder.slots
        annotation, image, masks = self._read(episode, np.zeros(1, int))
        trusted = torch.from_numpy(annotation.trusted[:1]).to(self.device)
        references = np.zeros((1, slots, self.perception.widths.reference), np.float32)
        found = self.perception.reference(image, masks, masks.flatten(2).any(2) & trusted)
        references[:, slot_indices(annotation.objects, slots)] = found.cpu().numpy()
        return references
