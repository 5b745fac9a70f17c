"""What tracking starts from: a phrase and a box for each object, and the boxes file that can supply them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, StringConstraints

from objdream.core.config.overrides import validate
from objdream.core.config.schema import Strict
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.phrases import MAX_PHRASE_CHARS, Phrase, canonical, mention_order
from objdream.core.errors import ObjDreamError
from objdream.core.storage.annotation_status import Box
from objdream.core.utils.progress import say

MAX_FILE_BYTES = 100 << 20
EDGE_TOLERANCE = 0.05  # how far past the picture a drawn box may reach, as a share of the side

_Tidy = BeforeValidator(lambda value: canonical(value) if isinstance(value, str) else value)


class Prompt(Strict):
    phrase: Annotated[str, StringConstraints(min_length=1, max_length=MAX_PHRASE_CHARS), _Tidy]
    role: Annotated[Literal["object", "robot"], _Tidy] = "object"
    box: Box | None
    """x0, y0, x1, y1 in pixels of the upright frame. None if the phrase was not found."""
    frame: NonNegativeInt = 0
    """The frame in which the object first shows."""
    before: Annotated[Literal["hidden", "unknown"], _Tidy] = "hidden"
    """What training is told of the object in the frames before that."""

    def as_phrase(self) -> Phrase:
        return Phrase(text=self.phrase, role=self.role)


class MaskedEpisodes(Strict):
    """The episodes that get masks: in all frames, or only where they have a box."""

    tracked: list[NonNegativeInt] = Field(default_factory=list)
    masked: list[NonNegativeInt] = Field(default_factory=list)


class BoxesFile(Strict):
    camera: str | None = None
    episodes: Annotated[dict[NonNegativeInt, list[Prompt]], Field(min_length=1)]
    detected_with: str | None = None
    """In a run's own copy: a hash of the settings with which the detector found these."""
    own_episodes: list[NonNegativeInt] = Field(default_factory=list)
    """In a run's own copy: the episodes whose boxes are the user's, although a detector found the others'."""
    absent: dict[NonNegativeInt, list[Prompt]] = Field(default_factory=dict)
    """In a run's own copy: the boxes of episodes that have left the dataset, in case they come back."""
    file: tuple[str, str] | None = None
    """In a run's own copy: the path from the run to the file of `--boxes`, and a hash of what that held."""
    selection: MaskedEpisodes = MaskedEpisodes()
    """In a run's own copy: where their number is limited, these episodes keep their masks when others are added."""
    phrases: list[str] = Field(default_factory=list)
    """In a run's own copy: those of `--phrases`."""
    recordings: dict[NonNegativeInt, str] = Field(default_factory=dict)
    """In a run's own copy: a hash of each episode's length and instruction, by which renumbering is noticed."""


def read_boxes(path: Path) -> BoxesFile:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ObjDreamError(f"{path} is over {MAX_FILE_BYTES >> 20} MB, too large for a boxes file")
    try:
        values = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ObjDreamError(f"{path} is not valid JSON: {error}") from None
    return validate(BoxesFile, values, str(path))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{key!r} is given twice")
        values[key] = value
    return values


def check_boxes(boxes: BoxesFile, path: Path, dataset: Dataset, camera: str) -> dict[int, list[Prompt]]:
    """The prompts of each episode that has any, in slot order, once they are known to fit the dataset."""
    if boxes.camera and dataset.camera(boxes.camera) != camera:
        raise ObjDreamError(f"{path} has boxes for {boxes.camera}, and the run's camera is {camera}: set --camera")
    episodes = {episode.index: episode for episode in dataset}
    for index, prompts in boxes.episodes.items():
        if index not in episodes:
            if dataset.may_hold(index):
                continue
            raise ObjDreamError(f"{path} has boxes for episode {index}, which {dataset.path} does not hold")
        size, last = episodes[index].image_size(camera), len(episodes[index]) - 1
        for prompt in prompts:
            where = f"{path}: episode {index}, {prompt.phrase!r}"
            if prompt.frame > last:
                raise ObjDreamError(f"{where}: frame {prompt.frame} is past the last, {last}")
            if prompt.box and not fits(prompt.box, size):
                raise ObjDreamError(
                    f"{where}: {list(prompt.box)} is not [x0, y0, x1, y1] in pixels of a {size[1]} x {size[0]} frame"
                )
    return {each.index: in_slot_order(own, each) for each in dataset if (own := boxes.episodes.get(each.index))}


def fits(box: Box, size: tuple[int, int]) -> bool:
    """Whether it is a box in a frame of that height and width."""
    return all(
        -EDGE_TOLERANCE * side <= low < min(high, side) - 1 and 1 < high <= (1 + EDGE_TOLERANCE) * side
        for low, high, side in zip(box[:2], box[2:], size[::-1], strict=True)
    )


def in_slot_order(prompts: Sequence[Prompt], episode: Episode) -> list[Prompt]:
    """Objects in order of mention, then grippers from left to right."""
    objects = [prompt for prompt in prompts if prompt.role == "object"]
    robots = [prompt for prompt in prompts if prompt.role == "robot"]
    if all(prompt.box for prompt in robots):
        robots.sort(key=lambda prompt: sum(prompt.box[::2]) if prompt.box else 0)
    return [objects[at] for at in mention_order([prompt.phrase for prompt in objects], episode.instruction)] + robots


def with_grippers(episode: int, prompts: list[Prompt], grippers: Sequence[str]) -> list[Prompt]:
    """With a prompt for each of the robot's `grippers`. Among too few or too many, a box is placed by its phrase."""
    robots = [prompt for prompt in prompts if prompt.role == "robot"]
    if len(robots) == len(grippers):
        return prompts
    named = {prompt.phrase: prompt for prompt in robots if grippers.count(prompt.phrase) == 1}
    if len(named) < len(robots):
        say(f"Note: episode {episode} has a gripper box that is not clearly one of {list(grippers)}; it is left out.")
    robots = [named.get(text, Prompt(phrase=text, role="robot", box=None)) for text in grippers]
    return [prompt for prompt in prompts if prompt.role == "object"] + robots
