"""Decides which frame of a video belongs to each row of an episode."""

from dataclasses import dataclass

import numpy as np

SPARE_FRAMES = 2  # Recorders often stop the camera this many frames after the last row.
SPARE_FRACTION = 0.1  # `data.video_timing=in_order` also allows this fraction of the rows as spare frames.
OLDEST_FRAME_S = 0.2  # A row's frame may be at most this old, unless rows are further apart than that.
IRREGULAR = 0.5  # An interval that is off by this fraction of the usual interval means a dropped frame.
NEARBY_FRAMES = 8  # The frame interval is measured over this many frames on each side of an episode's start.
CLOCK_SLACK = 0.25  # Comparisons of times allow for an error of this fraction of a period.
UNDER_HALF = 0.499  # A frame up to this fraction of a period after a row is that row's. A tie goes to the earlier one.


class UnalignedError(Exception):
    """An error raised when frames cannot be paired with rows. Its message is written to follow the video's path."""


@dataclass(frozen=True)
class VideoSpan:
    """The part of a video that the metadata assigns to an episode, in seconds from the video's first frame."""

    start_s: float = 0.0
    end_s: float = np.inf
    next_s: float = np.inf
    """The time at which the next episode in the video starts."""
    rows_before: int = 0
    """The total number of rows in the earlier episodes of the video."""
    rows_in_video: int = 0
    """The total number of rows in all episodes of the video, or 0 if that is unknown."""


def frames_in_order(frame_times: np.ndarray, span: VideoSpan, rows: int, fps: float) -> range:
    """Returns the positions of all frames in the span. The first `rows` of them belong to the episode's rows.

    `frame_times` has the time of every frame in the video, in seconds. `rows` is the episode's number of rows, and
    `fps` the number of rows per second.

    Raises `UnalignedError` if the span has fewer frames than `rows`.
    """
    first, last = np.searchsorted(frame_times, np.array([span.start_s, span.end_s]) - 0.5 / fps)
    if last - first < rows:
        raise UnalignedError(
            f"has {max(0, last - first)} frames starting at {span.start_s:g} s, which is too few "
            f"for the episode's {rows} rows: record or copy the episode again"
        )
    return range(first, last)


def frames_by_time(frame_times: np.ndarray, span: VideoSpan, row_times: np.ndarray, fps: float) -> np.ndarray:
    """Returns the position of each row's frame, int [T]. Raises `UnalignedError` if the pairing is uncertain.

    `frame_times` has the time of every frame in the video, and `row_times` [T] the time of each of the episode's rows,
    both in seconds. `fps` is the number of rows per second.
    """
    rows = len(row_times)
    first, last = _bounds(frame_times, span, rows, fps)
    span_times = frame_times[first:last] - span.start_s
    # If the video has exactly one frame for each row of all its episodes, the counts decide and the times must agree.
    is_counted = span.rows_in_video == len(frame_times)
    if len(span_times) == rows and (first == span.rows_before or not is_counted):
        return np.arange(first, last)
    frame_period = float(np.median(np.diff(span_times))) if len(span_times) > 1 else 1 / fps
    row_period = float(np.ptp(row_times)) / (rows - 1) if rows > 1 else 1 / fps
    if is_counted:
        cause = f"this episode starts at frame {span.rows_before} by the row counts, but at {first} by the times"
    elif len(span_times) and frame_period > 0:
        if (frames := _paired(span_times, row_times, frame_period, row_period)) is not None:
            return first + frames
        cause = _cause(span_times, row_times, frame_period, row_period)
    else:
        cause = "the video ends too early" if not len(span_times) else "its frames have no times"
    video_fps = 1 / (frame_period or np.inf)
    raise UnalignedError(
        f"has {len(span_times)} frames at {video_fps:.4g} fps from {span.start_s:g} s on, for {rows} rows "
        f"at {1 / row_period:.4g} Hz, and {cause}"
    )


def _bounds(frame_times: np.ndarray, span: VideoSpan, rows: int, fps: float) -> tuple[int, int]:
    """Returns the position of the span's first frame, and the position after its last frame."""
    near = np.searchsorted(frame_times, span.start_s)
    intervals = np.diff(frame_times[max(0, near - NEARBY_FRAMES) : near + NEARBY_FRAMES])
    margin = 0.5 * min(1 / fps, (np.median(intervals) if len(intervals) else 0) or np.inf)
    edges = np.array([span.start_s, min(span.end_s, span.next_s), span.next_s])
    first, last, limit = np.searchsorted(frame_times, edges - margin).tolist()
    # Some converters end a span at its last frame's time. No episode then claims that one frame.
    if limit == last + 1 and last - first != rows:
        last = limit
    return first, max(first, last)


def _paired(
    frame_times: np.ndarray, row_times: np.ndarray, frame_period: float, row_period: float
) -> np.ndarray | None:
    """Returns the position of each row's frame when frames and rows differ in number, or None if no pairing fits."""
    # Row times may start late because the first rows were trimmed, or only because their clock has another origin.
    if row_times[0] > 0.5 * row_period:
        found = _at_times(frame_times, row_times, frame_period, row_period)
        if found is not None:
            return found
    is_regular = bool((np.abs(np.diff(frame_times) - frame_period) < IRREGULAR * frame_period).all())
    has_spares = is_regular and len(row_times) < len(frame_times) <= len(row_times) + SPARE_FRAMES
    is_same_rate = abs(frame_period - row_period) * len(row_times) < 0.5 * frame_period
    if not (has_spares and is_same_rate):
        found = _at_times(frame_times, row_times - row_times[0], frame_period, row_period)
        if found is not None or not has_spares:
            return found
    return np.arange(len(row_times))


def _at_times(
    frame_times: np.ndarray, row_times: np.ndarray, frame_period: float, row_period: float
) -> np.ndarray | None:
    """Returns the position of the frame that was showing at each row's time.

    Returns None if a row has no recent frame, or if the video goes on for too long after the rows.
    """
    shorter, longer = sorted((frame_period, row_period))
    if frame_times[-1] + frame_period - row_times[-1] - row_period > (SPARE_FRAMES + CLOCK_SLACK) * longer:
        return None
    found = np.maximum(np.searchsorted(frame_times, row_times + UNDER_HALF * shorter, "right") - 1, 0)
    oldest = min(longer - CLOCK_SLACK * shorter, max(OLDEST_FRAME_S, (1 - CLOCK_SLACK) * row_period))
    return found if np.abs(row_times - frame_times[found]).max() <= oldest else None


def _cause(frame_times: np.ndarray, row_times: np.ndarray, frame_period: float, row_period: float) -> str:
    """Returns the end of an error message: why the frames do not fit the rows, and what to do."""
    video_s = frame_times[-1] + frame_period
    rows_s = row_times[-1] - row_times[0] + row_period
    if abs(video_s - rows_s) < (1 - CLOCK_SLACK) * max(frame_period, row_period):
        return "some rows have no frame near their time: record the episode again"
    fix = "record or copy the episode again"
    if len(row_times) < len(frame_times) <= len(row_times) * (1 + SPARE_FRACTION) + SPARE_FRAMES:
        fix = "add --set data.video_timing=in_order if the spare frames are the last ones"
    return f"the video lasts {video_s:.2f} s but the rows last {rows_s:.2f} s: {fix}"
