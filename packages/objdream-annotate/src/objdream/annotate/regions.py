"""Proposes the regions of a frame that may show an exemplar's object, and describes how each region looks.

DINOv2's features and the pixels' colours say where to look, and SAM2 says how far the object there extends.

Axes: K regions, S the side of the resized frame in pixels, G the side of a feature grid, C DINOv2's width.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor
from torchvision.ops import masks_to_boxes, nms, roi_align
from transformers import Dinov2Model

from objdream.annotate.sam2 import PROMPT_ZOOM, Sam2
from objdream.core.config.schema import Config
from objdream.core.models.images import imagenet_normalise, resize
from objdream.core.models.pretrained import load_model
from objdream.core.runtime.device import pick_device, pick_dtype
from objdream.core.storage.quality import Box

STRIDE = 16  # A feature grid has one cell for this many pixels.
TEMPLATE_SIDE = 5  # An exemplar is sampled at this many points along each side of its box.
PLACES = 4  # This many of a frame's places are tried for each exemplar.
LARGER_BOX = 1.4  # The best place is also tried with a box that is this much larger than the exemplar.
COLOUR_WEIGHT = 1.0  # The weight of a difference in colour against a difference in features, when places are ranked.
SPECK_FRACTION = 0.1  # A piece of a mask is dropped if it is smaller than this fraction of the largest piece.
MAX_GROWTH = 8  # A region is dropped if its box is this many times larger or smaller in area than the exemplar.
DUPLICATE_IOU = 0.85  # Of two regions whose boxes overlap this much, only the one with the better mask is kept.
COLOUR_LEVELS = 8  # The number of histogram bins along each of red, green and blue.


class FrameFeatures(NamedTuple):
    """The frozen models' features of one frame, which do not depend on any exemplar."""

    patches: Tensor  # [C, G, G]: DINOv2's unit features
    cells: Tensor  # [G * G, 256]: SAM2's features
    fine: Tensor  # [32, 4G, 4G]: SAM2's features at stride 4
    medium: Tensor  # [64, 2G, 2G]: SAM2's features at stride 8


class Regions(NamedTuple):
    """The boxes and the looks of K regions."""

    boxes: Tensor  # [K, 4]: corners as fractions of the frame's sides
    quality: Tensor  # [K]: SAM2's estimate of the IoU of each region's mask
    features: Tensor  # [K, C]: the unit mean of the frame's DINOv2 features over the mask
    colours: Tensor  # [K, COLOUR_LEVELS ** 3]: the square root of the mask's colour histogram, which is a unit vector

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(torch.cat, zip(*parts, strict=True)))


class Template(NamedTuple):
    """An exemplar's look at a grid of points in its box."""

    sides: Tensor  # [2]: the box's width and height, as fractions of the frame's
    patches: Tensor  # [TEMPLATE_SIDE ** 2, C]
    pixels: Tensor  # [TEMPLATE_SIDE ** 2, 3]: RGB in 0..1
    weights: Tensor  # [TEMPLATE_SIDE ** 2]: how much of the object's mask lies around each point. They sum to 1.


class _Segmenter(Sam2):
    """SAM2 for whole frames of `size` pixels, which answers many prompts from one frame's features."""

    def __init__(self, config: Config, source: str, size: int) -> None:
        settings = config.annotate.model_copy(update={"tracker": source, "tracker_size": size // PROMPT_ZOOM})
        super().__init__(settings, pick_dtype(config))

    def segment(self, features: FrameFeatures, prompts: Tensor) -> tuple[Tensor, Tensor]:
        """Returns mask logits [K, S / 4, S / 4] and estimated IoUs [K] for prompts in fractions of the frame's sides.

        The prompts are either boxes [K, 4], or points [K / 3, 2]. A point is ambiguous, so it gets three masks.
        """
        encoder = self.prompt_encoder
        count = len(prompts)
        points = prompts.view(count, 1, -1, 2) * encoder.size + encoder.margin
        is_point = points.shape[2] == 1
        labels = torch.tensor([1] if is_point else [2, 3], device=points.device).repeat(count, 1, 1)
        tokens, _ = self.model.prompt_encoder(points, labels, None, None)
        cells = features.cells.to(self.dtype) + self.model.no_memory_embedding.to(self.dtype)
        detail = [grid.to(self.dtype).expand(count, -1, -1, -1) for grid in (features.fine, features.medium)]
        logits, quality, *_ = self._decode(
            encoder, cells.expand(count, -1, -1), detail, tokens.to(self.dtype), is_point
        )
        return logits.flatten(0, 1), quality.flatten()


class RegionFinder:
    """The frozen models that find regions in frames, which they see stretched to `size` pixels each way."""

    def __init__(self, config: Config, matcher: str, segmenter: str, size: int) -> None:
        """Loads the DINOv2 model `matcher` and the SAM2 model `segmenter`."""
        self.size = size
        self.device = pick_device(config)
        self.dino = load_model(Dinov2Model, matcher, dtype=pick_dtype(config)).to(self.device)
        self.sam = _Segmenter(config, segmenter, size).to(self.device)

    @torch.inference_mode()
    def encode(self, frame: np.ndarray) -> FrameFeatures:
        """Returns the features of a uint8 frame [H, W, 3], in float16 on the CPU, as they are cached."""
        side = self.size // STRIDE
        pixels = imagenet_normalise(self._image(frame, side * self.dino.config.patch_size)[None])
        tokens = self.dino(pixels.to(self.dino.dtype)).last_hidden_state[0, 1:].float()
        patches = F.normalize(tokens).T.unflatten(1, (side, side))
        cells, (fine, medium) = self.sam.prompt_encoder(255 * self._image(frame, self.size)[None])
        return FrameFeatures(*(part.half().cpu() for part in (patches, cells[0], fine[0], medium[0])))

    @torch.inference_mode()
    def learn(self, frame: np.ndarray, features: FrameFeatures, box: Box) -> tuple[Template, Regions]:
        """Returns the template and the one region of the object in `box`, which is in pixels."""
        features = self._on_device(features)
        boxes = (torch.tensor([box]) / torch.tensor(frame.shape[1::-1]).repeat(2)).clamp(0, 1).float().to(self.device)
        logits, quality = self.sam.segment(features, boxes)
        inside = _filled(boxes, self.size // 2)
        masks = (_doubled(logits) > 0) & inside
        masks = masks if masks.any() else inside
        patches, pixels, weights = (
            _sample(grid, boxes, TEMPLATE_SIDE)[0].flatten(1).T
            for grid in (features.patches, self._image(frame, self.size // 2), masks.float() + 1e-3)
        )
        sides = boxes[0, 2:] - boxes[0, :2]
        template = Template(
            *(part.cpu() for part in (sides, F.normalize(patches), pixels, weights[:, 0] / weights.sum()))
        )
        return template, self._describe(frame, features, masks, boxes, quality)

    @torch.inference_mode()
    def propose(self, frame: np.ndarray, features: FrameFeatures, template: Template) -> Regions:
        """Returns the regions at the places of the frame that are most like the template."""
        features = self._on_device(features)
        template = Template(*(part.to(self.device) for part in template))
        centres = _best_places(features.patches, self._image(frame, self.size // 4), template)
        reach = torch.cat([-template.sides, template.sides]) / 2
        prompts = torch.cat([centres.repeat(1, 2) + reach, centres[:1].repeat(1, 2) + LARGER_BOX * reach]).clamp(0, 1)
        # A box keeps the extent that the user meant. A point also finds an object that has turned or come nearer.
        logits, quality = map(torch.cat, zip(*(self.sam.segment(features, p) for p in (prompts, centres)), strict=True))
        masks = torch.from_numpy(np.stack(list(map(_without_specks, (_doubled(logits) > 0).cpu().numpy()))))
        # The best box itself remains, for an object that SAM2 cannot separate from its surroundings.
        masks = torch.cat([masks.to(self.device), _filled(prompts[:1], self.size // 2)])
        quality = F.pad(quality, (0, 1))
        is_seen = masks.flatten(1).any(1)
        masks = masks[is_seen]
        quality = quality[is_seen]
        boxes = (masks_to_boxes(masks) + masks.new_tensor([0, 0, 1, 1])) / masks.shape[-1]
        growth = (boxes[:, 2:] - boxes[:, :2]).prod(1) / template.sides.prod()
        is_plausible = growth.log().abs() < math.log(MAX_GROWTH)
        is_plausible[-1] = True
        [kept] = is_plausible.nonzero().T
        kept = kept[nms(boxes[kept], quality[kept], DUPLICATE_IOU)]
        return self._describe(frame, features, masks[kept], boxes[kept], quality[kept])

    def _describe(
        self, frame: np.ndarray, features: FrameFeatures, masks: Tensor, boxes: Tensor, quality: Tensor
    ) -> Regions:
        """Returns the regions of the bool `masks` [K, S / 2, S / 2], on the CPU."""
        weights = masks.float()
        grid = features.patches
        pooled = F.adaptive_avg_pool2d(weights, grid.shape[-1]).flatten(1) @ grid.flatten(1).T

        image = self._image(frame, self.size // 2)
        colours = torch.stack([_histogram(image[:, mask]) for mask in masks]).sqrt()
        looks = (F.normalize(look).half() for look in (pooled, colours))
        return Regions(*(part.cpu() for part in (boxes, quality, *looks)))

    def _image(self, frame: np.ndarray, size: int) -> Tensor:
        """Returns a uint8 frame [H, W, 3] as [3, size, size] in 0..1, on the device."""
        return resize(torch.from_numpy(frame)[None], size)[0].to(self.device) / 255

    def _on_device(self, features: FrameFeatures) -> FrameFeatures:
        return FrameFeatures(*(part.to(self.device).float() for part in features))


def _best_places(patches: Tensor, image: Tensor, template: Template) -> Tensor:
    """Returns the centres [PLACES, 2] of the boxes in which the template fits best, as fractions of the frame's sides.

    `patches` is [C, G, G], and `image` [3, 4G, 4G] is in 0..1.
    """
    side = image.shape[-1]
    likeness = torch.einsum("pc,cyx->pyx", template.patches, patches)
    likeness = F.interpolate(likeness[:, None], side, mode="bicubic")
    likeness -= COLOUR_WEIGHT * torch.cdist(template.pixels, image.flatten(1).T).view_as(likeness)
    # Each point of the template votes for the centre that would put the point on a pixel like itself.
    places = _grid_points(side, image.device)
    offsets = (_grid_points(TEMPLATE_SIDE, image.device) - 0.5) * template.sides
    where = (2 * (places + offsets[:, None]) - 1)[:, None]
    votes = template.weights @ F.grid_sample(likeness, where, padding_mode="border", align_corners=False).flatten(1)
    centres = []
    for _ in range(PLACES):
        centres.append(places[votes.argmax()])
        votes[((places - centres[-1]).abs() <= 0.6 * template.sides).all(1)] = -torch.inf
    return torch.stack(centres)


def _grid_points(side: int, device: torch.device) -> Tensor:
    """Returns the centres (x, y) [side * side, 2] of a unit square's cells, row by row."""
    steps = (torch.arange(side, device=device) + 0.5) / side
    return torch.cartesian_prod(steps, steps).flip(1)


def _sample(grid: Tensor, boxes: Tensor, side: int) -> Tensor:
    """Resamples the parts of a square `grid` [C, H, H] that lie in relative `boxes` [K, 4], as [K, C, side, side]."""
    return roi_align(grid[None], [boxes], side, grid.shape[-1], aligned=True)


def _doubled(logits: Tensor) -> Tensor:
    return F.interpolate(logits[None], scale_factor=2, mode="bilinear")[0]


def _filled(boxes: Tensor, side: int) -> Tensor:
    """Returns bool masks [K, side, side] of the pixels that relative `boxes` [K, 4] touch."""
    points = _grid_points(side, boxes.device)
    inside = (points >= boxes[:, None, :2] - 0.5 / side) & (points <= boxes[:, None, 2:] + 0.5 / side)
    return inside.all(2).view(-1, side, side)


def _without_specks(mask: np.ndarray) -> np.ndarray:
    """Returns a bool mask without its small pieces, which would stretch its box."""
    pieces, _ = ndimage.label(mask)
    areas = np.bincount(pieces[mask], minlength=1)
    return mask & (areas >= SPECK_FRACTION * areas.max())[pieces]


def _histogram(pixels: Tensor) -> Tensor:
    """Counts RGB `pixels` [3, P] in COLOUR_LEVELS ** 3 bins. Each pixel is spread over the bins nearest to it."""
    levels = torch.arange(COLOUR_LEVELS, device=pixels.device)
    red, green, blue = (1 - (pixels[..., None] * (COLOUR_LEVELS - 1) - levels).abs()).clamp(min=0)
    return (red.T @ (green[:, :, None] * blue[:, None]).flatten(1)).flatten()
