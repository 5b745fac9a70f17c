"""The batches of stages 2 and 3."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from objdream.core.config.schema import ROBOT_SLOTS
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.defaults import choose_augmentations
from objdream.core.data.disturbances import actuation_noise, disturbed_steps
from objdream.core.data.pauses import finished_rows, idle_frames
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.runtime.device import pick_device
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.run import Run
from objdream.core.train.augmentation import Augmentation, draw_seeds
from objdream.core.train.cache import CachedArrays, CacheFiles
from objdream.core.train.frame_cache import FrameStore, frame_files
from objdream.encoder.targets import draw_windows
from objdream.vla.model.backbones.pretrained import TokenizedInstruction
from objdream.vla.model.network import Observation, PolicyBatch
from objdream.vla.spec.policy_spec import PolicySpec
from objdream.vla.train.displacement import Displacer
from objdream.vla.train.slot_cache import SlotCache, augmented_files, cached_rows, episode_rng, fixed_augmentation

VIEW_CACHE = "views"
NEW_EPISODE_WEIGHT = 3  # In fine-tuning, a new episode is drawn this many times as often as an old one.
CHUNK_FRAMES = 16
FINISHED_S = 0.2  # In these last seconds of a demonstration, its task counts as finished.


class SampleIndices(NamedTuple):
    """The random choices that define B samples.

    Every process draws them for the whole batch, and loads only its rows.
    """

    frame: np.ndarray  # the frame at which the policy is asked for actions
    copy: np.ndarray  # which of the episode's fixed augmentations
    first: np.ndarray  # the frame that the reference is taken from
    window: np.ndarray  # [B, T]: the frames that the encoder sees, and negative where there are fewer than T
    draws: Augmentation  # [B, views, ...]
    seeds: np.ndarray
    displacement: np.ndarray | None = None  # [B, A]: unit normal where the gripper is moved off its path, or zero


def view_files(run: Run, dataset: Dataset, cameras: Sequence[str]) -> CacheFiles:
    """Returns the file paths of the cache of the policy's views, resized for the VLM. Nothing is computed."""
    lengths = {episode: len(episode) for episode in dataset}
    stride = run.config.stage2.frame_stride or 1
    return frame_files(run, VIEW_CACHE, lengths, cameras, run.config.vlm.image_size, stride)[0]


def feature_files(run: Run, dataset: Dataset, cameras: Sequence[str], external: str, key: object) -> CacheFiles:
    """Returns the file paths of the cache of a frozen image tower's features. `key` identifies the tower's weights.

    `external` is the name of the camera that the object encoder uses.
    """
    settings = run.config.vlm.model_dump(), run.config.encoder.model_dump(), external
    keys = [(key, settings, [episode.fingerprint(camera) for camera in cameras]) for episode in dataset]
    return augmented_files(run, "view features", dataset, keys)


class Sampler:
    """Draws samples from the dataset, and assembles them into the policy's batches.

    Frame numbers run across episodes.
    """

    def __init__(
        self,
        run: Run,
        dataset: Dataset,
        spec: PolicySpec,
        instructions: TokenizedInstruction,
        slots: SlotCache | None,
        distributed: DistributedContext,
        held_out: Collection[int] = (),
        new: Collection[int] = (),
    ) -> None:
        """Fills the cache of views.

        `held_out` and `new` list episode indices. The frames of a `new` episode are drawn `NEW_EPISODE_WEIGHT` times as
        often as the others.
        """
        self.dataset = dataset
        self.config = run.config
        self.spec = spec
        self.instructions = instructions
        self.slots = slots
        self.device = pick_device(run.config)
        lengths = {episode: len(episode) for episode in dataset}
        stride = run.config.stage2.frame_stride or 1
        self.views = FrameStore(run, VIEW_CACHE, lengths, spec.views, run.config.vlm.image_size, distributed, stride)
        self.grid = self.views.grid
        self.caches = [self.views.files, *([slots.files] if slots else [])]
        self.copies = choose_augmentations(run.config, dataset)
        draws = [fixed_augmentation(run.config, episode, copy) for episode in dataset for copy in range(self.copies)]
        self.augmentations = Augmentation(*map(torch.cat, zip(*draws, strict=True)))
        self.features: CachedArrays | None = None
        self.displacer: Displacer | None = None
        self.forecast_steps = spec.forecast_steps
        self.rows = spec.motion.rows(dataset)
        self.episode_of = self.rows.episodes
        self.bounds = self.rows.bounds
        self.actions = self.rows.actions
        self.states = self.rows.states
        moving = ~np.concatenate(idle_frames(dataset, run.config.data.pause_s, spec.motion))
        self.disturbed = disturbed_steps(self.rows, moving)
        summed = [gain for gain in spec.motion.gains if spec.relative and gain[0] in spec.relative.deltas]
        self.actuation_noise = actuation_noise(self.rows, summed, moving & ~self.disturbed)
        self.is_finished = finished_rows(self.rows, spec.motion, max(1, round(FINISHED_S * spec.fps)))
        self.timeline = np.flatnonzero(moving)
        self.ends = np.searchsorted(self.timeline, self.bounds[1:])
        is_held_out = np.array([episode.index in held_out for episode in dataset])[self.episode_of]
        numbers = np.arange(len(moving))
        is_usable = moving & (self.grid.snapped(numbers) == numbers)
        usable = {False: is_usable & ~is_held_out, True: is_usable & is_held_out}
        if not usable[False].any():
            raise ObjDreamError(
                "the robot never moves in any episode, so there is nothing to learn: "
                "check the dataset's actions and states with `objdream inspect`",
                ErrorCode.INVALID_DATASET,
            )
        weights = np.array([NEW_EPISODE_WEIGHT if episode.index in new else 1 for episode in dataset])[self.episode_of]
        self.frames = {False: np.repeat(numbers, weights * usable[False]), True: np.flatnonzero(usable[True])}
        """The frames to draw from, by whether they are held out. A frame is listed more often if it is new."""
        has_reference = slots.has_reference if slots else False
        self.starts = {held: np.flatnonzero(frames & has_reference) for held, frames in usable.items()}
        """The frames that can serve as one-frame episodes, by whether they are held out."""

    def cache_features(
        self, run: Run, distributed: DistributedContext, tower: Callable[[Tensor], Tensor], key: object
    ) -> None:
        """Caches a frozen `tower`'s features of the views, for each fixed augmentation. Batches then contain them.

        `key` identifies the tower's weights, so that features from other weights are not reused.
        """
        positions = {episode: position for position, episode in enumerate(self.dataset)}

        @torch.no_grad()
        def compute(episode: Episode, copy: int) -> dict[str, np.ndarray]:
            rng = episode_rng(self.config, episode, 2, copy)
            frames = self.bounds[positions[episode]] + np.array(cached_rows(self.config, episode))
            pieces = []
            for chunk in np.array_split(frames, -(-len(frames) // CHUNK_FRAMES)):
                images = self._images(chunk, self._draw_views(chunk, copy, rng), draw_seeds(rng))
                pieces.append(tower(2 * images.flatten(0, 1) - 1).unflatten(0, images.shape[:2]).half().cpu())
            return {"features": torch.cat(pieces).numpy()}

        files = feature_files(run, self.dataset, self.spec.views, self.spec.external_camera, key)
        files.fill(distributed, lambda episode: [compute(episode, copy) for copy in range(self.copies)])
        self.features = CachedArrays(files)
        self.caches.append(files)

    def choose(self, size: int, rng: np.random.Generator, held_out: bool = False) -> SampleIndices:
        """Draws the indices of `size` samples, from the training episodes or from the `held_out` ones."""
        frame = rng.choice(self.frames[held_out], size)
        starts = self.starts[held_out]
        copy = rng.integers(self.copies, size=size)
        # A client that never says when an episode ends is served one frame at a time.
        alone = (rng.random(size) < self.config.stage2.single_frame_share) & bool(len(starts))
        frame[alone] = rng.choice(starts, alone.sum())
        first = np.where(alone, frame, self.bounds[self.episode_of[frame]])
        window = draw_windows(frame, self.config.encoder.window, self.spec.horizon, rng)
        if probability := self.config.stage2.usual_stride_share:
            is_usual = (rng.random((size, 1)) < probability) & (window >= 0)
            window = np.where(is_usual, self.usual_windows(frame), window)
        window[window < first[:, None]] = -1
        return SampleIndices(frame, copy, first, window, self._draw_views(frame, copy, rng), draw_seeds(rng, size))

    def usual_windows(self, frame: np.ndarray) -> np.ndarray:
        """Returns windows [B, T] of frames that are `replan` steps apart and end at `frame` [B], oldest first.

        A window can reach before the start of its episode, so the caller must mask those frames.
        """
        return frame[:, None] - self.spec.replan * np.arange(self.config.encoder.window)[::-1]

    def with_displacements(self, indices: SampleIndices, rng: np.random.Generator) -> SampleIndices:
        """Returns `indices` with random displacements for some of the samples whose gripper holds nothing.

        Without a `displacer`, it returns `indices` unchanged.
        """
        draws = rng.standard_normal((len(indices.frame), len(self.spec.actions)))
        chosen = rng.random(len(draws)) < self.config.stage2.regularise.displacement
        if self.displacer is None:
            return indices
        last = np.maximum(indices.frame - 1, self.bounds[self.episode_of[indices.frame]])
        return indices._replace(displacement=draws * (chosen & self.displacer.is_resting(self.actions[last]))[:, None])

    def _draw_views(self, frame: np.ndarray, copy: np.ndarray | int, rng: np.random.Generator) -> Augmentation:
        """Draws augmentations [B, views, ...]. The external view gets the crop with which its slots were cached."""
        mounted = self.config.stage2.augment.model_copy(update={"camera": 0})
        draws = Augmentation.draw(mounted, rng, len(frame) * len(self.spec.views))
        draws = Augmentation(*(part.unflatten(0, (len(frame), -1)) for part in draws))
        rows = self.episode_of[frame] * self.copies + copy
        draws.crop[:, self.spec.views.index(self.spec.external_camera)] = self.augmentations.crop[rows]
        return draws

    def _images(self, frame: np.ndarray, draws: Augmentation, seeds: np.ndarray) -> Tensor:
        views = self.views[frame].to(self.device)
        flat = Augmentation(*(part.flatten(0, 1) for part in draws))
        return flat.apply(views.flatten(0, 1) / 255, seeds).reshape(views.shape)

    def batch(self, indices: SampleIndices, with_targets: bool = True, with_images: bool = True) -> PolicyBatch:
        """Loads the chosen samples.

        If `with_images` is false and the views' features are cached, no pixels are loaded. If `with_targets` is false,
        the batch lacks the object states that the dynamics module learns.
        """
        frame, copy, first, window, draws, seeds, displacement = indices
        objects = None
        targets = None
        features = None
        if self.slots:
            objects = self.slots.objects(self.episode_of[frame], copy, window, first)
            if with_targets:
                targets = self.slots.targets(copy, *self.ahead(frame, [0, *self.forecast_steps]))
        if self.features is not None:
            episodes, rows = self.grid.locate(frame)
            features = torch.from_numpy(self.features.read("features", episodes, copy, rows)).to(self.device).float()
        images = self._images(frame, draws, seeds) if with_images or features is None else torch.empty(len(frame), 0)
        instruction = TokenizedInstruction(
            *(part[self.episode_of[frame]].to(self.device) for part in self.instructions)
        )
        chunks, action_mask = self._chunks(frame)
        now = self.states[frame]
        previous = self.states[np.where(window[:, -2] < 0, frame, window[:, -2])]
        if self.displacer and displacement is not None and objects:
            chunks, action_mask, shifts = self.displacer(chunks, action_mask, now, displacement)
            now = now + shifts
            previous = previous + shifts
            slide = torch.from_numpy(np.tile(shifts @ self.displacer.to_picture, 3)).to(objects.state.geometry)
            objects.state.geometry[:, -ROBOT_SLOTS, :6] += slide
            if targets:  # Nothing is known of how the objects would move after a displacement.
                targets.labelled[torch.from_numpy(displacement.any(1))] = False
        arrays = self.spec.model_state(now, previous), self.spec.normalise_actions(chunks, now), action_mask
        state, actions, counted = (torch.from_numpy(array).to(self.device) for array in arrays)
        done = torch.from_numpy(self.is_finished[frame]).to(self.device)
        return PolicyBatch(instruction, Observation(images, state, objects, features), actions, counted, targets, done)

    def _chunks(self, frame: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the actions to learn [B, H, A], in the dataset's units, and which of them count, bool [B, H]."""
        rows, action_mask = self.ahead(frame, range(self.spec.horizon))
        # With the noise added, summed deltas lead to where the demonstrator aimed, wherever the robot was pushed.
        chunks = self.actions[rows]
        chunks[:, 1:] += self.actuation_noise[rows[:, :-1]]
        # Actions after a disturbance react to something that this frame cannot show, so they are masked.
        disturbed = self.disturbed[rows]
        return chunks, action_mask.cpu().numpy() & (disturbed.cumsum(1) == disturbed)

    def ahead(self, frame: np.ndarray, steps: Sequence[int]) -> tuple[np.ndarray, Tensor]:
        """Returns the numbers [B, len(steps)] of later frames, and a bool mask of that shape.

        Each entry of `steps` is a number of frames to go forward from `frame` [B]. Pauses are skipped and not counted.
        Past the end of an episode, the mask is false and the episode's last frame outside a pause is repeated.
        """
        ahead = np.searchsorted(self.timeline, frame)[:, None] + np.array(steps)
        last = self.ends[self.episode_of[frame], None] - 1
        return self.timeline[np.minimum(ahead, last)], torch.from_numpy(ahead <= last).to(self.device)
