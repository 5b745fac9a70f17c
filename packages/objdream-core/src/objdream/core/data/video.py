"""Reading frames from video files, and writing video."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any

import av
import numpy as np

from objdream.core.data.faults import reading
from objdream.core.errors import ObjDreamError

SPARE_FRAMES, SPARE_SHARE = 2, 0.1  # recorders often leave a little video over; more means that the rates differ


@dataclass(frozen=True)
class VideoClip:
    """`length` frames of a video, from `start_s` after its first frame."""

    path: Path
    length: int
    fps: float
    start_s: float = 0.0
    end_s: float = np.inf

    def read(self, start: int) -> Iterator[np.ndarray]:
        count, start_s = start, self._times()[start] if start else self.start_s
        with _opened(self.path) as (container, stream):
            first = (stream.start_time or 0) + start_s / stream.time_base
            if start_s:
                container.seek(round(first), stream=stream)
            earliest = first - 0.5 / self.fps / stream.time_base
            converter = av.video.reformatter.VideoReformatter()  # made once: a frame would make its own
            for frame in container.decode(stream):
                if frame.pts is None or frame.pts >= earliest:
                    yield converter.reformat(frame, format="rgb24").to_ndarray()
                    count += 1
                    if count == self.length:
                        return
        raise self._mismatch(count)

    def check(self) -> None:
        if (count := len(self._times())) > self.length * (1 + SPARE_SHARE) + SPARE_FRAMES:
            raise self._mismatch(count)

    def _times(self) -> np.ndarray:
        """Of the clip's frames, in seconds."""
        with reading(self.path, "cannot be decoded"):
            status = self.path.stat()
        times = _frame_times(self.path, status.st_size, status.st_mtime_ns)
        first, last = np.searchsorted(times, np.array([self.start_s, self.end_s]) - 0.5 / self.fps)
        if last - first < self.length:
            raise self._mismatch(last - first)
        return times[first:last]

    def _mismatch(self, count: int) -> ObjDreamError:
        return ObjDreamError(f"{self.path} has {count} frames from {self.start_s:g} s on, for {self.length} rows")


@lru_cache(64)
def _frame_times(path: Path, *_version: int) -> np.ndarray:
    """Seconds from the first frame, without decoding. A file that was cut off gives only the frames that it holds."""
    with _opened(path) as (container, stream):
        packets = (each for each in container.demux(stream) if not (each.is_corrupt or each.is_discard))
        stamps = np.sort([packet.pts for packet in packets if packet.pts is not None])
        return (stamps - (stream.start_time or 0)) * float(stream.time_base)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    # A file that is really a playlist must not lead anywhere but to other files.
    with (
        reading(path, "cannot be decoded", av.FFmpegError, IndexError),
        av.open(str(path.absolute()), container_options={"protocol_whitelist": "file"}) as container,
    ):
        yield container, container.streams.video[0]


@contextmanager
def video_writer(path: Path, fps: float, size: tuple[int, int]) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends a uint8 [H, W, 3] frame to an H.264 file, in a form that browsers play."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", "mp4") as container:
        options = {"crf": "14", "g": "10", "preset": "veryfast"}
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options=options)
        stream.height, stream.width = (side + side % 2 for side in size)  # the format needs even sides
        stream.pix_fmt = "yuv420p"
        yield lambda frame: container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
