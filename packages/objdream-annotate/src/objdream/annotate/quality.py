"""How far each track can be trusted, judged from its masks and the video alone.

Each kind of failure has a measure in which 1 is the most that a good track is allowed.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy import ndimage

from objdream.annotate.colours import LEVELS, cells, changed, palette, shares
from objdream.core.config.schema import Strict
from objdream.core.data.phrases import split_side
from objdream.core.storage.annotation_status import TrackQuality
from objdream.core.storage.annotations import Annotation

SAMPLES = 256  # pixels taken from each mask
LASTING = 0.1  # the share of an episode for which a fault must hold, since a moment's does little harm
SUBSTANTIAL = 0.3  # of its usual area: an object that is being covered dwindles below this before it goes
JUMP = 0.75  # of the object's size, beyond what its speed before or after explains
GROWTH, SUDDEN_GROWTH = 3.0, 1.7
FOREIGN, FOREIGN_WITH_GROWTH = 0.6, 0.25  # shares of a mask in colours that the object did not have at its box
SCENERY = 0.35  # the share of a mask on pixels that have not changed since they lay outside it
REPLACED = 0.6  # the share of a mask at rest under which something else now shows
SAME_BOX = 0.9
PEERS, MAX_PEERS, LIKENESS = 3, 200, 0.5


class Assessment(Strict):
    """Of one track on its own."""

    phrase: str
    key: str
    measures: dict[str, tuple[float, int]]
    """By kind of failure: its measure, and the frame in which it shows."""
    colours: dict[int, float]
    """The share of the first mask in each cell of the colour cube."""


def assess(annotation: Annotation, frames: Iterable[np.ndarray], starts: Sequence[Sequence[int]]) -> list[Assessment]:
    """`starts` has the frames of each track's boxes. From each box on, a track is judged afresh."""
    length = np.flatnonzero(annotation.labelled.any(1)).max(initial=-1) + 1
    visible, count = annotation.visible[:length], len(annotation.objects)
    evidence, firsts = np.zeros((4, length, count)), np.zeros((count, LEVELS**3))
    foreign, scenery, stayed, replaced = evidence
    last: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    origins, rests, boxes = {}, {}, annotation.boxes[:length]
    for t, frame in enumerate(itertools.islice(frames, length)):
        pixels = frame.reshape(-1, 3)
        for n in range(count):
            if n in last and not visible[t, n]:  # is the object still where its mask last was?
                places, before = last.pop(n)
                stayed[t, n] = np.sqrt(shares(before) * shares(pixels[places])).sum()
            if visible[t, n]:
                places = _sample(annotation.runs(t, n), len(pixels))
                last[n] = places, (own := pixels[places])
                if t in starts[n] or n not in origins:
                    origins[n], firsts[n] = (palette(own), pixels, annotation.masks_at([t])[0, n].ravel()), shares(own)
                    rests[n] = boxes[t, n], pixels
                colours, first_pixels, first_mask = origins[n]
                foreign[t, n] = 1 - colours[cells(own)].mean()
                scenery[t, n] = 1 - (first_mask[places] | changed(own, first_pixels[places])).mean()
                if _box_iou(boxes[t, n], rests[n][0]) < SAME_BOX:
                    rests[n] = boxes[t, n], pixels
                replaced[t, n] = _replaced(own, rests[n][1][places])

    areas = annotation.geometry[:length, :, -1]
    assessments = []
    for n, phrase in enumerate(annotation.phrases):
        measures: dict[str, tuple[float, int]] = {}
        for start, end in itertools.pairwise([*starts[n], length] if length else []):
            series = _series(
                boxes[start:end], n, areas[start:end, n], evidence[:, start:end, n], max(2, round(LASTING * length))
            )
            for kind, values in series.items():
                measures[kind] = max(measures.get(kind, (0.0, 0)), (float(values.max()), start + int(values.argmax())))
        if not starts[n]:
            measures["not found"] = np.finfo(np.float16).max.item(), 0
        hasher = hashlib.sha256(f"{phrase} {n}".encode() + annotation.geometry[:, n].tobytes())
        first = {int(cell): float(firsts[n, cell]) for cell in np.flatnonzero(firsts[n])}
        assessments.append(Assessment(phrase=phrase, key=hasher.hexdigest()[:16], measures=measures, colours=first))
    return assessments


def _series(boxes: np.ndarray, n: int, areas: np.ndarray, evidence: np.ndarray, span: int) -> dict[str, np.ndarray]:
    """Each measure in each frame, from one box of track `n` to the next. `boxes` [T, N, 4] has the other tracks too."""
    shows, (foreign, scenery, stayed, replaced) = areas > 0, evidence
    if not shows[0]:
        return {"lost": np.array([10.0])}

    def lasting(values: np.ndarray) -> np.ndarray:
        """The least of the `span` values from each frame on."""
        return np.lib.stride_tricks.sliding_window_view(np.pad(values, (0, span - 1)), span).min(1)

    usual = np.median(areas[shows])
    went = np.r_[0, np.minimum(areas[:-1] / min(usual, areas[0]) / SUBSTANTIAL, (stayed[1:] / 0.7) ** 2)]
    # A mask that falls to a speck and stays one has lost its object as well.
    collapsed = np.r_[0, lasting(np.divide(1, areas, np.zeros_like(areas), where=shows))[1:] * areas[:-1]] / 5
    collapsed *= np.r_[0, areas[:-1]] > SUBSTANTIAL * areas[0]

    centres, sides = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    moves = np.linalg.norm(np.diff(centres[:, n], axis=0, prepend=centres[:1, n]), axis=1) * (
        shows & np.r_[False, shows[:-1]]
    )
    unexplained = moves - 1.5 * np.maximum(np.r_[0, moves[:-1]], np.r_[moves[1:], 0])
    jumps = unexplained / (JUMP * np.median(sides[shows, n].mean(1)))
    others = np.delete(boxes, n, axis=1)
    took_over = _box_iou(boxes[:, n, None], np.concatenate([others[:1], others[:-1]])).max(1, initial=0)
    kept_place = _box_iou(boxes[:, n], np.concatenate([boxes[:1, n], boxes[:-1, n]]))
    same = _box_iou(boxes[:, n, None], others).max(1, initial=0)

    growth = areas / areas[0]
    most_before = np.maximum.accumulate(np.r_[areas[0], areas[:-1]])
    return {
        "lost": np.maximum(went * lasting(~shows), collapsed),
        "jumped": jumps * (took_over < 0.5),
        "swapped": np.maximum((took_over - kept_place) / 0.3 * np.r_[False, shows[:-1]], lasting(same) / SAME_BOX),
        "leaked": np.maximum(
            lasting(
                np.minimum(growth / SUDDEN_GROWTH, np.maximum(foreign / FOREIGN_WITH_GROWTH, growth / GROWTH / 1.5))
            ),
            lasting(areas) / most_before / SUDDEN_GROWTH,
        ),
        "on the background": lasting(scenery * (areas > SUBSTANTIAL * usual)) / SCENERY,
        "left behind": lasting(replaced) / REPLACED,
        "drifted": lasting(foreign * (areas > SUBSTANTIAL * usual)) / FOREIGN,
    }


def score_tracks(episodes: Mapping[int, Sequence[Assessment]]) -> dict[int, list[TrackQuality]]:
    """With each track also compared to those of its phrase in the other episodes."""
    alike = defaultdict(list)
    for index, tracks in episodes.items():
        for n, track in enumerate(tracks):
            if track.colours:
                alike[split_side(track.phrase)[1]].append((index, n))
    oddness: dict[tuple[int, int], float] = {}
    for places in alike.values():
        oddness |= dict(zip(places, _oddness([episodes[index][n] for index, n in places], places), strict=True))

    def scored(index: int, n: int, track: Assessment) -> TrackQuality:
        measures = track.measures | {"unlike other episodes": (oddness.get((index, n), 0.0), 0)}
        worst, frame = max(measures.values())
        reasons = [kind for kind in sorted(measures, key=measures.__getitem__, reverse=True) if measures[kind][0] > 1]
        key = f"{index}:{track.key}"
        return TrackQuality(phrase=track.phrase, key=key, score=1 / (1 + worst**4), reasons=reasons, frame=frame)

    return {index: [scored(index, n, each) for n, each in enumerate(tracks)] for index, tracks in episodes.items()}


def _oddness(tracks: Sequence[Assessment], places: Sequence[tuple[int, int]]) -> list[float]:
    """How far each falls short of the likeness that is usual between a track and its nearest in another episode."""
    episodes = np.array([index for index, _ in places])
    if len(set(episodes)) <= PEERS:
        return [0.0] * len(tracks)
    roots = np.zeros((len(tracks), LEVELS**3), np.float32)
    for row, track in zip(roots, tracks, strict=True):
        row[list(track.colours)] = list(track.colours.values())
    # Blurred, so that a little more light does not make another colour.
    roots = np.sqrt(ndimage.gaussian_filter(roots.reshape(-1, LEVELS, LEVELS, LEVELS), (0, 0.5, 0.5, 0.5))).reshape(
        roots.shape
    )
    peers = np.unique(np.linspace(0, len(tracks) - 1, MAX_PEERS, dtype=int))
    likeness = roots @ roots[peers].T * (episodes[:, None] != episodes[peers])
    # In a large dataset one mistake recurs, so a few like neighbours prove little.
    nearest = np.sort(likeness)[:, -1 - len(peers) // 30]
    return (LIKENESS * np.median(nearest) / np.maximum(nearest, 0.01)).tolist()


def _sample(runs: np.ndarray, pixels: int) -> np.ndarray:
    """The row-major positions of `SAMPLES` pixels, spread evenly over a mask in its run-length form."""
    starts, ends = runs[::2], np.append(runs[1::2], pixels)[: len(runs[::2])]
    totals = np.cumsum(ends - starts)
    ranks = ((np.arange(SAMPLES) + 0.5) * totals[-1] / SAMPLES).astype(int)
    run = np.searchsorted(totals, ranks, side="right")
    return ends[run] - (totals[run] - ranks)


def _replaced(now: np.ndarray, then: np.ndarray) -> float:
    """The share of pixels [K, 3] that have changed, beyond what a shadow over all of them explains."""
    light = np.clip((now.sum() + 1) / (then.sum() + 1), 2 / 3, 3 / 2)
    return float((changed(now, then) & changed(now, (then * light).clip(0, 255).astype(np.uint8))).mean())


def _box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shared = (
        (np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])).clip(0).prod(-1)
    )
    areas = (first[..., 2:] - first[..., :2]).prod(-1) + (second[..., 2:] - second[..., :2]).prod(-1)
    return shared / np.maximum(areas - shared, 1)
