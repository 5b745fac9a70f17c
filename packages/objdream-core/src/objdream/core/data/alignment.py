"""Deciding which frame of a video belongs to each row."""

from dataclasses import dataclass

import numpy as np

SPARE_FRAMES = 2  # recorders often stop the camera a moment after the rows
SPARE_FRACTION = 0.1  # how much more `in_order` lets pass
OLDEST_FRAME_S = 0.2
IRREGULAR = 0.5  # of the usual interval: a frame that is later than this follows a dropped one


class UnalignedError(Exception):
    """Its message goes on from the video's name."""


@dataclass(frozen=True)
class Span:
    """The part of a video that an episode claims, in seconds from the video's first frame."""

    start_s: float = 0.0
    end_s: float = np.inf
    next_s: float = np.inf
    """Where another episode starts."""
    rows_before: int = 0
    """How many rows the earlier episodes of this video have."""
    rows_in_video: int = 0
    """How many all of its episodes have, or 0 where that is unknown."""


def frames_in_order(frame_times: np.ndarray, span: Span, rows: int, fps: float) -> range:
    """Returns all frames of the span, of which the first `rows` are the rows'."""
    first, last = np.searchsorted(frame_times, np.array([span.start_s, span.end_s]) - 0.5 / fps)
    if last - first < rows:
        raise UnalignedError(f"has {max(0, last - first)} frames from {span.start_s:g} s on, for {rows} rows")
    return range(first, last)


def frames_by_time(frame_times: np.ndarray, span: Span, row_times: np.ndarray, fps: float) -> np.ndarray:
    """Returns int [T], each row's frame, or raises where the counts and the times do not prove it."""
    rows = len(row_times)
    first, last = _bounds(frame_times, span, rows, fps)
    own = frame_times[first:last] - span.start_s
    # A video with just one frame for each row of all its episodes leaves no choice, whatever its clock says.
    is_counted = span.rows_in_video == len(frame_times)
    if len(own) == rows and (first == span.rows_before or not is_counted):
        return np.arange(first, last)
    frame_period = float(np.median(np.diff(own))) if len(own) > 1 else 1 / fps
    row_period = float(np.ptp(row_times)) / (rows - 1) if rows > 1 else 1 / fps
    if is_counted:
        cause = f"its episodes' rows put this one at frame {span.rows_before}, and their times at frame {first}"
    elif len(own) and frame_period > 0:
        if (frames := _paired(own, row_times, frame_period, row_period)) is not None:
            return first + frames
        cause = _cause(own, row_times, frame_period, row_period)
    else:
        cause = "the video ends too early" if not len(own) else "its frames have no times"
    raise UnalignedError(
        f"has {len(own)} frames at {1 / (frame_period or np.inf):.4g} fps from {span.start_s:g} s on, for {rows} rows "
        f"at {1 / row_period:.4g} Hz, and {cause}"
    )


def _bounds(frame_times: np.ndarray, span: Span, rows: int, fps: float) -> tuple[int, int]:
    near = np.searchsorted(frame_times, span.start_s)
    intervals = np.diff(frame_times[max(0, near - 8) : near + 8])
    margin = 0.5 * min(1 / fps, (np.median(intervals) if len(intervals) else 0) or np.inf)
    edges = np.array([span.start_s, min(span.end_s, span.next_s), span.next_s])
    first, last, limit = np.searchsorted(frame_times, edges - margin).tolist()
    # Some converters end a span at its last frame's time. That frame is then the only one that nobody claims.
    if limit == last + 1 and last - first != rows:
        last = limit
    return first, max(first, last)


def _paired(frames: np.ndarray, rows: np.ndarray, frame_period: float, row_period: float) -> np.ndarray | None:
    # Rows whose start was trimmed keep the video's clock. Others merely count from somewhere else than zero.
    if rows[0] > 0.5 * row_period and (found := _at_times(frames, rows, frame_period, row_period)) is not None:
        return found
    is_regular = bool((np.abs(np.diff(frames) - frame_period) < IRREGULAR * frame_period).all())
    has_spares = is_regular and len(rows) < len(frames) <= len(rows) + SPARE_FRAMES
    is_same_rate = abs(frame_period - row_period) * len(rows) < 0.5 * frame_period
    if not (has_spares and is_same_rate):
        found = _at_times(frames, rows - rows[0], frame_period, row_period)
        if found is not None or not has_spares:
            return found
    return np.arange(len(rows))


def _at_times(frames: np.ndarray, rows: np.ndarray, frame_period: float, row_period: float) -> np.ndarray | None:
    """Gives each row the frame that was showing at its time, if every row has one and both end together."""
    shorter, longer = sorted((frame_period, row_period))
    if frames[-1] + frame_period - rows[-1] - row_period > (SPARE_FRAMES + 0.25) * longer:
        return None
    found = np.maximum(np.searchsorted(frames, rows + 0.499 * shorter, "right") - 1, 0)
    oldest = min(longer - 0.25 * shorter, max(OLDEST_FRAME_S, 0.75 * row_period))
    return found if np.abs(rows - frames[found]).max() <= oldest else None


def _cause(frames: np.ndarray, rows: np.ndarray, frame_period: float, row_period: float) -> str:
    video_s = frames[-1] + frame_period
    rows_s = rows[-1] - rows[0] + row_period
    if abs(video_s - rows_s) < 0.75 * max(frame_period, row_period):
        return "some rows have no frame near their time: record the episode again"
    fix = "record or copy the episode again"
    if len(rows) < len(frames) <= len(rows) * (1 + SPARE_FRACTION) + SPARE_FRAMES:
        fix = "--set data.video_timing=in_order if the spare frames are the last ones"
    return f"they last {video_s:.2f} s and {rows_s:.2f} s: {fix}"
