"""Which tracks and episodes training may trust: annotation's quality scores, and what a person decided in review."""

from pathlib import Path

from pydantic import Field, NonNegativeInt

from objdream.core.config.schema import Share, Strict
from objdream.core.storage.artifacts import Document

FLAG_SCORE = 0.5  # a track that scores less is flagged

Box = tuple[float, float, float, float]


class TrackQuality(Strict):
    phrase: str
    key: str
    """A hash of the track's masks, so that a decision lapses when they change."""
    score: Share
    reasons: list[str]
    frame: int
    """Where it looks worst."""


class Quality(Document):
    FILE = "quality.json"

    episodes: dict[int, list[TrackQuality]] = Field(default_factory=dict)
    faults: dict[int, str] = Field(default_factory=dict)
    """Why each episode that has no annotation has none."""
    finished: bool = True
    """False while masks are being made that these scores do not cover."""


class DrawnBox(Strict):
    episode: NonNegativeInt
    track: NonNegativeInt
    phrase: str
    frame: NonNegativeInt
    box: Box


class Review(Document):
    FILE = "review.json"

    accepted: list[str] = Field(default_factory=list)
    """The keys of tracks that are trusted whatever their score."""
    excluded: list[int] = Field(default_factory=list)
    """Episodes that are not trained on at all."""
    boxes: list[DrawnBox] = Field(default_factory=list)


class AnnotationStatus:
    def __init__(self, run: Path) -> None:
        self.quality, self.review = Quality.load(run), Review.load(run)
        self._accepted = set(self.review.accepted)

    def flagged(self, episode: int) -> list[int]:
        """The episode's tracks that training ignores."""
        tracks = enumerate(self.quality.episodes.get(episode, ()))
        return [n for n, track in tracks if track.score < FLAG_SCORE and track.key not in self._accepted]
