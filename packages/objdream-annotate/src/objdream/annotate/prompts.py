"""Prompts, which are the phrases and boxes that tracking starts from, and the boxes file that can supply them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, StringConstraints

from objdream.core.config.overrides import validate
from objdream.core.config.schema import Fraction, Strict
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.phrases import MAX_PHRASE_CHARS, Phrase, canonical, mention_order
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.storage.quality import AppliedBox, Box, Origin
from objdream.core.utils.progress import say

MAX_FILE_BYTES = 100 << 20
EDGE_TOLERANCE = 0.05  # A box may reach past the edge of the frame by this fraction of the frame's side.
DOUBTFUL = 0.5  # A box with more doubt than this flags its track.

_Canonical = BeforeValidator(lambda value: canonical(value) if isinstance(value, str) else value)


class Prompt(Strict):
    """The phrase of one object or gripper, with its box in the frame where tracking starts."""

    phrase: Annotated[str, StringConstraints(min_length=1, max_length=MAX_PHRASE_CHARS), _Canonical]
    role: Annotated[Literal["object", "robot"], _Canonical] = "object"
    box: Box | None
    """The corners x0, y0, x1, y1 in pixels of the upright frame, or None if the object was not found."""
    frame: NonNegativeInt = 0
    """The index of the frame that the box is in. Tracking starts, or starts again, at this frame."""
    before: Annotated[Literal["hidden", "unknown"], _Canonical] = "hidden"
    """The label of the earlier frames: "hidden" trains the object as invisible, and "unknown" leaves it unlabelled."""
    object_id: Annotated[str, StringConstraints(max_length=64)] = ""
    """The object's identity, which is the same in every episode. It is empty until `identity.identify` sets it."""
    origin: Origin | None = None
    """Where the box came from, or who said that there is none. It is None while nothing is known."""
    doubt: Fraction = 0
    """How likely it is that a box which a model found is wrong."""

    @property
    def is_from_user(self) -> bool:
        return self.origin in ("file", "drawn")

    @property
    def is_doubtful(self) -> bool:
        return self.doubt > DOUBTFUL

    @property
    def is_open(self) -> bool:
        """Whether grounding by example may give this prompt a box."""
        return not self.is_from_user and (self.box is None or self.is_doubtful)

    def as_phrase(self) -> Phrase:
        return Phrase(text=self.phrase, role=self.role)

    def as_applied(self) -> AppliedBox:
        """Returns the record of this prompt's box. The prompt must have a box and an origin."""
        return AppliedBox(**self.model_dump(include=set(AppliedBox.model_fields)))

    def without_box(self, origin: Origin | None = None) -> Self:
        return type(self)(phrase=self.phrase, role=self.role, box=None, object_id=self.object_id, origin=origin)

    def as_given(self) -> dict[str, Any]:
        """Returns the fields that a user's boxes file has, as JSON values."""
        return self.model_dump(mode="json", exclude={"object_id", "origin", "doubt"})


class MaskedEpisodes(Strict):
    """The indices of the episodes that get masks."""

    tracked: list[NonNegativeInt] = Field(default_factory=list)
    """The episodes that get masks in every frame."""
    masked: list[NonNegativeInt] = Field(default_factory=list)
    """The episodes that get masks only up to the last frame that has a box."""


class BoxesFile(Strict):
    """The contents of a boxes file.

    A user's file needs only `camera` and `episodes`. The other fields are for the run's `prompts.json`, in which
    `objdream annotate` records what it used.
    """

    camera: str | None = None
    episodes: Annotated[dict[NonNegativeInt, list[Prompt]], Field(min_length=1)]
    """The prompts of each episode, by episode index."""
    found: dict[NonNegativeInt, list[Prompt]] = Field(default_factory=dict)
    """The prompts that were found by example. Each was used in place of the prompt in `episodes` with the same id."""
    detected_with: str | None = None
    """A hash of the settings with which the detector found the boxes, or None if the detector was not used."""
    own_episodes: list[NonNegativeInt] = Field(default_factory=list)
    """The episodes whose boxes came from the user, in a run where the detector found the other boxes."""
    absent: dict[NonNegativeInt, list[Prompt]] = Field(default_factory=dict)
    """The prompts of episodes that have left the dataset. They are kept in case the episodes return."""
    file: tuple[str, str] | None = None
    """The path of the `--boxes` file relative to the run folder, and a hash of that file's contents."""
    selection: MaskedEpisodes = MaskedEpisodes()
    """The episodes that got masks. If a setting limits their number, the next annotation chooses these first."""
    phrases: list[str] = Field(default_factory=list)
    """The phrases that were given with `--phrases`."""
    recordings: dict[NonNegativeInt, str] = Field(default_factory=dict)
    """A hash of each episode's length and instruction, which reveals when episodes have been renumbered."""


def read_boxes(path: Path) -> BoxesFile:
    """Reads a boxes file and validates its structure."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ObjDreamError(
            f"{path} is over {MAX_FILE_BYTES >> 20} MB, which is too large for a boxes file: "
            "check that you named the right file"
        )
    try:
        values = json.loads(path.read_bytes(), object_pairs_hook=_reject_repeated_keys)
    except (ValueError, RecursionError) as error:
        raise ObjDreamError(f"{path} is not valid JSON: {error}") from None
    return validate(BoxesFile, values, str(path))


def _reject_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{key!r} is given twice")
        values[key] = value
    return values


def check_boxes(boxes: BoxesFile, path: Path, dataset: Dataset, camera: str) -> dict[int, list[Prompt]]:
    """Checks a boxes file against the dataset, and returns the prompts in slot order for each episode that has any."""
    if boxes.camera and dataset.camera(boxes.camera) != camera:
        raise ObjDreamError(
            f"{path} has boxes for the camera {boxes.camera}, but the run uses {camera}: add --camera {boxes.camera}",
            ErrorCode.INVALID_SETTING,
        )
    episodes = {episode.index: episode for episode in dataset}
    for index, prompts in boxes.episodes.items():
        if index not in episodes:
            if dataset.may_contain(index):
                continue
            raise ObjDreamError(f"{path} has boxes for episode {index}, but {dataset.path} has no such episode")
        size = episodes[index].image_size(camera)
        last = len(episodes[index]) - 1
        for prompt in prompts:
            where = f"{path}: episode {index}, {prompt.phrase!r}"
            if prompt.frame > last:
                raise ObjDreamError(
                    f"{where}: frame {prompt.frame} is past the episode's last frame, {last}: "
                    "count frames from 0 within the episode"
                )
            if prompt.box and not box_fits(prompt.box, size):
                raise ObjDreamError(
                    f"{where}: {list(prompt.box)} is not [x0, y0, x1, y1] in pixels of a {size[1]} x {size[0]} frame"
                )
    return {
        episode.index: in_slot_order(boxes.episodes[episode.index], episode)
        for episode in dataset
        if boxes.episodes.get(episode.index)
    }


def box_fits(box: Box, size: tuple[int, int]) -> bool:
    """Returns whether `box` is over one pixel wide and high, and lies in a frame of `size` (height, width).

    The box is allowed to reach past an edge by `EDGE_TOLERANCE` of the frame's side.
    """
    return all(
        -EDGE_TOLERANCE * side <= low < min(high, side) - 1 and 1 < high <= (1 + EDGE_TOLERANCE) * side
        for low, high, side in zip(box[:2], box[2:], size[::-1], strict=True)
    )


def box_iou(first: Box | None, second: Box | None) -> float:
    """Returns the intersection over union of two boxes, or 0 if either is missing."""
    if not (first and second):
        return 0.0
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    overlap = max(width, 0) * max(height, 0)
    areas = sum((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in (first, second))
    return overlap / (areas - overlap) if overlap else 0.0


def in_slot_order(prompts: Sequence[Prompt], episode: Episode) -> list[Prompt]:
    """Returns the objects in the order in which the instruction mentions them, then the grippers from left to right.

    If any gripper has no box, the grippers keep their given order.
    """
    objects = [prompt for prompt in prompts if prompt.role == "object"]
    robots = [prompt for prompt in prompts if prompt.role == "robot"]
    if all(prompt.box for prompt in robots):
        robots.sort(key=lambda prompt: sum(prompt.box[::2]) if prompt.box else 0)
    order = mention_order([prompt.phrase for prompt in objects], episode.instruction)
    return [objects[index] for index in order] + robots


def with_grippers(episode: int, prompts: list[Prompt], grippers: Sequence[str]) -> list[Prompt]:
    """Returns `prompts` with as many gripper prompts as `grippers` has phrases.

    If the number is already right, nothing changes. Otherwise the gripper boxes are matched by phrase. A box that
    matches no phrase is dropped with a printed note, and a gripper that has no box gets an empty prompt. `episode` is
    the episode's index, for that note.
    """
    robots = [prompt for prompt in prompts if prompt.role == "robot"]
    if len(robots) == len(grippers):
        return prompts
    named = {prompt.phrase: prompt for prompt in robots if grippers.count(prompt.phrase) == 1}
    if len(named) < len(robots):
        say(f"Note: episode {episode} has a gripper box that matches no single one of {list(grippers)}. It is ignored.")
    robots = [named.get(text, Prompt(phrase=text, role="robot", box=None)) for text in grippers]
    return [prompt for prompt in prompts if prompt.role == "object"] + robots
