"""Stage 1's batches: augmented windows, passed through the frozen backbone, with their targets."""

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
from objdream.core.errors import ObjDreamError
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.annotations import Annotation
from objdream.core.storage.run import Run
from objdream.core.train.augmentation import Augmentation, draw_seeds
from objdream.core.train.cache import CachedArrays, CacheFiles
from objdream.core.train.frame_cache import FrameStore, frame_files
from objdream.encoder.absence import absent_phrases, blank_like, erase, mixed_phrase
from objdream.encoder.model import Queries
from objdream.encoder.pasting import are_distinct, paste
from objdream.encoder.perception import Perception
from objdream.encoder.targets import Targets, draw_windows, mask_targets, resized_masks

FRAME_CACHE = "encoder frames"
MAX_DEPTH = 16
REMEMBERED_ANNOTATIONS = 64
SINGLE_FRAME_SHARE = 0.6  # frames of one window are alike, so single frames teach more for each pass of the backbone
MOST_ABSENT_PHRASES = 2
MOST_BORROWED = 4  # phrases of other episodes, in one window
PASTED_SHARE = 0.7  # of those. The others are absent


class EncoderBatch(NamedTuple):
    """F frames, which make up B windows."""

    stages: list[Tensor]  # each [F, H, W, C]
    queries: Queries  # [F, N, ...]
    reference: Tensor  # [F, N, width]
    targets: Targets  # [F, N, ...]
    present: Tensor  # bool [B, T]: F of them are true
    images: list[Tensor]  # each window's newest frame [3, S, S], to draw on


class _Window(NamedTuple):
    episode: int
    present: Tensor
    queries: Queries
    targets: Targets
    stages: list[Tensor]
    image: Tensor


def window_depth(reuse: int) -> int:
    """How many of a row's last windows are kept to draw among."""
    return min(MAX_DEPTH, 2 * reuse - 1)


def masked_lengths(dataset: Dataset, annotations: Mapping[int, Annotation], stride: int = 1) -> dict[Episode, int]:
    """Returns how far each episode has trusted masks. One that has none in every `stride`th frame is left out."""
    lengths = {}
    for episode in dataset:
        if (masked := np.flatnonzero(annotations[episode.index].trusted[::stride].any(1))).size:
            lengths[episode] = int(masked[-1]) * stride + 1
    return lengths


def encoder_frame_files(run: Run, dataset: Dataset, annotations: Mapping[int, Annotation], camera: str) -> CacheFiles:
    stride = run.config.stage1.frame_stride or 1
    lengths = masked_lengths(dataset, annotations, stride)
    return frame_files(run, FRAME_CACHE, lengths, [camera], run.config.encoder.image_size, stride)[0]


class WindowSampler:
    """The backbone costs far more than the encoder, so each row of a batch gets a new window only every `reuse` steps,
    and otherwise draws among its last few. A window follows from its row and step alone, so none needs saving."""

    def __init__(
        self,
        run: Run,
        dataset: Dataset,
        annotations: Mapping[int, Annotation],
        perception: Perception,
        distributed: DistributedContext,
        held_out: Collection[int] = (),
    ) -> None:
        self.config, self.perception = run.config, perception
        self.device = perception.encoder.grid.device
        self.horizon = choose_horizon(run.config, dataset)
        self.stride = run.config.stage1.frame_stride or 1
        lengths = masked_lengths(dataset, annotations, self.stride)
        self.episodes = [episode.index for episode in lengths]
        phrases = []
        reference_keys = {}
        # By phrase: each episode and track that shows its object.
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
        self._annotation = functools.lru_cache(REMEMBERED_ANNOTATIONS)(lambda at: annotations[self.episodes[at]])
        self.is_held_out = np.isin(self.episodes, list(held_out))
        if self.is_held_out.all():
            raise ObjDreamError("no episode has masks that can be trusted: look at them with `objdream review`")
        self.lengths = np.array(list(lengths.values()))
        self.starts = np.cumsum(self.lengths) - self.lengths
        size = perception.config.image_size
        self.frames = FrameStore(run, FRAME_CACHE, lengths, [annotation.camera], size, distributed, self.stride)
        self.queries = perception.embedder.queries(phrases)
        known = {phrase.text for own in phrases for phrase in own if phrase.role == "object"}
        self.absent = absent_phrases(perception.embedder.embed_all, sorted(known))
        files = CacheFiles(run, "annotated references", reference_keys, dict.fromkeys(lengths, 1))
        files.fill(distributed, lambda episode: [{"d": self._reference(self.episodes.index(episode.index))}])
        zeros = np.zeros(len(lengths), int)
        self.references = torch.from_numpy(CachedArrays(files).read("d", np.arange(len(lengths)), zeros, zeros))
        self.caches = [self.frames.files, files]

        # Frames of one episode are alike, so an episode counts for less than its length.
        self.bounds = {kind: np.cumsum(np.sqrt(self.lengths) * (self.is_held_out == kind)) for kind in (False, True)}
        self.reuse = run.config.stage1.reuse
        self.depth = window_depth(self.reuse)
        self._renewed = functools.lru_cache((self.depth + 1) * self.reuse + 4)(self._renew)

    def batch(
        self, step: int, size: int, rng: np.random.Generator, rows: np.ndarray, held_out: bool = False
    ) -> EncoderBatch:
        """These `rows` of a batch of `size`."""
        if held_out:
            return self._joined(self._windows([[2, step, row] for row in rows], held_out))
        # Steps count from `reuse` - 1 here, so that every row has a window from the first.
        now, own = step + self.reuse - 1, tuple(rows.tolist())
        latest = now - (now + rows) % self.reuse
        ages = (rng.random(size)[rows] * np.minimum(self.depth, latest // self.reuse + 1)).astype(int)
        # All that can still be drawn are touched, oldest first, so that the cache drops only those that cannot.
        made = {at: self._renewed(at, own) for at in range(max(0, now - self.depth * self.reuse + 1), now + 1)}
        return self._joined([made[at][row] for at, row in zip(latest - ages * self.reuse, own, strict=True)])

    def _renew(self, at: int, rows: tuple[int, ...]) -> dict[int, _Window]:
        due = [row for row in rows if (at + row) % self.reuse == 0]
        return dict(zip(due, self._windows([[0, at, row] for row in due], False) if due else (), strict=True))

    def _joined(self, windows: Sequence[_Window]) -> EncoderBatch:
        episodes = [each.episode for each in windows for _ in each.targets.labelled]
        return EncoderBatch(
            [torch.cat(stage) for stage in zip(*(each.stages for each in windows), strict=True)],
            Queries(*(torch.cat(part).to(self.device) for part in zip(*(w.queries for w in windows), strict=True))),
            self.references[episodes].to(self.device),
            Targets(*(torch.cat(part).to(self.device) for part in zip(*(w.targets for w in windows), strict=True))),
            torch.stack([each.present for each in windows]).to(self.device),
            [each.image for each in windows],
        )

    @torch.no_grad()
    def _windows(self, seeds: Sequence[Sequence[int]], held_out: bool) -> list[_Window]:
        episodes, numbers, drawn, bounds = [], [], [], self.bounds[held_out]
        for seed in seeds:
            rng = np.random.default_rng([self.config.seed, 0, *seed])
            episodes.append(episode := int(np.searchsorted(bounds, rng.random() * bounds[-1], side="right")))
            [row] = draw_windows(rng.integers(self.lengths[[episode]]), self.config.encoder.window, self.horizon, rng)
            if rng.random() < SINGLE_FRAME_SHARE:
                row[:-1] = -1
            numbers.append(row)
            drawn.append(self._draw(episode, row[row >= 0] // self.stride * self.stride, rng))
        pictures = [images for images, _, _ in drawn]
        stages = self.perception.step.backbone(torch.cat(pictures))
        pieces = zip(*(stage.split(list(map(len, pictures))) for stage in stages), strict=True)
        return [
            _Window(episode, torch.from_numpy(row >= 0), queries, targets, list(own), images[-1])
            for episode, row, (images, queries, targets), own in zip(episodes, numbers, drawn, pieces, strict=True)
        ]

    def _read(self, episode: int, frames: np.ndarray) -> tuple[Annotation, Tensor, Tensor]:
        annotation = self._annotation(episode)
        images = self.frames[self.starts[episode] + frames][:, 0].to(self.device) / 255
        return annotation, images, resized_masks(annotation, frames, self.config.encoder.image_size, self.device)

    def _draw(self, episode: int, frames: np.ndarray, rng: np.random.Generator) -> tuple[Tensor, Queries, Targets]:
        config = self.config.encoder
        stage = self.config.stage1
        annotation, images, masks = self._read(episode, frames)
        trusted = annotation.trusted[frames]
        is_replaced = rng.random() < stage.background_share
        if is_replaced:
            images = torch.lerp(_pattern(config.image_size, rng).to(self.device), images, masks.amax(1, keepdim=True))

        # A real background may hold any known object unlabelled, so other episodes' phrases are not asked of it.
        asked: list[Tensor] = []  # the embeddings of the tracks that are added to `masks`
        for phrase in self._borrowed_phrases(annotation, rng) if rng.random() < stage.pasted_share else ():
            donor, track = self.donors[phrase][rng.integers(len(self.donors[phrase]))]
            with_donor = F.pad(masks, (0, 0, 0, 0, 0, 1))
            if rng.random() < PASTED_SHARE:
                images, with_donor = paste(images, masks, *self._cut_out(donor, track, rng), rng)
            if is_replaced:
                masks = with_donor
                asked.append(self._embedding(donor, track))
        if rng.random() < stage.absent_share:
            count = int(rng.integers(1, MOST_ABSENT_PHRASES + 1))
            masks = F.pad(masks, (0, 0, 0, 0, 0, count))
            asked += [mixed_phrase(self.absent, rng) for _ in range(count)]

        # Things vanish from some frame on, so that the temporal stage learns not to go by the earlier ones.
        start = rng.integers(len(frames))
        erasable = np.flatnonzero(trusted.all(0))
        if rng.random() < stage.erased_share and len(erasable):
            images[start:], masks[start:] = erase(images[start:], masks[start:], rng.choice(erasable), rng)
        augmentation = Augmentation.draw(stage.augment, rng)
        images = augmentation.apply(images, draw_seeds(rng))
        if rng.random() < stage.blank_share:
            images[start:] = blank_like(images[start:], rng)
            masks[start:] = 0

        text, valid = (part[episode].clone() for part in self.queries)
        spare = np.flatnonzero(~valid[:-ROBOT_SLOTS].numpy())[: len(asked)].tolist()
        for slot, embedding in zip(spare, asked, strict=False):
            text[slot] = embedding
            valid[slot] = True
        slots = [*slot_indices(annotation.objects, config.slots), *spare]
        labelled = np.pad(trusted, ((0, 0), (0, len(spare))), constant_values=True)
        masks = augmentation.warp(masks[:, : len(slots)])
        targets = mask_targets(masks, labelled, slots, config.slots, config.image_size // 4)
        return images, Queries(text.expand(len(frames), -1, -1), valid.expand(len(frames), -1)), targets

    def _borrowed_phrases(self, annotation: Annotation, rng: np.random.Generator) -> list[str]:
        """Returns a few phrases of other episodes, which name neither this episode's objects nor each other's."""
        known = list(self.donors)
        borrowed: list[str] = []
        for at in rng.choice(len(known), min(len(known), MOST_BORROWED), replace=False):
            if all(are_distinct(known[at], other) for other in (*annotation.phrases, *borrowed)):
                borrowed.append(known[at])
        return borrowed

    def _cut_out(self, episode: int, track: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Returns a frame [3, S, S] in which a track's object shows, and its mask [S, S]."""
        annotation = self._annotation(episode)
        areas = (annotation.geometry[:, track, -1] * annotation.trusted[:, track])[:: self.stride]
        clear = self.stride * np.flatnonzero(areas >= np.median(areas[areas > 0]))  # the less hidden half
        _, images, masks = self._read(episode, rng.choice(clear, 1))
        return images[0], masks[0, track]

    def _embedding(self, episode: int, track: int) -> Tensor:
        objects = self._annotation(episode).objects
        return self.queries.text[episode, slot_indices(objects, self.config.encoder.slots)[track]]

    @torch.no_grad()
    def _reference(self, episode: int) -> np.ndarray:
        """Returns the episode's d_i [1, N, width], pooled over its annotated first-frame regions (Appendix A)."""
        slots = self.config.encoder.slots
        annotation, image, masks = self._read(episode, np.zeros(1, int))
        shows = torch.from_numpy(annotation.trusted[:1]).to(self.device)
        references = np.zeros((1, slots, self.perception.widths.reference), np.float32)
        found = self.perception.reference(image, masks, masks.flatten(2).any(2) & shows)
        references[:, slot_indices(annotation.objects, slots)] = found.cpu().numpy()
        return references


def _pattern(size: int, rng: np.random.Generator) -> Tensor:
    """A background [1, 3, size, size] about one colour: random tiles or blotches, or a small motif that repeats."""
    cells, repeats = round(2 ** rng.uniform(1, 6)), 1
    if rng.random() < 0.5:
        cells, repeats = int(rng.integers(2, 6)), round(2 ** rng.uniform(2, 5))
    spread = rng.standard_normal((1, rng.choice([1, 3]), cells, cells))
    if rng.random() < 0.5:  # lines in place of spots
        spread = np.minimum(spread[..., :1], spread[..., :1, :])
    colours = torch.from_numpy(rng.random((1, 3, 1, 1)) + rng.uniform(0, 0.3) * spread).float().clamp(0, 1)
    if rng.random() < 0.5:  # muted, as most tables are
        colours = torch.lerp(colours, colours.mean(1, keepdim=True), 0.7)
    return F.interpolate(colours.repeat(1, 1, repeats, repeats), size, mode=rng.choice(["nearest", "bilinear"]))
