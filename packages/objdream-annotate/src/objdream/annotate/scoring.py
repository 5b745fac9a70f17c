"""Scores a run's tracks, and records with each score the object and the boxes that the track was made from."""

import zlib
from collections.abc import Container
from typing import Any

from objdream.annotate.box_reasons import ABSENT, DOUBTFUL_BOX
from objdream.annotate.jobs import Jobs
from objdream.annotate.plans import TrackingPlan
from objdream.annotate.prompts import Prompt
from objdream.annotate.quality import SCORING_HASH, Assessment, assess, score_tracks
from objdream.core.data.dataset import Episode
from objdream.core.storage.annotations import Annotation, annotation_path
from objdream.core.storage.artifacts import read_header
from objdream.core.storage.quality import Quality, TrackQuality
from objdream.core.storage.review import Review
from objdream.core.utils.files import digest

THREADS = 4


def score_run(jobs: Jobs, plans: dict[Episode, TrackingPlan], camera: str, review: Review) -> Quality:
    """Returns the scores of the tracks that were made from `plans`, to which `review` has been applied."""
    paths = {
        episode: annotation_path(jobs.folder, episode.index) for episode in plans if episode.index not in jobs.faults
    }

    def measure(_: None, episode: Episode) -> dict[str, Any]:
        annotation = Annotation.load(paths[episode])
        box_frames = [[prompt.frame for prompt in chain if prompt.box] for chain in plans[episode].prompts]
        assessments = assess(annotation, episode.stream(camera), box_frames)
        return {
            "assessments": [assessment.model_dump() for assessment in assessments],
            "checksums": [zlib.crc32(annotation.geometry[:, n].tobytes()) for n in range(len(assessments))],
        }

    headers = {episode: read_header(path) for episode, path in paths.items()}
    keys = {episode: (header.hash, header.parents, SCORING_HASH) for episode, header in headers.items()}
    measured = jobs.run_cached("Scoring tracks", keys, None, measure, THREADS)
    scores = score_tracks(
        {index: [Assessment(**fields) for fields in result["assessments"]] for index, result in measured.items()}
    )
    accepted = set(review.accepted)
    episodes = {}
    masks = {}
    for episode, plan in plans.items():
        if episode.index in scores:
            tracks = zip(scores[episode.index], plan.prompts, measured[episode.index]["checksums"], strict=True)
            episodes[episode.index] = [
                _keyed(_with_boxes(track, chain, plan), episode.index, checksum, accepted)
                for track, chain, checksum in tracks
            ]
            masks[episode.index] = headers[episode].hash
    return Quality(episodes=episodes, masks=masks, corrections=review.corrections_hash)


def _with_boxes(track: TrackQuality, chain: list[Prompt], plan: TrackingPlan) -> TrackQuality:
    """Returns the track's score with its boxes. The score is lowered to reflect the doubt about the first box."""
    first = chain[0]
    boxes = [link.as_applied() for link in chain if link.box]
    changes: dict[str, Any] = {"object_id": first.object_id, "boxes": boxes}
    if first.object_id in plan.absent:
        changes |= {"score": 1.0, "reasons": [ABSENT], "frame": 0, "is_absent": True}
    elif first.box:
        changes["score"] = min(track.score, 1 - first.doubt)
        if first.is_doubtful:
            changes |= {"reasons": [DOUBTFUL_BOX, *track.reasons], "frame": first.frame}
    return track.model_copy(update=changes)


def _keyed(track: TrackQuality, index: int, checksum: int, accepted: Container[str]) -> TrackQuality:
    """Returns the track with a key that depends only on its object and its masks, so that it outlasts a renaming.

    Before format version 6, tracks were accepted by the key of their assessment. Such a track keeps that key.
    """
    if track.key in accepted:
        return track
    return track.model_copy(update={"key": f"{index}:{digest(track.object_id, checksum)}"})
