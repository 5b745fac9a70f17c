"""Scores how far each track can be trusted, using only its masks and the video.

Each kind of tracking failure has a measure. The measures are scaled so that a value above 1 flags the track.
"""

import hashlib
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from objdream.annotate.appearance import Appearance
from objdream.annotate.colours import LEVELS, changed, colour_histogram
from objdream.annotate.reasons import NO_MASKS, NOT_TRACKED, UNCHECKED
from objdream.annotate.shape import Shape
from objdream.core.config.schema import Strict
from objdream.core.data.masks import decode_mask
from objdream.core.data.phrases import split_side
from objdream.core.storage.annotation_status import TrackQuality
from objdream.core.storage.annotations import Annotation
from objdream.core.utils.files import digest

_SOURCES = "quality.py", "appearance.py", "colours.py", "shape.py"
SCORING_HASH = digest([Path(__file__).with_name(name).read_text("utf-8") for name in _SOURCES])
"""A hash of the code that measures tracks. It belongs in the key of a cached `Assessment`, which it then outdates."""

CERTAIN = 10.0  # The measure of a failure that is beyond doubt.
BRIEF = 0.05  # A track that has a mask in less than this fraction of its frames has lost its object.
SAMPLES = 256  # The number of pixels that are sampled from each mask.
LASTING = 0.1  # A failure must last for this fraction of the episode, because a brief one does little harm.
SUBSTANTIAL = 0.3  # An object that is being covered shrinks below this fraction of its usual area before it vanishes.
JUMP = 0.75  # The largest move, in object sizes, that the speed in the frames before and after need not explain.
# The factors by which a mask may grow slowly, and by which it may grow suddenly or into new colours.
GROWTH = 3.0
SUDDEN_GROWTH = 1.7
# The fraction of a mask that may have colours which the object lacked in its box, and the same for a growing mask.
FOREIGN = 0.3
FOREIGN_WITH_GROWTH = 0.15
STRETCH = 1.5  # The factor by which a gripper's mask may become longer without becoming thicker.
SCENERY = 0.35  # The fraction of a mask that may lie on pixels which have not changed since they were outside it.
RECENT_FRAMES = 2  # Scenery must look unchanged in this many frames in a row.
REPLACED = 0.6  # The fraction of a resting mask under which the image may change.
TAKEOVER = 0.5  # A box has taken another track's place if its IoU with that track's last box is above this.
SAME_BOX = 0.9  # Two boxes with at least this IoU count as the same box.
MIN_EPISODES = 4  # The tracks of a phrase are compared only if the phrase occurs in at least this many episodes.
MAX_PEERS = 200  # A track is compared with at most this many tracks of the same phrase.
LIKENESS = 0.5  # A track is flagged if its colour similarity to the others is below this fraction of the median.


class Assessment(Strict):
    """The failure measures of one track, before it is compared with the tracks of other episodes."""

    phrase: str
    key: str
    """A hash of the track's phrase, index and geometry."""
    measures: dict[str, tuple[float, int]]
    """The highest measure of each kind of failure, and the frame in which that failure starts.

    A measure above 1 flags the track. The frame of a lower measure is that of its peak.
    """
    colours: dict[int, float]
    """The colour histogram of the mask at the track's latest box, as the fraction of pixels by bin index."""
    box_frame: int
    """The frame of the track's latest box."""


def assess(
    annotation: Annotation, frames: Iterable[np.ndarray], box_frames: Sequence[Sequence[int]]
) -> list[Assessment]:
    """Measures the failures of each track in one episode.

    `box_frames` lists, for each track, the frames in which it was given a box. A box restarts a track, so the part
    from each box to the next is measured separately.
    """
    length = np.flatnonzero(annotation.labelled.any(1)).max(initial=-1) + 1
    boxes = annotation.boxes[:length]
    areas = annotation.geometry[:length, :, -1]
    evidence, first_histograms = _pixel_evidence(annotation, frames, box_frames, boxes)
    span = max(2, round(LASTING * length))
    assessments = []
    for n, phrase in enumerate(annotation.phrases):
        series: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(length))
        for start, end in itertools.pairwise([*box_frames[n], length] if length else []):
            part = _failure_measures(boxes[start:end], n, areas[start:end, n], evidence[:, start:end, n], span)
            for kind, values in part.items():
                series[kind][start:end] = values
        measures = {kind: (float(values.max()), _onset(values)) for kind, values in series.items()}
        # A measure of exactly 1 ranks a track below every good one, but does not flag it.
        if not box_frames[n]:
            measures["not found"] = CERTAIN, 0
        elif not length:
            measures[NO_MASKS] = 1.0, box_frames[n][0]
        elif length < len(annotation.labelled) or length - box_frames[n][0] < span:
            measures[NOT_TRACKED] = 1.0, box_frames[n][0]
        key = hashlib.sha256(f"{phrase} {n}".encode() + annotation.geometry[:, n].tobytes()).hexdigest()[:16]
        colours = {int(index): float(first_histograms[n, index]) for index in np.flatnonzero(first_histograms[n])}
        box_frame = max(box_frames[n], default=0)
        assessments.append(Assessment(phrase=phrase, key=key, measures=measures, colours=colours, box_frame=box_frame))
    return assessments


def _onset(values: np.ndarray) -> int:
    """Returns the frame in which a failure starts, or the frame with the highest measure if there is no failure.

    A failure may build up slowly, so it starts where its measure was last half of the way from its first value to 1.
    """
    if values.max() <= 1:
        return int(values.argmax())
    before = values[: np.argmax(values > 1)]
    return int(np.flatnonzero(before <= (values[0] + 1) / 2).max(initial=-1)) + 1


def _pixel_evidence(
    annotation: Annotation, frames: Iterable[np.ndarray], box_frames: Sequence[Sequence[int]], boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compares the pixels under each mask with earlier frames, in the T frames of `boxes` [T, N, 4].

    A track's reference mask is its mask in the latest frame in which it was given a box.

    Returns the evidence [5, T, N], and the colour histogram of each track's reference mask [N, LEVELS ** 3]. The five
    rows of the evidence are:

    - foreign: the fraction of the mask in colours that the reference mask did not have.
    - scenery: the fraction of the mask that lies outside the reference mask, on pixels that have not changed since.
    - stayed: where a mask has just vanished, how similar the colours in or next to its last place are.
    - replaced: the fraction of the mask whose pixels have changed since the mask came to rest.
    - stretch: for a gripper, how much longer the mask is than the reference mask and its thickness explain.
    """
    length = len(boxes)
    count = len(annotation.objects)
    visible = annotation.visible[:length]
    is_gripper = annotation.is_gripper
    evidence = np.zeros((5, length, count))
    foreign, scenery, stayed, replaced, stretch = evidence
    first_histograms = np.zeros((count, LEVELS**3))
    last_samples: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # The positions and colours from the last mask.
    origins = {}  # The appearance, the shape, the frame and the mask at each track's latest box prompt.
    recent: deque[np.ndarray] = deque(maxlen=RECENT_FRAMES)
    rests = {}  # The box, the frame and the mask at which each track last moved.
    for t, frame in enumerate(itertools.islice(frames, length)):
        pixels = frame.reshape(-1, 3)
        recent.append(pixels)
        for n in range(count):
            if not visible[t, n]:
                if n in last_samples:
                    positions, before = last_samples.pop(n)
                    stayed[t, n] = _likeness_nearby(frame, positions, before, boxes[t - 1, n])
                continue
            runs = annotation.run_lengths(t, n)
            positions = _sample_positions(runs, len(pixels))
            samples = pixels[positions]
            last_samples[n] = positions, samples
            mask = decode_mask(runs, annotation.size)
            if t in box_frames[n] or n not in origins:
                origins[n] = Appearance(frame, mask), Shape.of(mask), pixels, mask.ravel()
                first_histograms[n] = colour_histogram(samples)
                rests[n] = boxes[t, n], pixels, mask.ravel()
            appearance, first_shape, first_pixels, first_mask = origins[n]
            foreign[t, n] = appearance.foreign_fraction(frame, mask)
            if is_gripper[n]:
                stretch[t, n] = Shape.of(mask).stretch(first_shape)
            # An object may match the background behind it, but seldom does so in several frames while it moves.
            has_changed = changed(np.stack([each[positions] for each in recent]), first_pixels[positions]).any(0)
            scenery[t, n] = 1 - (first_mask[positions] | has_changed).mean()
            if _box_iou(boxes[t, n], rests[n][0]) < SAME_BOX:
                rests[n] = boxes[t, n], pixels, mask.ravel()
            _, rest_pixels, rest_mask = rests[n]
            # Pixels that were outside the mask do not count, because they also change when an object is uncovered.
            replaced[t, n] = (rest_mask[positions] & _is_replaced(samples, rest_pixels[positions])).mean()
    return evidence, first_histograms


def _failure_measures(
    boxes: np.ndarray, n: int, areas: np.ndarray, evidence: np.ndarray, span: int
) -> dict[str, np.ndarray]:
    """Returns the measure of each kind of failure in each frame, for track `n` from one box prompt to the next.

    `boxes` [T, N, 4] holds all the tracks, while `areas` [T] and `evidence` [5, T] hold only track `n`. Most failures
    count only if they last for `span` frames. `areas` holds the mask's area in each frame, and `evidence` comes from
    `_pixel_evidence`.
    """
    visible = areas > 0
    foreign, scenery, stayed, replaced, stretch = evidence
    if not visible[0]:
        return {"lost": CERTAIN * ~visible}

    def lasting(values: np.ndarray) -> np.ndarray:
        """Returns for each frame the minimum of the `span` values that start there."""
        return np.lib.stride_tricks.sliding_window_view(np.pad(values, (0, span - 1)), span).min(1)

    def frequent(values: np.ndarray) -> np.ndarray:
        """Returns the values, cut down to the highest one that `span` frames reach, even if not in a row."""
        return np.minimum(values, np.sort(np.pad(values, (span, 0)))[-span])

    usual_area = np.median(areas[visible])
    vanished = np.r_[0, np.minimum(areas[:-1] / min(usual_area, areas[0]) / SUBSTANTIAL, (stayed[1:] / 0.7) ** 2)]
    # A mask that shrinks to a few pixels and stays so small has also lost its object.
    collapsed = np.r_[0, lasting(np.divide(1, areas, np.zeros_like(areas), where=visible))[1:] * areas[:-1]] / 5
    collapsed *= np.r_[0, areas[:-1]] > SUBSTANTIAL * areas[0]
    is_brief = len(areas) >= span and visible.sum() < max(2, BRIEF * len(areas))

    sides = boxes[..., 2:] - boxes[..., :2]
    was_visible = np.r_[False, visible[:-1]]
    # A box has moved only as far as both of its opposite sides have. One side moves when the mask sheds a piece.
    shifts = np.abs(np.diff(boxes[:, n], axis=0, prepend=boxes[:1, n])).reshape(-1, 2, 2).min(1)
    moves = np.linalg.norm(shifts, axis=1) * (visible & was_visible)
    unexplained = moves - 1.5 * np.maximum(np.r_[0, moves[:-1]], np.r_[moves[1:], 0])
    jumps = unexplained / (JUMP * np.median(sides[visible, n].mean(1)))

    # The IoU of the box with another track's previous box, with its previous box, and with another track's box now.
    others = np.delete(boxes, n, axis=1)
    took_over = _box_iou(boxes[:, n, None], np.concatenate([others[:1], others[:-1]])).max(1, initial=0)
    kept_place = _box_iou(boxes[:, n], np.concatenate([boxes[:1, n], boxes[:-1, n]]))
    coincides = _box_iou(boxes[:, n, None], others).max(1, initial=0)

    swaps = np.minimum((took_over - kept_place) / 0.3, took_over / TAKEOVER) * was_visible

    growth = areas / areas[0]
    leak = np.minimum(growth / SUDDEN_GROWTH, np.maximum(foreign / FOREIGN_WITH_GROWTH, growth / GROWTH / 1.5))
    largest_before = np.maximum.accumulate(np.r_[areas[0], areas[:-1]])
    is_substantial = areas > SUBSTANTIAL * usual_area
    return {
        "lost": np.max([vanished * lasting(~visible), collapsed, CERTAIN * is_brief * ~visible], 0),
        "jumped": jumps * (took_over < TAKEOVER),
        "swapped": np.maximum(swaps, lasting(coincides) / SAME_BOX),
        "leaked": np.maximum(lasting(leak), lasting(areas) / largest_before / SUDDEN_GROWTH),
        "up the arm": frequent(stretch) / STRETCH,
        "on the background": lasting(scenery * is_substantial) / SCENERY,
        "left behind": lasting(replaced) / REPLACED,
        "drifted": frequent(foreign * is_substantial) / FOREIGN,
    }


def score_tracks(episodes: Mapping[int, Sequence[Assessment]]) -> dict[int, list[TrackQuality]]:
    """Returns the score of every track, by episode index.

    The score combines the track's measures with a comparison to the tracks of the same phrase in other episodes. With m
    as the highest of all these measures, the score is 1 / (1 + m ** 4), so a measure above 1 gives under 0.5. A track
    with too few masks to be judged scores exactly 0.5, unless the masks that it has are flagged.
    """
    by_name = defaultdict(list)
    for index, tracks in episodes.items():
        for n, track in enumerate(tracks):
            if track.colours:
                by_name[split_side(track.phrase)[1]].append((index, n))
    outlier_measures: dict[tuple[int, int], float] = {}
    for track_ids in by_name.values():
        values = _colour_outliers([episodes[index][n] for index, n in track_ids], track_ids)
        outlier_measures |= dict(zip(track_ids, values, strict=True))

    def scored(index: int, n: int, track: Assessment) -> TrackQuality:
        measures = track.measures | {"unlike other episodes": (outlier_measures.get((index, n), 0.0), track.box_frame)}
        worst, frame = max(measures.values())
        failures = [kind for kind in sorted(measures, key=measures.__getitem__, reverse=True) if measures[kind][0] > 1]
        frame = min((measures[kind][1] for kind in failures), default=frame)
        reasons = failures or sorted(UNCHECKED & measures.keys())
        key = f"{index}:{track.key}"
        return TrackQuality(phrase=track.phrase, key=key, score=1 / (1 + worst**4), reasons=reasons, frame=frame)

    return {index: [scored(index, n, track) for n, track in enumerate(tracks)] for index, tracks in episodes.items()}


def _colour_outliers(tracks: Sequence[Assessment], track_ids: Sequence[tuple[int, int]]) -> list[float]:
    """Returns for each track of one phrase how unusual its colours are, where a value above 1 flags the track.

    The measure compares a track's similarity to its nearest tracks in other episodes with the median such similarity.
    `track_ids` holds the episode index and the track index of each track. All values are 0 if the phrase occurs in
    fewer than `MIN_EPISODES` episodes.
    """
    episodes = np.array([index for index, _ in track_ids])
    if len(set(episodes)) < MIN_EPISODES:
        return [0.0] * len(tracks)
    histograms = np.zeros((len(tracks), LEVELS**3), np.float32)
    for row, track in zip(histograms, tracks, strict=True):
        row[list(track.colours)] = list(track.colours.values())
    # Blurring keeps a small change in lighting from counting as a different colour.
    blurred = ndimage.gaussian_filter(histograms.reshape(-1, LEVELS, LEVELS, LEVELS), (0, 0.5, 0.5, 0.5))
    roots = np.sqrt(blurred).reshape(histograms.shape)
    peers = np.unique(np.linspace(0, len(tracks) - 1, MAX_PEERS, dtype=int))
    likeness = roots @ roots[peers].T * (episodes[:, None] != episodes[peers])
    # In a large dataset the same mistake recurs, so the few most similar tracks are skipped.
    nearest = np.sort(likeness)[:, -1 - len(peers) // 30]
    return (LIKENESS * np.median(nearest) / np.maximum(nearest, 0.01)).tolist()


def _sample_positions(runs: np.ndarray, pixel_count: int) -> np.ndarray:
    """Returns the row-major positions of `SAMPLES` pixels, spread evenly over a run-length encoded mask."""
    starts = runs[::2]
    ends = np.append(runs[1::2], pixel_count)[: len(starts)]
    totals = np.cumsum(ends - starts)
    ranks = ((np.arange(SAMPLES) + 0.5) * totals[-1] / SAMPLES).astype(int)
    run = np.searchsorted(totals, ranks, side="right")
    return ends[run] - (totals[run] - ranks)


def _likeness_nearby(frame: np.ndarray, positions: np.ndarray, colours: np.ndarray, box: np.ndarray) -> float:
    """Returns how closely, from 0 to 1, `frame` shows a mask's `colours` [K, 3] at or near its `positions` [K].

    The object may have been moving when its mask vanished, so the search covers half its `box` in each direction.
    """
    rows, columns = np.divmod(positions, frame.shape[1])
    shifts = (np.linspace(-0.5, 0.5, 9) * (box[2:] - box[:2]).max()).astype(int)
    places = [
        frame[(rows + down).clip(0, frame.shape[0] - 1), (columns + right).clip(0, frame.shape[1] - 1)]
        for down, right in itertools.product(shifts, shifts)
    ]
    histogram = colour_histogram(colours)
    return max(np.sqrt(histogram * colour_histogram(pixels)).sum() for pixels in places)


def _is_replaced(now: np.ndarray, then: np.ndarray) -> np.ndarray:
    """Returns whether each of the pixels [K, 3] has changed by more than a uniform shadow would explain."""
    light = np.clip((now.sum() + 1) / (then.sum() + 1), 2 / 3, 3 / 2)
    return changed(now, then) & changed(now, (then * light).clip(0, 255).astype(np.uint8))


def _box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    overlap = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    intersection = overlap.clip(0).prod(-1)
    areas = (first[..., 2:] - first[..., :2]).prod(-1) + (second[..., 2:] - second[..., :2]).prod(-1)
    return intersection / np.maximum(areas - intersection, 1)
