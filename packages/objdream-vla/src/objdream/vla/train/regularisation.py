"""Dropout and noise on a policy's inputs, so that it learns the task from few demonstrations and not each one by heart.

Each input is hidden from only a random part of the samples, and never at inference. Axes: B batch, N slots.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from objdream.core.config.schema import ROBOT_SLOTS, RegulariseConfig
from objdream.core.data.masks import AREA, BOX, CENTRE
from objdream.core.train.augmentation import draw_seeds
from objdream.encoder.targets import Targets
from objdream.vla.model.backbones.pretrained import TokenizedInstruction
from objdream.vla.model.network import PolicyBatch
from objdream.vla.model.tokens import ObjectInputs

MOST_STRAY_TOKENS = 10
LOST_TOKEN_PROBABILITY = 0.3
HIDDEN_LOGIT = -8.0


class Perturbation(NamedTuple):
    """The random choices that regularise B samples. Each boolean field is true where that input is kept."""

    views: Tensor  # bool [B, views]
    appearance: Tensor  # bool [B]
    identity: Tensor  # bool [B]
    motion: Tensor  # bool [B]
    grippers: Tensor  # bool [B]
    words: Tensor  # bool [B]
    camera: Tensor  # [B, 2, 3]: an affine map about the picture's centre
    seeds: np.ndarray  # [B]: the seed of each sample's noise

    @classmethod
    def draw(cls, config: RegulariseConfig, camera: float, size: int, views: int, rng: np.random.Generator) -> Self:
        def kept(probability: float, *shape: int) -> Tensor:
            return torch.from_numpy(rng.random((size, *shape)) >= probability)

        zoom, squash, turn, x, y = camera * rng.uniform(-1, 1, (5, size))
        width = np.exp(zoom)
        height = np.exp(zoom + squash / 2)
        matrix = [
            [width * np.cos(turn), -width * np.sin(turn), x / 2],
            [height * np.sin(turn), height * np.cos(turn), y / 2],
        ]
        return cls(
            kept(config.views, views),
            kept(config.appearance),
            kept(config.identity),
            kept(config.motion),
            kept(config.gripper),
            kept(config.words),
            torch.tensor(np.array(matrix), dtype=torch.float32).movedim(2, 0),
            draw_seeds(rng, size),
        )


class Regulariser:
    """A function object that applies a `Perturbation`, and random noise, to a training batch."""

    def __init__(self, config: RegulariseConfig, vocabulary: int, reference: slice, state_width: int) -> None:
        """Stores the settings. `vocabulary` is the number of token ids from which random words are drawn.

        `reference` selects the features of an identity vector that hold the visual reference. `state_width` is the
        number of state dimensions, without the state's change that may follow them.
        """
        self.config = config
        self.vocabulary = vocabulary
        self.reference = reference
        self.state_width = state_width

    def __call__(self, batch: PolicyBatch, drawn: Perturbation) -> PolicyBatch:
        images, state, objects, features = batch.observation
        rngs = [np.random.default_rng(seed) for seed in drawn.seeds]
        instruction = self._reworded(batch.instruction, drawn.words, rngs)
        now = state[:, : self.state_width]
        motion = state[:, self.state_width :] * drawn.motion.to(state.device)[:, None]
        state = torch.cat([now + self.config.state_noise * _noise(now, rngs), motion], dim=1)
        views = drawn.views.to(state.device)
        if features is None:
            images = images * views[..., None, None, None]
        else:
            size = features.square().mean(-1, keepdim=True).sqrt()
            features = (features + self.config.feature_noise * size * _noise(features, rngs)) * views[..., None, None]
        targets = batch.targets
        if objects is not None:
            objects = self._objects(objects, drawn, rngs)
        if targets is not None:
            targets = _moved_targets(targets, drawn.camera.to(state.device))
        observation = batch.observation._replace(images=images, state=state, objects=objects, features=features)
        return batch._replace(instruction=instruction, observation=observation, targets=targets)

    def _objects(self, objects: ObjectInputs, drawn: Perturbation, rngs: list[np.random.Generator]) -> ObjectInputs:
        appearance, geometry, visibility, _ = objects.state
        device = geometry.device
        identity = objects.identity.clone()
        identity[..., self.reference] *= drawn.identity.to(device)[:, None, None]
        appearance = appearance + self.config.feature_noise * _noise(appearance, rngs)
        appearance = appearance * drawn.appearance.to(device)[:, None, None]

        geometry = moved_geometry(geometry, drawn.camera.to(device))
        noise = self.config.geometry_noise * _noise(geometry, rngs)
        geometry[..., :6] += noise[..., :6]
        geometry[..., AREA] = (geometry[..., AREA].clamp(min=0).sqrt() + noise[..., AREA]) ** 2
        visibility = visibility.clone()
        visibility[:, -ROBOT_SLOTS:].masked_fill_(~drawn.grippers.to(device)[:, None], HIDDEN_LOGIT)
        state = objects.state._replace(appearance=appearance, geometry=geometry, visibility_logit=visibility)
        return ObjectInputs(identity, state, objects.valid)

    def _reworded(
        self, instruction: TokenizedInstruction, kept: Tensor, rngs: list[np.random.Generator]
    ) -> TokenizedInstruction:
        """Removes some tokens from each instruction that is not `kept`, and inserts random ones."""
        if not self.config.words:
            return instruction
        ids = np.full((len(rngs), instruction.ids.shape[1] + MOST_STRAY_TOKENS), -1)
        all_tokens = instruction.ids.cpu().numpy()
        masks = instruction.mask.cpu().numpy()
        for row, tokens, mask, is_kept, rng in zip(ids, all_tokens, masks, kept, rngs, strict=True):
            words = tokens[mask]
            if not is_kept:
                words = words[rng.random(len(words)) >= LOST_TOKEN_PROBABILITY]
                count = rng.integers(1, MOST_STRAY_TOKENS + 1)
                places = rng.integers(len(words) + 1, size=count)
                words = np.insert(words, places, rng.integers(self.vocabulary, size=count))
            row[-len(words) :] = words
        padded = torch.from_numpy(ids).to(instruction.ids.device)
        return TokenizedInstruction(padded.clamp(min=0), padded >= 0)


def _noise(like: Tensor, rngs: list[np.random.Generator]) -> Tensor:
    """Draws standard normal noise. Each row has its own generator, so splitting a batch does not change the noise."""
    return torch.from_numpy(np.stack([rng.standard_normal(like.shape[1:], np.float32) for rng in rngs])).to(like.device)


def moved_geometry(geometry: Tensor, camera: Tensor) -> Tensor:
    """Returns `geometry` [B, K, 7] transformed by the affine maps `camera` [B, 2, 3] about the picture's centre.

    The boxes are moved and scaled, but not rotated.
    """
    matrix = camera[..., :2]
    scale = matrix.norm(dim=2)[:, None]
    centres = geometry[..., CENTRE]
    moved = (centres - 0.5) @ matrix.mT + camera[:, None, :, 2] + 0.5
    corners = (geometry[..., BOX] - centres.tile(2)) * scale.tile(2) + moved.tile(2)
    return torch.cat([moved, corners, geometry[..., AREA] * scale.prod(2, keepdim=True)], dim=-1)


def _moved_targets(targets: Targets, camera: Tensor) -> Targets:
    geometry = moved_geometry(targets.geometry.flatten(1, 2), camera).view_as(targets.geometry)
    inverse = torch.linalg.inv(camera[..., :2])
    masks = targets.masks.flatten(1, 2)
    grid = F.affine_grid(torch.cat([inverse, -2 * inverse @ camera[..., 2:]], 2), list(masks.shape), False)
    masks = F.grid_sample(masks, grid, align_corners=False).view_as(targets.masks)
    return Targets(masks, geometry * targets.visible[..., None], targets.labelled)
