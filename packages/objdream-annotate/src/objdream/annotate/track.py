"""Following one object: where SAM2 should look, and what to believe of its answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from objdream.annotate.colours import changed
from objdream.annotate.sam2 import MaskPrediction, TrackerMemory
from objdream.core.config.schema import AnnotateConfig
from objdream.core.storage.annotation_status import Box

CONTEXT, MARGIN = 1.5, 0.1  # a window's side is this many times the object's, plus this share of the frame's
SMALLEST_WINDOW = 48
MOMENTUM = 0.5  # the share of its last move that an object is expected to repeat
FREE_GROWTH = 1.3  # the factor by which a mask may exceed its usual area at no cost
AREA_SMOOTHING = 0.05  # how fast the usual area follows the masks
STILL_SHARE, STILL_FRAMES = 0.01, 15  # a mask is kept while so few pixels about it change, for at most so many frames
ARRIVAL_SHARE = 0.3  # an object that comes to a new place changes at least this share of the pixels there
SCENERY_SHARE = 0.8  # a piece with more of its pixels as they were before the object came is no part of it


class Window(NamedTuple):
    """A part of a frame, in whole pixels."""

    x0: int
    y0: int
    x1: int
    y1: int

    @classmethod
    def around(cls, centre: np.ndarray, sides: np.ndarray | float, frame: np.ndarray) -> Self:
        """Moved or cut to lie inside `frame`."""
        whole = np.array(frame.shape[1::-1])
        sides = np.minimum(np.round(sides), whole)
        corner = np.clip(np.round(centre - sides / 2), 0, whole - sides)
        return cls(*map(int, (*corner, *(corner + sides))))

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.y0, self.y1), slice(self.x0, self.x1)

    @property
    def shape(self) -> tuple[int, int]:
        return self.y1 - self.y0, self.x1 - self.x0

    def crop(self, frame: np.ndarray, size: int) -> Tensor:
        """uint8 [3, size, size]."""
        pixels = torch.from_numpy(frame[self.slices]).permute(2, 0, 1)[None]
        return F.interpolate(pixels, size, mode="bicubic", antialias=True)[0]


class TrackerInput(NamedTuple):
    """One row of `Sam2`'s inputs."""

    crop: Tensor
    last_mask: Tensor
    choice: Tensor
    first: Tensor
    memory: TrackerMemory


@dataclass
class Proposal:
    """A mask that the other objects have not yet contested."""

    window: Window
    logits: np.ndarray  # of the window's shape
    choice: int
    memory: TrackerMemory


class Track:
    """An object from the frame of its box on. SAM2 sees it through a window that moves with it."""

    def __init__(self, config: AnnotateConfig, box: Box, frame: np.ndarray) -> None:
        self.config, self.box, self.frame = config, np.array(box, float), frame  # as last seen
        self.first_frame = frame
        self.mask = self.first_mask = np.zeros(frame.shape[:2], bool)
        self.velocity, self.first_side = np.zeros(2), _sides(self.box).max()
        self.areas = np.zeros(2)  # in the prompted frame, and smoothed over those since
        self.sightings = self.missed = self.kept = 0

    def window(self, zoom_out: float = 1, box: np.ndarray | None = None) -> Window:
        """About `box`, or else about where the object is expected."""
        centre = _centre(self.box) + MOMENTUM * self.velocity if box is None else _centre(box)
        extent = max(self.first_side, *_sides(self.box if box is None else box))
        side = max(SMALLEST_WINDOW, CONTEXT * extent + MARGIN * max(self.frame.shape))
        return Window.around(centre, zoom_out * side, self.frame)

    def search_window(self) -> Window:
        """While the object is missing: its last place, then ever wider views up to the whole frame, in turn."""
        widenings = int(np.ceil(np.log2(max(self.frame.shape) / max(self.window().shape))))
        return self.window(2 ** (self.missed % (widenings + 1)))

    def look(self, frame: np.ndarray, window: Window) -> TrackerInput:
        return TrackerInput(window.crop(frame, self.config.tracker_size), *self.past)

    def is_still(self, frame: np.ndarray) -> bool:
        """Whether the last mask holds, as nothing about it has changed. Counts the frames for which it has."""
        near = Window.around(_centre(self.box), 1.2 * _sides(self.box) + 4, frame)
        still = not self.missed and self._changed(frame, near).sum() < STILL_SHARE * self.mask[near.slices].sum()
        self.kept = self.kept + 1 if still and self.kept < STILL_FRAMES else 0
        return self.kept > 0

    def propose(
        self, frame: np.ndarray, window: Window, sighting: MaskPrediction, others: Sequence[Self]
    ) -> Proposal | None:
        """The best of SAM2's candidates, from one row of its answer. None if the object is not in the window."""
        if self.sightings and not sighting.present:
            return None
        for place, choice in enumerate(self._ranked(window, sighting) if self.sightings else [0]):
            logits = F.interpolate(sighting.logits[None, choice, None], window.shape, mode="bilinear")[0, 0].numpy()
            if self.sightings:
                logits[self._bystanders(frame, window, logits > 0, others)] = -1
            else:  # given a plate's box, SAM2 may take only its rim
                logits[ndimage.binary_fill_holes(logits > 0) & (logits <= 0)] = 1
            # A runner-up counts only if the favourite was a bystander, and what is left has the object's size.
            if 0 < np.count_nonzero(logits > 0) < (FREE_GROWTH * self.areas.max() if place else np.inf):
                return Proposal(window, logits, choice, sighting.memory)
        return None

    def _ranked(self, window: Window, sighting: MaskPrediction) -> list[int]:
        """Once SAM2 has taken the arm for the gripper it remembers the arm, so sudden growth counts against a mask."""
        areas = np.maximum((sighting.logits.numpy() > 0).mean((1, 2)) * np.prod(window.shape), 1)
        growth = np.log(areas / (FREE_GROWTH * self.areas.max())).clip(0)
        return np.argsort(self.config.growth_penalty * growth - sighting.quality.numpy()).tolist()

    def _bystanders(self, frame: np.ndarray, window: Window, mask: np.ndarray, others: Sequence[Self]) -> np.ndarray:
        """The pieces of `mask` that were there before as something else: a look-alike, or scenery of its colour."""
        pieces, count = ndimage.label(mask)

        def share(pixels: np.ndarray) -> np.ndarray:
            return np.bincount(pieces[pixels & mask], minlength=count + 1) / sizes

        sizes = np.maximum(np.bincount(pieces[mask], minlength=count + 1), 1)
        last, first = self.mask[window.slices], self.first_mask[window.slices]
        look_alike = (share(last | first) == 0) & (share(self._changed(frame, window)) < ARRIVAL_SHARE)
        taken = np.any([np.zeros_like(last), *(each.mask[window.slices] for each in others if not each.missed)], 0)
        look_alike |= (share(last) == 0) & (share(taken) > ARRIVAL_SHARE)
        scenery = share(~first & ~changed(frame[window.slices], self.first_frame[window.slices])) > SCENERY_SHARE
        return mask & (look_alike | scenery)[pieces]

    def better_window(self, proposal: Proposal | None) -> Window | None:
        """Where to look again in the same frame: wider if the object has just gone, or about it if it was cut off."""
        if proposal is None:
            return None if self.missed else self.window(2)
        window, whole = proposal.window, (0, 0, *self.frame.shape[1::-1])
        box = _bounds(proposal.logits > 0) + np.tile(window[:2], 2)
        better = self.window(box=box)
        cut_off = ((box == window) & (box != whole)).any()
        return better if cut_off or max(window.shape) > 1.5 * max(better.shape) else None

    def settle(self, frame: np.ndarray, proposal: Proposal | None, mask: np.ndarray) -> None:
        """Take `mask`, bool [H, W], which is what the other objects left of `proposal`."""
        if proposal is None or not (inside := mask[proposal.window.slices]).any():
            self.missed, self.velocity = self.missed + 1, np.zeros(2)
            return
        box, area = _bounds(inside) + np.tile(proposal.window[:2], 2), inside.sum()
        if self.sightings:
            self.areas[1] += AREA_SMOOTHING * (area - self.areas[1])
            self.velocity = (_centre(box) - _centre(self.box)) * (not self.missed)
        else:
            self.areas[:], self.first_mask = area, mask
        # Scaled up from the logits, whose outline is finer than the video's pixels.
        logits = torch.from_numpy(np.where(inside, proposal.logits, -np.abs(proposal.logits)))
        remembered = F.interpolate(logits[None, None], self.config.tracker_size, mode="bilinear")[0] > 0
        self.past = remembered, torch.tensor(proposal.choice), torch.tensor(not self.sightings), proposal.memory
        self.box, self.frame, self.mask, self.missed, self.sightings = box, frame, mask, 0, self.sightings + 1

    def _changed(self, frame: np.ndarray, window: Window) -> np.ndarray:
        return changed(frame[window.slices], self.frame[window.slices])


def _bounds(mask: np.ndarray) -> np.ndarray:
    """x0, y0, x1, y1 of bool [H, W]; zeros if it is empty."""
    columns, rows = np.flatnonzero(mask.any(0)), np.flatnonzero(mask.any(1))
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1] if len(rows) else [0] * 4, float)


def _centre(box: np.ndarray) -> np.ndarray:
    return (box[:2] + box[2:]) / 2


def _sides(box: np.ndarray) -> np.ndarray:
    return box[2:] - box[:2]
