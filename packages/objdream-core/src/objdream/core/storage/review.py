"""The decisions that a person makes in `objdream review`. They name objects by id, never by position or phrase."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

from filelock import FileLock
from pydantic import Field, NonNegativeInt

from objdream.core.config.schema import Strict
from objdream.core.storage.artifacts import Document
from objdream.core.storage.migration import identified_boxes
from objdream.core.storage.quality import Box, Quality
from objdream.core.utils.files import digest


class TrackId(Strict):
    """One object in one episode."""

    episode: NonNegativeInt
    object_id: str


class PlacedBox(TrackId):
    """A box around an object in one frame, as x0, y0, x1, y1 in pixels."""

    frame: NonNegativeInt
    box: Box


class ObjectEdit(Strict):
    """The addition, renaming or removal of an object."""

    change: Literal["add", "rename", "remove"]
    object_id: str
    episode: NonNegativeInt | None = None
    """The episode that is changed, or None for every episode, including those that are recorded later."""
    phrase: str
    """The object's phrase after the change."""
    role: Literal["object", "robot"] = "object"


class Review(Document):
    """The contents of `review.json`."""

    FILE = "review.json"

    accepted: list[str] = Field(default_factory=list)
    """The keys of tracks that are trusted whatever their score."""
    excluded: list[int] = Field(default_factory=list)
    """The indices of the episodes that are left out of training."""
    boxes: list[PlacedBox] = Field(default_factory=list)
    """The boxes that were drawn. An object has at most one in a frame."""
    discarded: list[PlacedBox] = Field(default_factory=list)
    """The wrong boxes that came from a boxes file, from the detector or from an example."""
    absent: list[TrackId] = Field(default_factory=list)
    """The objects that are never seen in an episode."""
    edits: list[ObjectEdit] = Field(default_factory=list)
    """The changes to the episodes' objects, in the order in which they were made."""

    @classmethod
    def migrate(cls, values: Any, path: Path) -> Any:
        def phrases() -> dict[int, list[str]]:
            episodes = Quality.load(path.parent).episodes
            return {index: [track.phrase for track in tracks] for index, tracks in episodes.items()}

        return identified_boxes(values, phrases)

    @classmethod
    @contextmanager
    def locked(cls, folder: Path) -> Iterator[Self]:
        """Yields the run's review, and makes other threads and processes wait to change it until the block ends."""
        with FileLock(folder / ".reviewing"):
            yield cls.load(folder)

    @property
    def corrections_hash(self) -> str:
        """A hash of the decisions that take effect only when the run is annotated again."""
        marks = [sorted(mark.model_dump_json() for mark in own) for own in (self.boxes, self.discarded, self.absent)]
        return digest(marks, [edit.model_dump() for edit in self.edits])


class Corrections:
    """An index of a review's corrections by track. Each key is an episode index with an object id."""

    def __init__(self, review: Review) -> None:
        self.absent = {(mark.episode, mark.object_id) for mark in review.absent}
        self._drawn = _by_track(review.boxes)
        self._discarded = _by_track(review.discarded)
        self._edits = [edit for edit in review.edits if edit.change != "rename"]

    def drawn(self, episode: int, object_id: str) -> list[PlacedBox]:
        """Returns the drawn boxes that tracking uses, in frame order. An object that is marked absent has none."""
        return [] if (episode, object_id) in self.absent else self._drawn.get((episode, object_id), [])

    def discarded(self, episode: int, object_id: str) -> list[PlacedBox]:
        return self._discarded.get((episode, object_id), [])

    def is_removed(self, episode: int, object_id: str) -> bool:
        edits = (edit for edit in reversed(self._edits) if edit.object_id == object_id)
        return next((edit.change == "remove" for edit in edits if edit.episode in (None, episode)), False)


def _by_track(boxes: list[PlacedBox]) -> dict[tuple[int, str], list[PlacedBox]]:
    tracks = defaultdict(list)
    for box in sorted(boxes, key=lambda box: box.frame):
        tracks[box.episode, box.object_id].append(box)
    return dict(tracks)
