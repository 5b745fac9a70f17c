"""The batches of stages 2 and 3."""

import numpy as np
import torch
from torch import Tensor

from objdream.core.data.dataset import Dataset
from objdream.core.nn.augment import Augmentation
from objdream.core.nn.cache import cached_frames
from objdream.core.nn.device import pick_device
from objdream.core.run import Run
from objdream.encoder.targets import draw_windows
from objdream.vla.model import Batch, Observation
from objdream.vla.slots import SlotCache, fixed_augmentations
from objdream.vla.spec import PolicySpec
from objdream.vla.vlm import Instruction


class Sampler:
    """Frames are numbered through the whole dataset."""

    def __init__(
        self, run: Run, dataset: Dataset, spec: PolicySpec, instructions: Instruction, slots: SlotCache | None
    ) -> None:
        self.config, self.spec, self.instructions, self.slots = run.config, spec, instructions, slots
        self.device = pick_device(run.config)
        lengths = {episode: len(episode) for episode in dataset}
        self.views = cached_frames(run, "views", lengths, spec.views, run.config.vlm.image_size)
        self.augmentations = fixed_augmentations(run.config, len(dataset))
        self.episode_of = np.repeat(np.arange(len(dataset)), list(lengths.values()))
        self.bounds = np.cumsum([0, *lengths.values()])
        self.actions = torch.from_numpy(spec.actions.normalise(np.concatenate([each.actions for each in dataset])))
        self.states = torch.from_numpy(spec.states.normalise(np.concatenate([each.states for each in dataset])))

    def batch(self, size: int, rng: np.random.Generator, with_targets: bool = True) -> Batch:
        frame = rng.integers(len(self.episode_of), size=size)
        copy = rng.integers(self.config.stage2.augmentations, size=size)
        objects = targets = None
        if self.slots:
            # A client that never says when an episode ends is served one frame at a time.
            alone = rng.random(size) < self.config.stage2.single_frame_share
            frame = np.where(alone, rng.choice(self.slots.starts, size), frame)
            first = np.where(alone, frame, self.bounds[self.episode_of[frame]])
            window = draw_windows(frame, self.config.encoder.window, self.spec.horizon, rng)
            window[window < first[:, None]] = -1
            objects = self.slots.objects(self.episode_of[frame], copy, window, first)
            if with_targets:
                targets = self.slots.targets(copy, *self._ahead(frame, 1 + self.config.policy.future_steps))
        chunk, in_episode = self._ahead(frame, self.spec.horizon)
        instruction = Instruction(*(part[self.episode_of[frame]].to(self.device) for part in self.instructions))
        observation = Observation(self._images(frame, copy, rng), self.states[frame].to(self.device), objects)
        return Batch(instruction, observation, self.actions[chunk].to(self.device), in_episode, targets)

    def _ahead(self, frame: np.ndarray, steps: int) -> tuple[np.ndarray, Tensor]:
        """The next frames [B, steps], held at the episode's last, and which of them are within the episode."""
        ahead, last = frame[:, None] + np.arange(steps), self.bounds[self.episode_of[frame] + 1, None] - 1
        return np.minimum(ahead, last), torch.from_numpy(ahead <= last).to(self.device)

    def _images(self, frame: np.ndarray, copy: np.ndarray, rng: np.random.Generator) -> Tensor:
        """[B, views, 3, S, S]. The external view takes the draw that its slots were made with; the rest, new ones."""
        images = torch.from_numpy(self.views[frame]).to(self.device)
        draws = Augmentation.draw(self.config.stage2.augment, rng, len(frame) * images.shape[1])
        rows = self.episode_of[frame] * self.config.stage2.augmentations + copy
        for part, fixed in zip(draws, self.augmentations, strict=True):
            part[self.spec.views.index(self.spec.external_camera) :: images.shape[1]] = fixed[rows]
        return draws.apply(images.flatten(0, 1) / 255, rng).view(images.shape)
