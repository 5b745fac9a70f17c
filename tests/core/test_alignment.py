import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from objdream.core import open_dataset
from objdream.core.data.alignment import UnalignedError, VideoSpan, frames_by_time
from objdream.core.data.checks import check_dataset
from tests.support import frame_number, numbered_frame, write_lerobot, write_video

CAMERA = "observation.images.top"
VIDEO = f"videos/chunk-000/{CAMERA}/episode_000000.mp4"
TABLE = "meta/episodes/chunk-000/file-000.parquet"
RATES = st.sampled_from([5, 10, 15, 25, 28, 29.97, 30, 50, 60])
many = settings(max_examples=200)


@many
@given(RATES, RATES, st.integers(2, 40), st.sampled_from([0, 0.01, 1.7e9]))
def test_rows_get_the_frames_of_their_times_at_any_two_rates(row_hz, video_fps, seconds, origin):
    rows = np.arange(round(seconds * row_hz)) / row_hz
    frames = np.arange(round(seconds * video_fps)) / video_fps
    found = frames_by_time(frames, VideoSpan(), origin + rows, row_hz)
    assert np.abs(frames[found] - rows).max() <= max(1 / video_fps, 1 / row_hz)


@many
@given(RATES, st.integers(20, 400), st.lists(st.floats(0, 1), min_size=1, max_size=9), st.integers(0, 12))
def test_dropped_and_spare_frames_never_make_rows_slip(fps, length, drops, spare):
    dropped = {1 + int(place * (length - 3)) for place in drops}
    taken = np.array([number for number in range(length + spare) if number not in dropped])
    if len(taken) != length:  # one frame for each row is read in order, whatever its clock
        with pytest.raises(UnalignedError, match=r"fps.*Hz"):
            frames_by_time(taken / fps, VideoSpan(), np.arange(length) / fps, fps)


@many
@given(RATES, st.integers(2, 400), st.integers(-20, 20))
def test_a_video_at_the_rows_rate_may_have_two_spare_frames_and_lack_none(fps, length, spare):
    frames = np.arange(max(0, length + spare)) / fps
    rows = (np.arange(length) / fps).astype(np.float32).astype(float)
    if 0 <= spare <= 2:
        assert frames_by_time(frames, VideoSpan(), rows, fps).tolist() == list(range(length))
    else:
        with pytest.raises(UnalignedError):
            frames_by_time(frames, VideoSpan(), rows, fps)


@many
@given(RATES, st.lists(st.integers(2, 300), min_size=1, max_size=6), st.booleans(), st.sampled_from([1, 1, 0.5, 3]))
def test_episodes_that_share_a_video_get_their_own_frames_or_none(fps, lengths, ends_at_last_frame, mislabelling):
    edges = np.cumsum([0, *lengths])
    frames = np.arange(edges[-1]) / (fps * mislabelling)
    starts = [*(edges[:-1] / fps).astype(np.float32).tolist(), np.inf]
    for number, length in enumerate(lengths):
        end_s = (edges[number + 1] - ends_at_last_frame) / fps
        span = VideoSpan(starts[number], end_s, starts[number + 1], edges[number], edges[-1])
        try:
            found = frames_by_time(frames, span, np.arange(length) / fps, fps)
        except UnalignedError:
            assert mislabelling != 1
        else:
            assert found.tolist() == list(range(edges[number], edges[number + 1]))


def test_a_short_episode_does_not_borrow_the_next_one_s_first_frame():
    with pytest.raises(UnalignedError, match="has 9 frames"):
        frames_by_time(np.arange(19) / 10, VideoSpan(0, 0.9, 0.9, 0, 20), np.arange(10) / 10, 10)


def _numbers(episode):
    return [frame_number(frame) for frame in episode.stream(CAMERA)]


def _set_timestamps(root, times):
    path = root / "data/chunk-000/episode_000000.parquet"
    pq.write_table(pq.read_table(path).append_column("timestamp", pa.array(times)), path)


@pytest.mark.parametrize(
    ("times", "frames", "expected"),
    [
        (np.arange(12) / 4, 30, [0, 2, 5, 7, 10, 12, 15, 17, 20, 22, 25, 27]),
        (np.arange(12) / 20, 6, [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]),
        (np.arange(12) / 10 + 1.5, 27, list(range(15, 27))),
    ],
    ids=["faster", "slower", "trimmed rows"],
)
def test_timestamps_choose_the_frames_of_a_real_video(tmp_path, times, frames, expected):
    write_video(write_lerobot(tmp_path, "v2.1", {0: 12}) / VIDEO, range(frames), first_pts=3)
    _set_timestamps(tmp_path, times)
    [episode] = open_dataset(tmp_path)
    assert _numbers(episode) == expected
    assert [frame_number(episode.frame(CAMERA, row)) for row in range(12)] == expected
    assert list(map(frame_number, episode.sample(CAMERA, [1, 2, 11]))) == [expected[row] for row in (1, 2, 11)]
    if frames >= 12:  # and so can also be read in order
        assert episode.fingerprint(CAMERA) != open_dataset(tmp_path, video_timing="in_order")[0].fingerprint(CAMERA)


@pytest.mark.parametrize("container", ["mkv", "ts", "avi"])
def test_reordered_frames_are_found_in_any_container(tmp_path, container):
    write_video(other := write_lerobot(tmp_path, "v2.1", {0: 24}) / f"other.{container}", range(24))
    other.replace(tmp_path / VIDEO)
    [episode] = open_dataset(tmp_path)
    assert _numbers(episode) == [frame_number(episode.frame(CAMERA, row)) for row in range(24)] == list(range(24))


def test_unexplained_spare_frames_cost_their_episode_unless_they_are_said_to_be_last(tmp_path):
    write_video(write_lerobot(tmp_path, "v2.1", {0: 40, 1: 5}) / VIDEO, range(45))
    dataset = check_dataset(open_dataset(tmp_path))
    assert len(dataset) == 1 and "45 frames at 10 fps from 0 s on, for 40 rows at 10 Hz" in dataset.faults[0]
    in_order = check_dataset(open_dataset(tmp_path, video_timing="in_order", rotation_tags=False))
    assert _numbers(in_order[0]) == list(range(40))
    assert in_order[1].fingerprint(CAMERA) == dataset[0].fingerprint(CAMERA)


def test_overlapping_episodes_are_refused_and_stale_lines_are_not_believed(tmp_path):
    write_lerobot(tmp_path, "v3.0", {0: 6, 1: 6, 2: 6})
    lines = pq.read_table(tmp_path / TABLE).to_pylist()
    stale = lines[2] | {f"videos/{CAMERA}/from_timestamp": 0.9}
    pq.write_table(pa.Table.from_pylist([*lines, stale]), tmp_path / TABLE)
    assert _numbers(open_dataset(tmp_path)[2]) == list(range(12, 18))
    earlier = open_dataset(tmp_path, video_timing="in_order")
    assert earlier[2].fingerprint(CAMERA) != open_dataset(tmp_path)[2].fingerprint(CAMERA)
    pq.write_table(pa.Table.from_pylist([*lines[:2], stale]), tmp_path / TABLE)
    dataset = open_dataset(tmp_path, skip_faulty=True)
    assert [episode.index for episode in dataset] == [0] and "episodes 1 and 2 overlap" in dataset.faults[2]


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), lambda frame: np.rot90(frame, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda frame: np.rot90(frame, 2)),
        ((-1, 0, 0, 1), np.fliplr),
    ],
    ids=["clockwise", "anticlockwise", "half", "mirror"],
)
def test_a_video_is_turned_as_its_header_says(tmp_path, matrix, shown):
    content = bytearray((write_lerobot(tmp_path, "v2.1", {0: 4}) / VIDEO).read_bytes())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">9i", content, content.rindex(b"tkhd") + 44, a, b, 0, c, d, 0, 0, 0, 1 << 30)
    (tmp_path / VIDEO).write_bytes(content)
    [turned] = open_dataset(tmp_path)
    [stored] = open_dataset(tmp_path, rotation_tags=False)
    assert np.abs(turned.frames(CAMERA)[3].astype(int) - shown(numbered_frame(3))).mean() < 10
    assert _numbers(stored) == [0, 1, 2, 3] and stored.fingerprint(CAMERA) != turned.fingerprint(CAMERA)
