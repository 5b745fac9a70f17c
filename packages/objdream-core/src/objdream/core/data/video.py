"""Reads frames from video files, and writes video files.

PyAV is imported only when a video is used, so that a server or a GPU check starts without loading FFmpeg.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from objdream.core.config.schema import DataConfig
from objdream.core.data.alignment import (
    SPARE_FRACTION,
    SPARE_FRAMES,
    UnalignedError,
    VideoSpan,
    frames_by_time,
    frames_in_order,
)
from objdream.core.data.faults import reading
from objdream.core.errors import ErrorCode, ObjDreamError

CACHED_VIDEOS = 4096
# Joining videos of these codecs adds codec parameters to the start of each keyframe. So that joining changes no
# fingerprint, only the last bytes of their keyframes are hashed.
KEYFRAME_TAIL = 16
IN_BAND_CODECS = ("h264", "hevc")
SHORTEST_SEEK = 8  # Decoding fewer frames than this is faster than seeking past them.


class VideoIndex(NamedTuple):
    """An index of a video's N frames, built from its packets without decoding them.

    The index of a truncated file has only the frames that the file still holds.
    """

    stamps: np.ndarray  # int [N], presentation timestamps in the stream's time base
    times: np.ndarray  # float [N], in seconds from the first frame
    keyframes: np.ndarray  # int [K], as positions among the frames
    is_stamped: bool  # Whether a decoded frame's timestamp identifies the frame.
    checksums: np.ndarray  # int [N], the checksum of each frame's packet


class DisplayTransform(NamedTuple):
    """The rotation or reflection that a video's header asks for: a transposition, followed by flips."""

    transposes: bool = False
    flipped_axes: tuple[int, ...] = ()

    def apply(self, frame: np.ndarray) -> np.ndarray:
        return np.flip(frame.swapaxes(0, 1) if self.transposes else frame, self.flipped_axes)


@dataclass(frozen=True, eq=False)
class VideoClip:
    """A frame source for the part of a video file that belongs to one episode."""

    path: Path
    row_times: np.ndarray  # float [T], in seconds
    fps: float
    config: DataConfig
    span: VideoSpan = field(default_factory=VideoSpan)
    is_disputed: bool = False
    """Whether the metadata also gives a different span, which `data.video_timing=in_order` would read."""

    def pick(self, rows: Sequence[int]) -> Iterator[np.ndarray]:
        turn = self.display_transform()
        return map(turn.apply, _decoded(self.path, self.positions()[list(rows)].tolist()))

    def check(self) -> None:
        self.positions()
        if self.config.video_timing == "in_order":
            count = len(self._in_order())
            rows = len(self.row_times)
            if count > rows * (1 + SPARE_FRACTION) + SPARE_FRAMES:
                raise ObjDreamError(
                    f"{self.path} has {count} frames starting at {self.span.start_s:g} s, which is too many "
                    f"for the episode's {rows} rows: check that the video belongs to this episode",
                    ErrorCode.INVALID_DATASET,
                )

    def fingerprint(self) -> object:
        return video_index(self.path).checksums[self.positions()].tolist(), list(self.display_transform())

    def positions(self) -> np.ndarray:
        """Returns the position in the video of each row's frame, int [T]."""
        if self.config.video_timing == "in_order":
            return np.array(self._in_order()[: len(self.row_times)])
        with self._aligning():
            return frames_by_time(video_index(self.path).times, self.span, self.row_times, self.fps)

    def _in_order(self) -> range:
        with self._aligning():
            return frames_in_order(video_index(self.path).times, self.span, len(self.row_times), self.fps)

    @contextmanager
    def _aligning(self) -> Iterator[None]:
        """Turns an `UnalignedError` into an `ObjDreamError` that names the video."""
        try:
            yield
        except UnalignedError as error:
            raise ObjDreamError(f"{self.path} {error}", ErrorCode.INVALID_DATASET) from None

    def display_transform(self) -> DisplayTransform:
        """Returns the transform that the video's header asks for, or the identity if `data.rotation_tags` is false."""
        return _tagged_turn(self.path, _version(self.path)) if self.config.rotation_tags else DisplayTransform()


def video_index(path: Path) -> VideoIndex:
    """Returns the index of a video. The result is cached until the file changes."""
    return _video_index(path, _version(path))


def _version(path: Path) -> tuple[int, int]:
    """Returns a file's size and modification time, for use in a cache key."""
    with reading(path, "cannot be decoded"):
        status = path.stat()
    return status.st_size, status.st_mtime_ns


@lru_cache(CACHED_VIDEOS)
def _video_index(path: Path, _version: tuple[int, int]) -> VideoIndex:
    with _opened(path) as (container, stream):
        intact = (packet for packet in container.demux(stream) if not (packet.is_corrupt or packet.is_discard))
        packets = sorted(
            (packet.pts, packet.is_keyframe, _checksum(packet)) for packet in intact if packet.pts is not None
        )
        stamps, is_key, checksums = np.array(packets, np.int64).reshape(-1, 3).T
        times = (stamps - (stream.start_time or 0)) * float(stream.time_base)
        # AVI timestamps are in decoding order, so reordered frames can only be counted from the start.
        is_stamped = not (container.format.name == "avi" and stream.codec_context.has_b_frames)
        keyframes = np.union1d([0], np.flatnonzero(is_key & is_stamped))
        return VideoIndex(stamps.copy(), times, keyframes, is_stamped, checksums.astype(np.uint32))


def _checksum(packet: Any) -> int:
    content = memoryview(packet)
    is_prefixed = packet.is_keyframe and packet.stream.codec_context.name in IN_BAND_CODECS
    return zlib.crc32(content[-KEYFRAME_TAIL:] if is_prefixed else content)


@lru_cache(CACHED_VIDEOS)
def _tagged_turn(path: Path, _version: tuple[int, int]) -> DisplayTransform:
    """Reads a video's display matrix. FFmpeg provides the matrix only with a decoded frame."""
    with _opened(path) as (container, stream):
        frame = next(container.decode(stream), None)
        tag = frame.side_data.get("DISPLAYMATRIX") if frame else None
        if tag is None:
            return DisplayTransform()
        (x_to_x, x_to_y), (y_to_x, y_to_y) = np.frombuffer(bytes(tag), np.int32).reshape(3, 3)[:2, :2].tolist()
    transposes = abs(x_to_y) > abs(x_to_x)
    signs = (x_to_y, y_to_x) if transposes else (y_to_y, x_to_x)
    return DisplayTransform(transposes, tuple(axis for axis, sign in enumerate(signs) if sign < 0))


def _decoded(path: Path, positions: Sequence[int]) -> Iterator[np.ndarray]:
    """Yields the frames at `positions`, which must not decrease.

    Frames are identified by their timestamps, so a frame that fails to decode cannot shift the later ones.
    """
    from av.video.reformatter import VideoReformatter

    index = video_index(path)
    with _opened(path) as (container, stream):
        converter = VideoReformatter()  # Reusing one is faster than one for each frame.
        frames = _numbered(container.decode(stream), index)
        position = -1
        frame = None
        for wanted in positions:
            key = int(np.searchsorted(index.keyframes, wanted, "right")) - 1
            if index.keyframes[key] > position + SHORTEST_SEEK:
                # Some containers land after the keyframe that was asked for.
                for earlier in (key, max(0, key - 1), 0):
                    container.seek(int(index.stamps[index.keyframes[earlier]]), stream=stream)
                    frames = _numbered(container.decode(stream), index)
                    position, frame = next(frames, (len(index.stamps), None))
                    if position <= wanted:
                        break
            while position < wanted:
                position, frame = next(frames, (len(index.stamps), None))
            if position != wanted or frame is None:
                raise ObjDreamError(
                    f"{path} is damaged at frame {wanted}, which cannot be decoded: copy it again",
                    ErrorCode.DAMAGED_FILE,
                )
            yield converter.reformat(frame, format="rgb24").to_ndarray()


def _numbered(frames: Iterator[Any], index: VideoIndex) -> Iterator[tuple[int, Any]]:
    """Yields each decoded frame with its position in the video."""
    position = -1
    for frame in frames:
        stamped = 0
        if index.is_stamped and frame.pts is not None:
            stamped = int(np.searchsorted(index.stamps, frame.pts))
            if frame.pts not in index.stamps[stamped : stamped + 1]:
                continue  # The frame's packet is damaged, or is marked to be discarded.
        position = max(position + 1, stamped)  # Two frames can have the same timestamp.
        yield position, frame


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    import av

    # A video file may really be a playlist. The whitelist stops FFmpeg from following its links to the network.
    with (
        reading(path, "cannot be decoded", av.FFmpegError, IndexError),
        av.open(str(path.absolute()), container_options={"protocol_whitelist": "file"}) as container,
    ):
        yield container, container.streams.video[0]


@contextmanager
def video_writer(path: Path, fps: float, size: tuple[int, int]) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends a uint8 [H, W, 3] frame to an H.264 file, in a form that browsers play.

    `size` is the video's (height, width). An odd side is rounded up to an even one.
    """
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", "mp4") as container:
        options = {"crf": "14", "g": "10", "preset": "veryfast"}
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options=options)
        stream.height, stream.width = (side + side % 2 for side in size)  # yuv420p needs even sides.
        stream.pix_fmt = "yuv420p"
        yield lambda frame: container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
