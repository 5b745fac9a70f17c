"""The batches of stages 2 and 3."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from objdream.core.data.dataset import Dataset
from objdream.core.data.rows import all_rows, idle_frames
from objdream.core.errors import ObjDreamError
from objdream.core.nn.augment import Augmentation, draw_seeds
from objdream.core.nn.device import pick_device
from objdream.core.nn.frames import FrameStore
from objdream.core.nn.team import Team
from objdream.core.run import Run
from objdream.encoder.targets import draw_windows
from objdream.vla.model import Batch, Observation
from objdream.vla.slots import SlotCache, fixed_augmentations
from objdream.vla.spec import PolicySpec
from objdream.vla.vlm import Instruction


class Choice(NamedTuple):
    """All that is random in B samples. It is cheap, so each process draws the whole batch's and makes its own rows."""

    frame: np.ndarray
    copy: np.ndarray  # which of the episode's fixed augmentations
    first: np.ndarray  # the frame that the reference is taken from
    window: np.ndarray  # [B, T], negative where short
    referenced: np.ndarray  # bool [B, N]: the slots that keep their reference
    draws: Augmentation  # [B, views, ...]
    seeds: np.ndarray


class Sampler:
    """Frames are numbered through the whole dataset."""

    def __init__(
        self,
        run: Run,
        dataset: Dataset,
        spec: PolicySpec,
        instructions: Instruction,
        slots: SlotCache | None,
        team: Team,
        held_out: Collection[int] = (),
    ) -> None:
        self.config, self.spec, self.instructions, self.slots = run.config, spec, instructions, slots
        self.device = pick_device(run.config)
        lengths = {episode: len(episode) for episode in dataset}
        self.views = FrameStore(run, "views", lengths, spec.views, run.config.vlm.image_size, team)
        self.augmentations = fixed_augmentations(run.config, len(dataset))
        self.episode_of = np.repeat(np.arange(len(dataset)), list(lengths.values()))
        self.bounds = np.cumsum([0, *lengths.values()])
        self.actions, self.states = all_rows(dataset)
        moving = ~np.concatenate(idle_frames(dataset, run.config.data.pause_s))
        self.timeline = np.flatnonzero(moving)
        self.ends = np.searchsorted(self.timeline, self.bounds[1:])
        is_held_out = np.array([episode.index in held_out for episode in dataset])[self.episode_of]
        usable = {kind: moving & (is_held_out == kind) for kind in (False, True)}
        if not usable[False].any():
            raise ObjDreamError("the robot never moves in any episode, so there is nothing to learn")
        self.frames = {kind: np.flatnonzero(each) for kind, each in usable.items()}
        self.starts = {
            kind: np.flatnonzero(each & (slots.has_reference if slots else False)) for kind, each in usable.items()
        }

    def choose(self, size: int, rng: np.random.Generator, held_out: bool = False) -> Choice:
        frame, starts = rng.choice(self.frames[held_out], size), self.starts[held_out]
        copy = rng.integers(self.config.stage2.augmentations, size=size)
        # A client that never says when an episode ends is served one frame at a time.
        alone = (rng.random(size) < self.config.stage2.single_frame_share) & bool(len(starts))
        frame[alone] = rng.choice(starts, alone.sum())
        first = np.where(alone, frame, self.bounds[self.episode_of[frame]])
        window = draw_windows(frame, self.config.encoder.window, self.spec.horizon, rng)
        window[window < first[:, None]] = -1
        # The external view takes the crop that its slots were made with. All else is drawn anew.
        mounted = self.config.stage2.augment.model_copy(update={"camera": 0})
        draws = Augmentation.draw(mounted, rng, size * len(self.spec.views))
        draws = Augmentation(*(part.unflatten(0, (size, -1)) for part in draws))
        rows = self.episode_of[frame] * self.config.stage2.augmentations + copy
        draws.crop[:, self.spec.views.index(self.spec.external_camera)] = self.augmentations.crop[rows]
        referenced = rng.random((size, self.config.encoder.slots)) >= self.config.stage2.reference_dropout
        return Choice(frame, copy, first, window, referenced, draws, draw_seeds(rng, size))

    def batch(self, choice: Choice, with_targets: bool = True) -> Batch:
        (frame, copy, first, window, referenced, draws, seeds), objects, targets = choice, None, None
        if self.slots:
            objects = self.slots.objects(self.episode_of[frame], copy, window, first, referenced)
            if with_targets:
                targets = self.slots.targets(copy, *self.ahead(frame, 1 + self.config.policy.future_steps))
        views, draws = self.views[frame].to(self.device), Augmentation(*(part.flatten(0, 1) for part in draws))
        images = draws.apply(views.flatten(0, 1) / 255, seeds).reshape(views.shape)
        chunk, in_episode = self.ahead(frame, self.spec.horizon)
        instruction = Instruction(*(part[self.episode_of[frame]] for part in self.instructions))
        if most := self.config.stage2.stray_tokens:
            instruction = _with_strays(instruction, most, self.spec.architecture["text_config"]["vocab_size"], seeds)
        instruction = Instruction(*(part.to(self.device) for part in instruction))
        normalised = (
            self.spec.normalise_state(self.states[frame]),
            self.spec.normalise_actions(self.actions[chunk], self.states[frame]),
        )
        state, actions = (torch.from_numpy(each).to(self.device) for each in normalised)
        return Batch(instruction, Observation(images, state, objects), actions, in_episode, targets)

    def ahead(self, frame: np.ndarray, steps: int) -> tuple[np.ndarray, Tensor]:
        """The next frames [B, steps] but for pauses, held at the episode's last, and which are within the episode."""
        ahead = np.searchsorted(self.timeline, frame)[:, None] + np.arange(steps)
        last = self.ends[self.episode_of[frame], None] - 1
        return self.timeline[np.minimum(ahead, last)], torch.from_numpy(ahead <= last).to(self.device)


def _with_strays(instruction: Instruction, most: int, vocabulary: int, seeds: np.ndarray) -> Instruction:
    """With up to `most` random tokens put in at random places, in half the rows."""
    ids = np.full((len(seeds), instruction.ids.shape[1] + most), -1)
    for row, own, mask, seed in zip(ids, instruction.ids.numpy(), instruction.mask.numpy(), seeds, strict=True):
        rng = np.random.default_rng(seed)
        count = max(0, int(rng.integers(-most, most + 1)))
        words = np.insert(own[mask], rng.integers(mask.sum() + 1, size=count), rng.integers(vocabulary, size=count))
        row[-len(words) :] = words
    return Instruction(torch.from_numpy(ids.clip(0)), torch.from_numpy(ids >= 0))
