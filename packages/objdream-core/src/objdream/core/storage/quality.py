"""The scores that `objdream annotate` gives to tracks, with the boxes that each track was made from."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt

from objdream.core.config.schema import Fraction, Strict
from objdream.core.storage.artifacts import Document
from objdream.core.storage.migration import identified_tracks

Box = tuple[float, float, float, float]
Origin = Literal["file", "drawn", "detector", "example"]


class AppliedBox(Strict):
    """A box from which a track was made, as x0, y0, x1, y1 in pixels."""

    frame: NonNegativeInt
    box: Box
    origin: Origin
    doubt: Fraction = 0


class TrackQuality(Strict):
    """The quality score of one track, with the reasons for a low score."""

    phrase: str
    key: str
    """A hash of the track's masks. Review accepts a track by this key, so the acceptance ends when the masks change."""
    score: Fraction
    reasons: list[str]
    frame: int
    """The index of the frame in which the track goes wrong, or looks worst."""
    object_id: str = ""
    boxes: list[AppliedBox] | None = None
    """The boxes that the masks were tracked from. Format versions before 6 did not record them."""
    is_absent: bool = False
    """Whether the object is labelled as invisible throughout, because it was marked absent in review."""


class Quality(Document):
    """The contents of `quality.json`, which `objdream annotate` writes: the scores of every episode's tracks."""

    FILE = "quality.json"

    episodes: dict[int, list[TrackQuality]] = Field(default_factory=dict)
    masks: dict[int, str] = Field(default_factory=dict)
    """The hash of the annotation that each episode's scores describe."""
    corrections: str | None = None
    """The `corrections_hash` of the review that was applied. Format versions before 6 did not record it."""
    faults: dict[int, str] = Field(default_factory=dict)
    """The error message of every episode that could not be annotated, by episode index."""
    finished: bool = True
    """Whether the scores cover all masks. It is false while annotation is running, or after it was interrupted."""

    @classmethod
    def migrate(cls, values: Any, path: Path) -> Any:
        return identified_tracks(values)

    def describes(self, episode: int, masks_hash: str) -> bool:
        """Returns whether the episode's scores belong to the annotation that has this hash."""
        return self.masks[episode] == masks_hash if episode in self.masks else self.finished
