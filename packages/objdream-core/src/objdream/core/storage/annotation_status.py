"""Tells which tracks and episodes training may use, from the quality scores and the decisions made in review.

A track is the sequence of one object's masks through an episode.
"""

from pathlib import Path

from pydantic import Field, NonNegativeInt

from objdream.core.config.schema import Fraction, Strict
from objdream.core.storage.artifacts import Document

FLAG_SCORE = 0.5  # a track with a lower quality score is flagged, and training ignores it

Box = tuple[float, float, float, float]


class TrackQuality(Strict):
    """The quality score of one track, with the reasons for a low score."""

    phrase: str
    key: str
    """A hash of the track's masks. Review accepts a track by this key, so the acceptance ends when the masks change."""
    score: Fraction
    reasons: list[str]
    frame: int
    """The index of the frame in which the track looks worst."""


class Quality(Document):
    """The contents of `quality.json`, which `objdream annotate` writes: the scores of every episode's tracks."""

    FILE = "quality.json"

    episodes: dict[int, list[TrackQuality]] = Field(default_factory=dict)
    faults: dict[int, str] = Field(default_factory=dict)
    """The error message of every episode that could not be annotated, by episode index."""
    finished: bool = True
    """Whether the scores cover all masks. It is false while annotation is running, or after it was interrupted."""


class DrawnBox(Strict):
    """A box that a person drew in review to correct a track, as x0, y0, x1, y1 in pixels."""

    episode: NonNegativeInt
    track: NonNegativeInt
    phrase: str
    frame: NonNegativeInt
    box: Box


class Review(Document):
    """The contents of `review.json`: the decisions that a person made in `objdream review`."""

    FILE = "review.json"

    accepted: list[str] = Field(default_factory=list)
    """The keys of tracks that are trusted whatever their score."""
    excluded: list[int] = Field(default_factory=list)
    """The indices of the episodes that are left out of training."""
    boxes: list[DrawnBox] = Field(default_factory=list)


class AnnotationStatus:
    """A run's quality scores together with its review decisions."""

    def __init__(self, run: Path) -> None:
        self.quality = Quality.load(run)
        self.review = Review.load(run)
        self._accepted = set(self.review.accepted)

    def flagged(self, episode: int) -> list[int]:
        """Returns the indices of the episode's tracks that training ignores: low-scoring ones that nobody accepted."""
        tracks = enumerate(self.quality.episodes.get(episode, ()))
        return [index for index, track in tracks if track.score < FLAG_SCORE and track.key not in self._accepted]
