"""Videos of what a policy saw, with its slots, their importance and the routed attention drawn on."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from objdream.core.data.masks import SLOT_COLOURS
from objdream.core.data.video import video_writer
from objdream.core.utils.files import atomic

HEIGHT, ROW, BAR, TINT = 256, 18, 70, 0.25
PAPER, INK, TRACK = (24, 27, 32), (235, 235, 235), (62, 66, 74)
BARS = ("importance", "attention")

Details = Sequence[Mapping[str, Any]]


def full_mask(mask: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """bool [H, W], from a policy's coarse uint8 mask."""
    return np.asarray(Image.fromarray(mask).resize((size[1], size[0]), Image.Resampling.BILINEAR)) > 127


def write_film(path: Path, views: Sequence[tuple[Mapping[str, np.ndarray], Details]], camera: str, fps: float) -> None:
    """A frame for each of the policy's looks. `camera` is the external one, which comes first."""
    rows = max(len(details) for _, details in views)
    frames = (_frame(images, details, camera, rows) for images, details in views)  # one at a time, to bound memory
    first = next(frames)
    with atomic(path) as partial, video_writer(partial, fps, first.shape[:2]) as write:
        for frame in itertools.chain([first], frames):
            write(frame)


def _frame(images: Mapping[str, np.ndarray], details: Details, camera: str, rows: int) -> np.ndarray:
    pictures = [Image.fromarray(images[name]) for name in sorted(images, key=lambda name: name != camera)]
    scale = HEIGHT / pictures[0].height
    pictures = [each.resize((round(each.width * HEIGHT / each.height), HEIGHT)) for each in pictures]
    lefts = np.cumsum([0, *(each.width for each in pictures)]).tolist()
    frame = Image.new("RGB", (lefts[-1], HEIGHT + ROW * (rows + 1) * bool(rows)), PAPER)
    for picture, left in zip(pictures, lefts, strict=False):
        frame.paste(picture, (left, 0))
    pen, font = ImageDraw.Draw(frame), ImageFont.load_default(12)
    columns = {name: frame.width - (len(BARS) - at) * (BAR + 8) for at, name in enumerate(BARS)}
    # Attention is drawn as each slot's share of all that the slots get.
    whole = {"importance": 1, "attention": sum(each["attention"] or 0 for each in details) or 1}
    for row, (each, colour) in enumerate(zip(details, itertools.cycle(SLOT_COLOURS), strict=False), 1):
        top = HEIGHT + ROW * row
        if each["visibility"] > 0.5:
            mask = full_mask(each["mask"], (HEIGHT, lefts[1]))
            frame.paste(colour, (0, 0), Image.fromarray(mask * np.uint8(255 * TINT)))
            pen.line((scale * np.array(each["box"]))[[0, 1, 2, 1, 2, 3, 0, 3, 0, 1]].tolist(), colour)
        pen.text((6, top), each["phrase"], colour, font)
        for name, left in columns.items():
            if each[name] is not None:
                pen.text((left, HEIGHT + 2), name * (row == 1), INK, font)
                pen.rectangle((left, top + 3, left + BAR, top + 12), TRACK)
                pen.rectangle((left, top + 3, left + BAR * each[name] / whole[name], top + 12), colour)
    return np.asarray(frame)
