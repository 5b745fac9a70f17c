"""Stage 1's batches: augmented windows, passed through the frozen backbone, with their targets."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from objdream.core.annotations import Annotation, Annotations
from objdream.core.data.dataset import Dataset
from objdream.core.errors import ObjDreamError
from objdream.core.nn.augment import Augmentation, draw_seeds
from objdream.core.nn.cache import cached
from objdream.core.nn.frames import FrameStore
from objdream.core.nn.team import Team
from objdream.core.phrases import slot_indices
from objdream.core.run import Run
from objdream.encoder.frozen import cached_queries
from objdream.encoder.model import Queries
from objdream.encoder.perception import Perception
from objdream.encoder.targets import Targets, draw_windows, resized_masks, slot_targets

MAX_DEPTH = 16


class Batch(NamedTuple):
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
    targets: Targets
    stages: list[Tensor]
    image: Tensor


def window_depth(reuse: int) -> int:
    """How many of a row's last windows are kept to draw among."""
    return min(MAX_DEPTH, 2 * reuse - 1)


class WindowSampler:
    """The backbone costs far more than the encoder, so each row of a batch gets a new window only every `reuse` steps,
    and otherwise draws among its last few. A window follows from its row and step alone, so none needs saving."""

    def __init__(
        self,
        run: Run,
        dataset: Dataset,
        annotations: Annotations,
        perception: Perception,
        key: object,
        team: Team,
        held_out: Collection[int] = (),
    ) -> None:
        self.config, self.perception = run.config, perception
        self.device = perception.encoder.grid.device
        self.horizon = run.config.policy.horizon_at(dataset.fps)
        self.annotations, self.episodes, phrases, lengths = annotations, [], [], {}
        for episode in dataset:
            if (labelled := np.flatnonzero((annotation := annotations[episode.index]).trusted.any(1))).size:
                self.episodes.append(episode.index)
                phrases.append(annotation.objects)
                lengths[episode] = int(labelled[-1]) + 1
        self.is_held_out = np.isin(self.episodes, list(held_out))
        if self.is_held_out.all():
            raise ObjDreamError("no episode has masks that can be trusted: look at them with `objdream review`")
        self.lengths = np.array(list(lengths.values()))
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.frames = FrameStore(
            run, "encoder frames", lengths, [annotation.camera], perception.config.image_size, team
        )
        self.queries = cached_queries(run, team, perception.embedder, phrases, "annotated phrases")
        key = key, perception.config.model_dump()
        self.references = torch.tensor(
            cached(run, team, "annotated references", key, {"d": len(lengths)}, self._references)["d"]
        )

        # Frames of one episode are alike, so an episode counts for less than its length.
        self.bounds = {kind: np.cumsum(np.sqrt(self.lengths) * (self.is_held_out == kind)) for kind in (False, True)}
        self.reuse = run.config.stage1.reuse
        self.depth = window_depth(self.reuse)
        self._renewed = functools.lru_cache((self.depth + 1) * self.reuse + 4)(self._renew)

    def batch(self, step: int, size: int, rng: np.random.Generator, rows: np.ndarray, held_out: bool = False) -> Batch:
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

    def _joined(self, windows: Sequence[_Window]) -> Batch:
        episodes = [each.episode for each in windows for _ in each.targets.labelled]
        return Batch(
            [torch.cat(stage) for stage in zip(*(each.stages for each in windows), strict=True)],
            Queries(*(part[episodes].to(self.device) for part in self.queries)),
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
            numbers.append(row)
            drawn.append(self._draw(episode, row[row >= 0], rng))
        stages = self.perception.step.backbone(torch.cat([images for images, _ in drawn]))
        pieces = zip(*(stage.split([len(images) for images, _ in drawn]) for stage in stages), strict=True)
        return [
            _Window(episode, torch.from_numpy(row >= 0), targets, list(own), images[-1])
            for episode, row, (images, targets), own in zip(episodes, numbers, drawn, pieces, strict=True)
        ]

    def _read(self, episode: int, frames: np.ndarray) -> tuple[Annotation, Tensor, Tensor]:
        annotation = self.annotations[self.episodes[episode]]
        images = self.frames[self.starts[episode] + frames][:, 0].to(self.device) / 255
        return annotation, images, resized_masks(annotation, frames, self.config.encoder.image_size, self.device)

    def _draw(self, episode: int, frames: np.ndarray, rng: np.random.Generator) -> tuple[Tensor, Targets]:
        config = self.config.encoder
        annotation, images, masks = self._read(episode, frames)
        if rng.random() < self.config.stage1.background_share:
            images = torch.lerp(_pattern(config.image_size, rng).to(self.device), images, masks.amax(1, keepdim=True))
        augmentation = Augmentation.draw(self.config.stage1.augment, rng)
        targets = slot_targets(annotation, frames, masks, augmentation, config, config.image_size // 4)
        return augmentation.apply(images, draw_seeds(rng)), targets

    @torch.no_grad()
    def _references(self) -> Iterator[dict[str, np.ndarray]]:
        """Each episode's d_i, pooled over its annotated first-frame regions (Appendix A)."""
        config = self.config.encoder
        for episode in range(len(self.episodes)):
            annotation, image, masks = self._read(episode, np.zeros(1, int))
            shows = torch.from_numpy(annotation.trusted[:1]).to(self.device)
            references = np.zeros((1, config.slots, self.perception.widths.reference), np.float32)
            found = self.perception.reference(image, masks, masks.flatten(2).any(2) & shows)
            references[:, slot_indices(annotation.objects, config.slots)] = found.cpu().numpy()
            yield {"d": references}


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
