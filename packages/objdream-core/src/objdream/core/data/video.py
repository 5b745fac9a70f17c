"""Frames from video files and from pictures inside parquet, and writing video."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from objdream.core.errors import ObjDreamError, first_line


@dataclass(frozen=True)
class VideoClip:
    """`length` frames of a video, from `start_s` after its first frame."""

    path: Path
    start_s: float
    length: int
    fps: float

    def __iter__(self) -> Iterator[np.ndarray]:
        count = 0
        try:
            with av.open(str(self.path)) as container:
                stream = container.streams.video[0]
                time_base = stream.time_base or Fraction(1, av.time_base)
                start = (stream.start_time or 0) + self.start_s / time_base
                if self.start_s:
                    container.seek(round(start), stream=stream)
                earliest = start - 0.5 / self.fps / time_base
                for frame in container.decode(stream):
                    if frame.pts is None or frame.pts >= earliest:
                        yield frame.to_ndarray(format="rgb24")
                        count += 1
                        if count == self.length:
                            return
        except av.FFmpegError as error:
            raise ObjDreamError(f"{self.path} cannot be decoded ({error.strerror}): copy it again") from error
        raise ObjDreamError(f"{self.path} has {count} frames from {self.start_s:g} s on, for {self.length} rows")


@dataclass(frozen=True)
class ParquetImages:
    """An episode's rows of an image column."""

    path: Path
    column: str
    episode: int

    def __iter__(self) -> Iterator[np.ndarray]:
        table = pq.read_table(self.path, columns=[self.column], filters=[("episode_index", "=", self.episode)])
        for row, cell in enumerate(table[self.column]):
            try:
                yield np.array(Image.open(io.BytesIO(cell["bytes"].as_py())).convert("RGB"))
            except OSError as error:
                where = f"{self.column} of episode {self.episode}, row {row}"
                raise ObjDreamError(f"{self.path}: {where} is no picture ({first_line(error)})") from error


@contextmanager
def video_writer(path: Path, fps: int, size: tuple[int, int]) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends a uint8 [H, W, 3] frame to an H.264 file, in a form that browsers play."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=fps, options={"crf": "14", "g": "10", "preset": "veryfast"})
        stream.height, stream.width = size
        stream.pix_fmt = "yuv420p"
        yield lambda frame: container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
