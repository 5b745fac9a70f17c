"""Writes videos of the images that a policy saw, with its slots, their importance and the routed attention drawn on."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from objdream.core.data.masks import SLOT_COLOURS
from objdream.core.data.video import video_writer
from objdream.core.utils.files import atomic

IMAGE_HEIGHT = 256
ROW_HEIGHT = 18
BAR_WIDTH = 70
MASK_OPACITY = 0.25
BACKGROUND_COLOUR = (24, 27, 32)
TEXT_COLOUR = (235, 235, 235)
EMPTY_BAR_COLOUR = (62, 66, 74)
BARS = ("importance", "attention")

SlotDetails = Sequence[Mapping[str, Any]]
"""What one policy call reports about each slot: its phrase, mask, box, visibility, importance and attention."""


def upscale_mask(mask: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Enlarges a policy's coarse uint8 mask to `size` (H, W), and returns bool [H, W], true where it is over 127."""
    return np.asarray(Image.fromarray(mask).resize((size[1], size[0]), Image.Resampling.BILINEAR)) > 127


def write_video(
    path: Path, calls: Sequence[tuple[Mapping[str, np.ndarray], SlotDetails]], external_camera: str, fps: float
) -> None:
    """Writes a frame for each policy call. The cameras lie side by side, with the external camera on the left.

    Each entry of `calls` holds one call's images by camera name, and the details of its slots.
    """
    rows = max(len(details) for _, details in calls)
    # A generator draws one frame at a time, which bounds the memory.
    frames = (_draw_frame(images, details, external_camera, rows) for images, details in calls)
    first = next(frames)
    with atomic(path) as partial, video_writer(partial, fps, first.shape[:2]) as write:
        for frame in itertools.chain([first], frames):
            write(frame)


def _draw_frame(images: Mapping[str, np.ndarray], details: SlotDetails, external_camera: str, rows: int) -> np.ndarray:
    """Draws the images, and below them a table that has room for `rows` slots."""
    views = [Image.fromarray(images[name]) for name in sorted(images, key=lambda name: name != external_camera)]
    scale = IMAGE_HEIGHT / views[0].height
    views = [view.resize((round(view.width * IMAGE_HEIGHT / view.height), IMAGE_HEIGHT)) for view in views]
    lefts = np.cumsum([0, *(view.width for view in views)]).tolist()
    table_height = ROW_HEIGHT * (rows + 1) if rows else 0
    frame = Image.new("RGB", (lefts[-1], IMAGE_HEIGHT + table_height), BACKGROUND_COLOUR)
    for view, left in zip(views, lefts, strict=False):
        frame.paste(view, (left, 0))
    pen = ImageDraw.Draw(frame)
    font = ImageFont.load_default(12)
    columns = {name: frame.width - (len(BARS) - index) * (BAR_WIDTH + 8) for index, name in enumerate(BARS)}
    # A slot's attention is drawn as a fraction of the attention that all the slots get.
    full_bar = {"importance": 1, "attention": sum(slot["attention"] or 0 for slot in details) or 1}
    for row, (slot, colour) in enumerate(zip(details, itertools.cycle(SLOT_COLOURS), strict=False), 1):
        top = IMAGE_HEIGHT + ROW_HEIGHT * row
        if slot["visibility"] > 0.5:
            mask = upscale_mask(slot["mask"], (IMAGE_HEIGHT, lefts[1]))
            frame.paste(colour, (0, 0), Image.fromarray(mask * np.uint8(255 * MASK_OPACITY)))
            x0, y0, x1, y1 = (scale * np.array(slot["box"])).tolist()
            pen.line([x0, y0, x1, y0, x1, y1, x0, y1, x0, y0], colour)
        pen.text((6, top), slot["phrase"], colour, font)
        for name, left in columns.items():
            if slot[name] is not None:
                if row == 1:
                    pen.text((left, IMAGE_HEIGHT + 2), name, TEXT_COLOUR, font)
                pen.rectangle((left, top + 3, left + BAR_WIDTH, top + 12), EMPTY_BAR_COLOUR)
                pen.rectangle((left, top + 3, left + BAR_WIDTH * slot[name] / full_bar[name], top + 12), colour)
    return np.asarray(frame)
