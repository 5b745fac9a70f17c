"""Makes the videos, pictures and masks that the review page shows."""

import io
import tempfile
import threading
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from objdream.annotate.review.snapshot import Snapshot, revision
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.masks import decode_mask
from objdream.core.data.video import video_writer
from objdream.core.storage.annotations import Annotation, annotation_path
from objdream.core.storage.artifacts import read_header
from objdream.core.storage.layout import RUN_FILE
from objdream.core.storage.run import Run

TILE_SIDE = 320  # The longer side of a picture in the grid, in pixels.
CLOSE_UP = 2.0  # A close-up is this many times as wide as its object.
OUTLINE = (255, 60, 190)
BOX = (255, 230, 0)


class Media:
    """The source of a run's pictures. It opens the dataset again whenever `annotate` has run, to see new episodes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._opening = threading.Lock()
        self._opened = lru_cache(1)(self._open)
        self._video = lru_cache(8)(_encode_video)
        self._opened(revision(folder, RUN_FILE))

    def _open(self, _revision: str) -> tuple[Dataset, dict[int, Episode]]:
        dataset = Run.open(self.folder).open_dataset()
        return dataset, {episode.index: episode for episode in dataset}

    def _episode(self, index: int) -> tuple[Episode, str, float]:
        """Returns an episode, the camera in which it was annotated, and the frame rate."""
        with self._opening:
            dataset, episodes = self._opened(revision(self.folder, RUN_FILE))
        episode = episodes[index]
        return episode, read_header(annotation_path(self.folder, index)).info["camera"], dataset.fps

    def _annotation(self, index: int, snapshot: Snapshot) -> tuple[Annotation, str, list[str]]:
        """Returns an episode's annotation, its hash, and the id of each track's object.

        There are no ids if the episode has been tracked again since it was scored, because its objects may differ.
        """
        tracks = snapshot.status.quality.episodes[index]
        path = annotation_path(self.folder, index)
        content = read_header(path).hash
        annotation = Annotation.load(path)
        is_scored = snapshot.status.quality.describes(index, content) and read_header(path).hash == content
        return annotation, content, [track.object_id for track in tracks] if is_scored else []

    def masks(self, index: int, snapshot: Snapshot) -> dict[str, Any]:
        """Returns an episode's instruction and its run-length encoded masks, as JSON values."""
        episode, _, fps = self._episode(index)
        annotation, content, ids = self._annotation(index, snapshot)
        parts = {name: getattr(annotation, name).tolist() for name in ("edges", "offsets", "labelled")}
        recording = {"instruction": episode.instruction, "fps": fps, "video": episode.fingerprint(annotation.camera)}
        return parts | recording | {"episode": index, "size": annotation.size, "hash": content, "ids": ids}

    def video(self, index: int) -> bytes:
        return self._video(*self._episode(index))

    def still(self, index: int, frame: int) -> bytes:
        """Returns one frame as a JPEG file, which the page shows until the video is ready."""
        episode, camera, _ = self._episode(index)
        return _jpeg(Image.fromarray(episode.frame(camera, frame)))

    def tile(self, index: int, object_id: str, frame: int | None, close_up: bool, snapshot: Snapshot) -> bytes:
        """Returns a small JPEG file of one frame, with an object's outline and box.

        If `frame` is None, the picture shows the object's last labelled frame.
        """
        episode, camera, _ = self._episode(index)
        annotation, _, ids = self._annotation(index, snapshot)
        n = ids.index(object_id) if object_id in ids else None
        if frame is None:
            frame = 0 if n is None else int(np.flatnonzero(annotation.labelled[:, n]).max(initial=0))
        picture = Image.fromarray(episode.frame(camera, frame))
        runs = np.zeros(0, np.int32) if n is None else annotation.run_lengths(frame, n)
        mask = Image.fromarray(decode_mask(runs, annotation.size)).convert("L")
        boxes = snapshot.boxes(index, snapshot.prompt(index, object_id))
        box = next((box["box"] for box in boxes if box["frame"] == frame), None)
        return _jpeg(_outlined(picture, mask, box, close_up))


def _outlined(picture: Image.Image, mask: Image.Image, box: tuple[float, ...] | None, close_up: bool) -> Image.Image:
    """Returns the picture at the size of a tile, with the mask's outline and the box drawn on it."""
    whole = np.array(picture.size, float)
    corner = np.zeros(2)
    sides = whole
    if close_up and (bounds := mask.getbbox() or box):
        low, high = np.reshape(bounds, (2, 2))
        sides = whole * np.clip(CLOSE_UP * ((high - low) / whole).max(), 0.15, 1)
        corner = np.clip((low + high - sides) / 2, 0, whole - sides)
    scale = TILE_SIDE / sides.max()
    width, height = np.maximum(np.round(sides * scale), 1).astype(int).tolist()
    x0, y0 = corner
    x1, y1 = np.minimum(corner + sides, whole)
    tile = picture.resize((width, height), box=(x0, y0, x1, y1))
    inside = mask.resize((width, height), Image.Resampling.NEAREST, (x0, y0, x1, y1))
    for colour, side in ((0, 0, 0), 7), (OUTLINE, 5):
        ring = np.asarray(inside.filter(ImageFilter.MaxFilter(side))) > np.asarray(inside)
        tile.paste(colour, mask=Image.fromarray(ring))
    if box:
        ImageDraw.Draw(tile).rectangle(((np.reshape(box, (2, 2)) - corner) * scale).ravel().tolist(), outline=BOX)
    return tile


def _jpeg(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def _encode_video(episode: Episode, camera: str, fps: float) -> bytes:
    """Encodes an episode as an MP4 file for the browser.

    The dataset's file cannot be sent as it is. It may be AV1, hold several episodes, be upside down, or not be a video.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "episode.mp4"
        with video_writer(path, fps, episode.image_size(camera)) as write:
            for frame in episode.stream(camera):
                write(frame)
        return path.read_bytes()
