"""Follows one object through a video: chooses the window that SAM2 sees, and decides which predicted mask to accept."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from objdream.annotate.appearance import Appearance
from objdream.annotate.colours import NOISE, changed
from objdream.annotate.prompts import Prompt
from objdream.annotate.sam2 import MaskPrediction, TrackerMemory
from objdream.annotate.shape import Shape, bounding_slices
from objdream.core.config.schema import AnnotateConfig

# A window's side is CONTEXT times the object's side, plus MARGIN times the frame's side.
CONTEXT = 1.5
MARGIN = 0.1
SMALLEST_WINDOW = 48  # The minimum side of a window, in pixels.
MOMENTUM = 0.5  # An object is expected to repeat this fraction of its last move.
FREE_GROWTH = 1.3  # A mask may exceed its reference area by this factor without a penalty.
AREA_SMOOTHING = 0.05  # The weight of the newest mask in the running average of the area.
# A mask is reused, for at most STILL_FRAMES frames, while the changed pixels near it are below this fraction of it.
STILL_FRACTION = 0.01
STILL_FRAMES = 15
ARRIVAL_FRACTION = 0.3  # An object that moves to a new place changes at least this fraction of the pixels there.
SCENERY_FRACTION = 0.8  # A piece of a mask is background if more than this fraction of it was there before the object.
TRIM_FRACTION = 0.1  # A mask is trimmed if more than this fraction of it has colours that its object did not have.
TRIM_STRETCH = 1.25  # A gripper's mask is trimmed if it is more than this many times as long as expected.
KEPT_LENGTH = 0.8  # The fraction of the expected length that is kept. SAM2 extends a short mask to the gripper's end.


class Window(NamedTuple):
    """A rectangular part of a frame, in whole pixels."""

    x0: int
    y0: int
    x1: int
    y1: int

    @classmethod
    def around(cls, centre: np.ndarray, sides: np.ndarray | float, frame: np.ndarray) -> Self:
        """Returns a window of size `sides` around `centre`, moved or cut so that it lies inside `frame`."""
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

    def edge(self, frame: np.ndarray) -> np.ndarray:
        """Returns a bool mask of this window's outermost pixels, and of those in or beside the video's black bars."""
        inside = np.zeros(frame.shape[:2], bool)
        inside[bounding_slices(frame[..., 1] > NOISE)] = True
        return ~ndimage.minimum_filter(inside[self.slices], 5, mode="constant")

    def crop(self, frame: np.ndarray, size: int) -> Tensor:
        """Returns this part of `frame`, resized to uint8 [3, size, size]."""
        pixels = torch.from_numpy(frame[self.slices]).permute(2, 0, 1)[None]
        return F.interpolate(pixels, size, mode="bicubic", antialias=True)[0]


class TrackerInput(NamedTuple):
    """The inputs of `Sam2.forward` for one object, without the batch axis."""

    crop: Tensor
    last_mask: Tensor
    choice: Tensor
    first: Tensor
    memory: TrackerMemory


@dataclass
class Proposal:
    """A candidate mask for one object, before its overlaps with the other objects' masks are resolved."""

    window: Window
    logits: np.ndarray  # The mask logits, which have the shape of the window.
    choice: int  # The index of this mask among SAM2's candidates.
    memory: TrackerMemory


class Track:
    """The tracking state of one object, from the frame of its box on.

    SAM2 sees the object through a window that moves with it.
    """

    def __init__(self, config: AnnotateConfig, prompt: Prompt, frame: np.ndarray) -> None:
        self.config = config
        self.is_gripper = prompt.role == "robot"
        # The box, frame and mask from the last time that SAM2 found the object.
        self.box = np.array(prompt.box, float)
        self.frame = frame
        self.mask = np.zeros(frame.shape[:2], bool)
        self.velocity = np.zeros(2)
        self.first_frame = frame
        self.first_mask = self.mask
        self.first_side = _sides(self.box).max()
        self.areas = np.zeros(2)  # The area of the first mask, and a running average of the areas since.
        self.frames_seen = 0  # The number of frames in which SAM2 has found the object.
        self.frames_missed = 0  # The number of consecutive frames, up to now, in which SAM2 did not find it.
        self.frames_reused = 0  # The number of consecutive frames, up to now, that reused the last mask.

    def window(self, zoom_out: float = 1, box: np.ndarray | None = None) -> Window:
        """Returns a window around `box`, or by default around the place where the object is expected next.

        The window's side is its usual side multiplied by `zoom_out`.
        """
        centre = _centre(self.box) + MOMENTUM * self.velocity if box is None else _centre(box)
        extent = max(self.first_side, *_sides(self.box if box is None else box))
        side = max(SMALLEST_WINDOW, CONTEXT * extent + MARGIN * max(self.frame.shape))
        return Window.around(centre, zoom_out * side, self.frame)

    def search_window(self) -> Window:
        """Returns the first window to try in a frame.

        While the object is missing, successive frames cycle from its last place through ever wider windows, up to the
        whole frame.
        """
        widenings = int(np.ceil(np.log2(max(self.frame.shape) / max(self.window().shape))))
        return self.window(2 ** (self.frames_missed % (widenings + 1)))

    def model_input(self, frame: np.ndarray, window: Window) -> TrackerInput:
        """Returns SAM2's inputs for finding the object in `window`."""
        return TrackerInput(window.crop(frame, self.config.tracker_size), *self.past)

    def reuse_mask(self, frame: np.ndarray) -> bool:
        """Returns whether the last mask can be reused for this frame, and counts the reuse. Call it once per frame.

        A mask is reused while the object is not missing and almost no pixel near it has changed, for at most
        `STILL_FRAMES` frames in a row.
        """
        near = Window.around(_centre(self.box), 1.2 * _sides(self.box) + 4, frame)
        is_still = (
            not self.frames_missed and self._changed(frame, near).sum() < STILL_FRACTION * self.mask[near.slices].sum()
        )
        self.frames_reused = self.frames_reused + 1 if is_still and self.frames_reused < STILL_FRAMES else 0
        return self.frames_reused > 0

    def propose(
        self, frame: np.ndarray, window: Window, prediction: MaskPrediction, others: Sequence[Self]
    ) -> Proposal | None:
        """Returns the best of SAM2's candidate masks for this object, or None if the object is not in the window.

        Pieces that belong to a similar object or to the background are removed first. The result is also None if no
        candidate has a usable piece left. `others` holds the tracks of the other objects in the frame.
        """
        if self.frames_seen and not prediction.present:
            return None
        for rank, choice in enumerate(self._ranked(window, prediction) if self.frames_seen else [0]):
            logits = F.interpolate(prediction.logits[None, choice, None], window.shape, mode="bilinear")[0, 0].numpy()
            if self.frames_seen:
                logits[self._distractors(frame, window, logits > 0, others)] = -1
                logits[self._attachments(frame, window, logits > 0)] = -1
                logits[self._arm(frame, window, logits > 0)] = -1
            else:  # Holes are filled, because SAM2 may segment only the rim when it is given a plate's box.
                logits[ndimage.binary_fill_holes(logits > 0) & (logits <= 0)] = 1
            # A later candidate is tried only if nothing was left of the best one. It must not exceed the object's size.
            max_area = FREE_GROWTH * self.areas.max() if rank else np.inf
            if 0 < np.count_nonzero(logits > 0) < max_area:
                return Proposal(window, logits, choice, prediction.memory)
        return None

    def _ranked(self, window: Window, prediction: MaskPrediction) -> list[int]:
        """Returns the indices of SAM2's candidates, best first, after a penalty for sudden growth.

        Without the penalty, a gripper's mask can spread up the arm, and SAM2's memory then keeps that mistake.
        """
        areas = np.maximum((prediction.logits.numpy() > 0).mean((1, 2)) * np.prod(window.shape), 1)
        growth = np.log(areas / (FREE_GROWTH * self.areas.max())).clip(0)
        return np.argsort(self.config.growth_penalty * growth - prediction.quality.numpy()).tolist()

    def _distractors(self, frame: np.ndarray, window: Window, mask: np.ndarray, others: Sequence[Self]) -> np.ndarray:
        """Returns a bool mask of the pieces of `mask` that belong to a similar object or to the background.

        Such a piece is recognised because it was already there before the tracked object could have arrived.
        """
        pieces, count = ndimage.label(mask)
        sizes = np.maximum(np.bincount(pieces[mask], minlength=count + 1), 1)

        def fraction_in(pixels: np.ndarray) -> np.ndarray:
            """Returns the fraction of each piece that lies in `pixels`."""
            return np.bincount(pieces[pixels & mask], minlength=count + 1) / sizes

        last = self.mask[window.slices]
        first = self.first_mask[window.slices]
        look_alike = (fraction_in(last | first) == 0) & (fraction_in(self._changed(frame, window)) < ARRIVAL_FRACTION)
        other_masks = [other.mask[window.slices] for other in others if not other.frames_missed]
        taken = np.any([np.zeros_like(last), *other_masks], 0)
        look_alike |= (fraction_in(last) == 0) & (fraction_in(taken) > ARRIVAL_FRACTION)
        unchanged = ~changed(frame[window.slices], self.first_frame[window.slices])
        scenery = fraction_in(~first & unchanged) > SCENERY_FRACTION
        return mask & (look_alike | scenery)[pieces]

    def _attachments(self, frame: np.ndarray, window: Window, mask: np.ndarray) -> np.ndarray:
        """Returns a bool mask of the parts of `mask` that belong to something which only touches the object.

        Examples are a hand's forearm and the fingers around a pen. Such a part has colours that the object did not
        have, and those colours continue to the window's edge. A side of the object that comes into view does not.
        """
        whole = np.zeros_like(self.mask)
        whole[window.slices] = mask
        if not mask.any() or self.appearance.foreign_fraction(frame, whole) < TRIM_FRACTION:
            return np.zeros_like(mask)
        foreign = self.appearance.foreign_pixels(frame, whole, window.slices)
        attached = mask & ndimage.binary_propagation(foreign & window.edge(frame), mask=foreign)
        # The opening also removes the outline of the attached part, whose colours are mixed with the background's.
        return mask & ~ndimage.binary_opening(mask & ~attached) if attached.any() else attached

    def _arm(self, frame: np.ndarray, window: Window, mask: np.ndarray) -> np.ndarray:
        """Returns a bool mask of the part of a gripper's `mask` that has run up the arm to the window's edge.

        This finds an arm that has the gripper's colours. It starts one gripper's length from the mask's far end.
        """
        arm = np.zeros_like(mask)
        if not self.is_gripper:
            return arm
        exits = np.argwhere(mask & window.edge(frame))
        if len(exits) and (shape := Shape.of(mask)).stretch(self.first_shape) > TRIM_STRETCH:
            points = np.argwhere(mask)
            tip = points[np.linalg.norm(points - exits.mean(0), axis=1).argmax()]
            arm[mask] = np.linalg.norm(points - tip, axis=1) > KEPT_LENGTH * shape.expected_length(self.first_shape)
        return arm

    def better_window(self, proposal: Proposal | None) -> Window | None:
        """Returns another window to try in the same frame, or None if there is no need.

        If the object has just disappeared, the new window is wider. If the mask was cut off at the window's edge, or
        the window was much too large, the new window is centred on the mask.
        """
        if proposal is None:
            return None if self.frames_missed else self.window(2)
        window = proposal.window
        whole = (0, 0, *self.frame.shape[1::-1])
        box = _bounds(proposal.logits > 0) + np.tile(window[:2], 2)
        better = self.window(box=box)
        cut_off = ((box == window) & (box != whole)).any()
        return better if cut_off or max(window.shape) > 1.5 * max(better.shape) else None

    def update(self, frame: np.ndarray, proposal: Proposal | None, mask: np.ndarray) -> None:
        """Records the object's final mask, bool [H, W], which is what remains of `proposal` without its overlaps.

        If there is no proposal or the mask is empty, the frame counts as missed and the last mask is kept.
        """
        if proposal is None or not mask[proposal.window.slices].any():
            self.frames_missed += 1
            self.velocity = np.zeros(2)
            return
        inside = mask[proposal.window.slices]
        box = _bounds(inside) + np.tile(proposal.window[:2], 2)
        area = inside.sum()
        if self.frames_seen:
            self.areas[1] += AREA_SMOOTHING * (area - self.areas[1])
            self.velocity = (_centre(box) - _centre(self.box)) * (not self.frames_missed)
        else:
            self.areas[:] = area
            self.first_mask = mask
            self.appearance = Appearance(frame, mask)
            self.first_shape = Shape.of(mask)
        # The mask for SAM2's memory is resized from the logits, which give a finer outline than the binary mask.
        logits = torch.from_numpy(np.where(inside, proposal.logits, -np.abs(proposal.logits)))
        remembered = F.interpolate(logits[None, None], self.config.tracker_size, mode="bilinear")[0] > 0
        self.past = remembered, torch.tensor(proposal.choice), torch.tensor(not self.frames_seen), proposal.memory
        self.box = box
        self.frame = frame
        self.mask = mask
        self.frames_missed = 0
        self.frames_seen += 1

    def _changed(self, frame: np.ndarray, window: Window) -> np.ndarray:
        return changed(frame[window.slices], self.frame[window.slices])


def _bounds(mask: np.ndarray) -> np.ndarray:
    """Returns the bounding box x0, y0, x1, y1 of a bool mask [H, W], or zeros if the mask is empty."""
    rows, columns = bounding_slices(mask)
    return np.array([columns.start, rows.start, columns.stop, rows.stop], float)


def _centre(box: np.ndarray) -> np.ndarray:
    return (box[:2] + box[2:]) / 2


def _sides(box: np.ndarray) -> np.ndarray:
    return box[2:] - box[:2]
