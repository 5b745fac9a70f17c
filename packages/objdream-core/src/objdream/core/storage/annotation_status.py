"""Tells which tracks and episodes training may use, from the quality scores and the decisions made in review.

A track is the sequence of one object's masks through an episode.
"""

from functools import cached_property
from pathlib import Path

from objdream.core.storage.quality import AppliedBox, Box, Quality, TrackQuality
from objdream.core.storage.review import Corrections, Review

__all__ = ["FLAG_SCORE", "AnnotationStatus", "Box", "Quality", "Review", "TrackQuality"]

FLAG_SCORE = 0.5  # a track with a lower quality score is flagged, and training ignores it


class AnnotationStatus:
    """A run's quality scores together with its review decisions."""

    def __init__(self, run: Path) -> None:
        self.quality = Quality.load(run)
        self.review = Review.load(run)
        self.corrections = Corrections(self.review)
        self.accepted = set(self.review.accepted)

    def flagged(self, episode: int) -> list[int]:
        """Returns the indices of the episode's tracks that training ignores.

        These are the low-scoring tracks that nobody accepted, and the tracks that a correction has outdated.
        """
        return [
            index
            for index, track in enumerate(self.quality.episodes.get(episode, ()))
            if (track.score < FLAG_SCORE and track.key not in self.accepted) or self.is_outdated(episode, track)
        ]

    def is_outdated(self, episode: int, track: TrackQuality) -> bool:
        """Returns whether the track has been corrected in review since its masks were made."""
        is_absent = (episode, track.object_id) in self.corrections.absent
        if is_absent != track.is_absent or self.corrections.is_removed(episode, track.object_id):
            return True
        if track.boxes is None:
            return False
        drawn = [(box.frame, box.box) for box in self.corrections.drawn(episode, track.object_id)]
        return (
            drawn != [(box.frame, box.box) for box in track.boxes if box.origin == "drawn"]
            or not all(self.stands(episode, track.object_id, box) for box in track.boxes)
            or (any(box.origin == "example" for box in track.boxes) and track.object_id not in self._exemplified)
        )

    def stands(self, episode: int, object_id: str, box: AppliedBox) -> bool:
        """Returns whether a box that was tracked from has not since been removed in review."""
        if box.origin == "drawn":
            return any(
                (box.frame, box.box) == (own.frame, own.box) for own in self.corrections.drawn(episode, object_id)
            )
        discarded = self.corrections.discarded(episode, object_id)
        return all((box.frame, box.box) != (wrong.frame, wrong.box) for wrong in discarded)

    @cached_property
    def _exemplified(self) -> set[str]:
        """The ids of the objects that still have one of the boxes from which they were found in other episodes."""
        return {
            track.object_id
            for episode, tracks in self.quality.episodes.items()
            for track in tracks
            for box in track.boxes or ()
            if box.origin != "example" and self.stands(episode, track.object_id, box)
        }
