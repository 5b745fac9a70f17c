"""Decides where each episode's boxes come from.

The command's options take priority over the prompts that the run has stored. The user's boxes are kept unless a new
boxes file lists their episode or is for another camera.
"""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from objdream.annotate.identity import identify
from objdream.annotate.prompts import BoxesFile, MaskedEpisodes, Prompt, check_boxes, in_slot_order, read_boxes
from objdream.core.data.dataset import Dataset
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.storage.quality import Origin
from objdream.core.storage.review import Review
from objdream.core.storage.run import Run
from objdream.core.utils.files import digest, write_text
from objdream.core.utils.progress import say

PROMPTS_FILE = "prompts.json"  # A boxes file in the run folder, which records the prompts of the last annotation.


@dataclass(frozen=True)
class SourceOptions:
    """The options of `objdream annotate` that say where phrases and boxes come from."""

    boxes: Path | None = None
    phrases: Sequence[str] = ()
    draw: bool = False
    detect: bool = False


class Sources:
    """The prompts that are known before any model runs, from the command's options and from the run folder.

    Attributes:
        earlier: The stored prompts of the last annotation, or None in a new run.
        boxes: The contents of `file`, which is the `--boxes` file or an earlier one that has since been edited.
        phrases: The phrases of `--phrases`, from this command or an earlier one.
        detects: Whether the detector finds boxes for the episodes that have none.
        recordings: A hash of each episode's length and instruction, by episode index.
        replaced: The indices of the episodes whose hash has changed since the last annotation.
        drawn: The episode index and object id of each box that was drawn in review.
        boxed: The ids of the objects to which the user has given a box in any episode.
        user_episodes: The indices of the episodes whose boxes came from the user. `given` sets this.
    """

    def __init__(self, run: Run, dataset: Dataset, options: SourceOptions) -> None:
        self.run = run
        self.options = options
        self.path = run.folder / PROMPTS_FILE
        self.earlier = read_prompts(run.folder) if self.path.exists() else None
        self.file = options.boxes or self._edited_file()
        self.boxes = _as_users(read_boxes(self.file)) if self.file else None
        self.phrases = list(options.phrases or (self.earlier.phrases if self.earlier else ()))
        used_detector = not self.earlier or bool(self.earlier.detected_with)
        self.detects = options.detect or (used_detector and not (options.boxes or options.draw))
        shift = run.config.data.action_shift
        named = (episode for episode in dataset if episode.instruction.strip())
        self.recordings = {episode.index: digest(len(episode) + shift, episode.instruction) for episode in named}
        stored = self.earlier.recordings if self.earlier else {}
        self.replaced = {index for index, current in self.recordings.items() if stored.get(index, current) != current}
        self.review = Review.load(run.folder)
        self.drawn = {(box.episode, box.object_id) for box in self.review.boxes}
        stored_prompts = itertools.chain(*self.earlier.episodes.values()) if self.earlier else ()
        self.boxed = {prompt.object_id for prompt in stored_prompts if prompt.box and prompt.is_from_user}
        self.boxed |= {identity for _, identity in self.drawn}
        self.user_episodes: set[int] = set()
        self._refuse_renumbered()

    @property
    def camera(self) -> str | None:
        """The camera that the boxes file or the stored prompts name, if any."""
        source = self.boxes or self.earlier
        return source.camera if source else None

    def given(self, dataset: Dataset, camera: str) -> dict[int, list[Prompt]]:
        """Returns the prompts of each episode that needs neither the parser nor the detector, by episode index.

        The prompts come from the boxes file and from the last annotation. This also sets `user_episodes`, which `store`
        needs.
        """
        if self.drawn and self.earlier and self.earlier.camera != camera:
            raise ObjDreamError(
                f"the boxes in {self.run.folder / Review.FILE} were drawn on {self.earlier.camera}: "
                f"use a new --run folder for {camera}"
            )
        listed = self.boxes.episodes if self.boxes else {}
        reusable = self._reusable_prompts(dataset, camera)
        kept = {index: prompts for index, prompts in reusable.items() if index not in listed}
        given = {}
        if kept and self.earlier:
            given = check_boxes(self.earlier.model_copy(update={"episodes": kept}), self.path, dataset, camera)
        if self.boxes and self.file:
            given |= check_boxes(self.boxes, self.file, dataset, camera)
        if self.boxes and kept:
            say(
                f"Note: episodes that {self.file} does not list keep their earlier boxes. "
                "To remove an episode's boxes, list the episode as []."
            )
        self.user_episodes = {index for index in given if index in listed or self._is_from_user(index)}
        if self.options.phrases and not self.options.boxes:
            given = {
                episode.index: in_slot_order(self._with_phrases(given[episode.index]), episode)
                for episode in dataset
                if episode.index in given
            }
            objects = {prompt for prompts in given.values() for prompt in prompts if prompt.role == "object"}
            for phrase in sorted({prompt.phrase for prompt in objects if not self._names(prompt) & {*self.phrases}}):
                say(
                    f"Note: {phrase!r} is kept because it has boxes. "
                    "To rename or remove it, use the page of `objdream review`."
                )
        return given

    def identified(self, prompts: dict[int, list[Prompt]]) -> dict[int, list[Prompt]]:
        """Returns the prompts with the ids that their objects had in the last annotation, or with new ids."""
        earlier = self.earlier.absent | self.earlier.episodes if self.earlier else {}
        prompts = {index: _with_origin(prompts[index], "detector") for index in prompts}
        return identify(prompts, earlier, self.review.edits)

    def found_earlier(self, camera: str) -> dict[int, list[Prompt]]:
        """Returns the prompts that the last annotation found by example, where the recording is still the same."""
        found = self.earlier.found if self.earlier and self.earlier.camera == camera else {}
        return {index: prompts for index, prompts in found.items() if index not in self.replaced}

    def has_detected(self, dataset: Dataset, camera: str) -> bool:
        """Returns whether the last annotation used the detector with the present settings."""
        return bool(self.earlier and self.earlier.detected_with == self._detector_hash(dataset, camera))

    def store(
        self,
        dataset: Dataset,
        camera: str,
        prompts: dict[int, list[Prompt]],
        found: dict[int, list[Prompt]],
        selection: MaskedEpisodes,
    ) -> None:
        """Writes the prompts and their origin to the run's `prompts.json`, for the next annotation to reuse.

        `prompts` must be without the corrections made in review, so that those can be undone. `found` holds the prompts
        that were found by example, and `selection` lists the episodes that get masks.
        """
        earlier = self.earlier
        added = {edit.object_id for edit in self.review.edits if edit.change == "add"}
        for index, identity in sorted(self.drawn):
            if index in prompts and identity not in added | {prompt.object_id for prompt in prompts[index]}:
                say(f"Note: episode {index} has lost an object, so the box drawn for it is kept but not used.")
        if earlier and earlier.camera != camera:
            kept = self.path.with_name(f"prompts-{_hash(earlier)}.json")
            write_text(kept, earlier.model_dump_json(indent=1))
            say(f"Note: the boxes on {earlier.camera} are no longer used. They are kept in {kept}.")
        known = (earlier.absent | earlier.episodes if earlier else {}) | (self.boxes.episodes if self.boxes else {})
        absent = {index: known[index] for index in known if index not in prompts and index not in self.replaced}
        file = earlier.file if earlier else None
        if self.file and self.boxes and self.file.resolve() != self.path.resolve():
            file = os.path.relpath(self.file.resolve(), self.run.folder.resolve()), _hash(self.boxes)
        stored = BoxesFile(
            camera=camera,
            episodes=prompts,
            found=found,
            detected_with=self._detector_hash(dataset, camera) if self.detects else None,
            own_episodes=sorted(self.user_episodes | set(filter(self._is_from_user, absent))) if self.detects else [],
            absent=absent,
            file=file,
            selection=selection,
            phrases=self.phrases,
            recordings=(earlier.recordings if earlier else {}) | self.recordings,
        )
        write_text(self.path, stored.model_dump_json(indent=1))

    def _reusable_prompts(self, dataset: Dataset, camera: str) -> dict[int, list[Prompt]]:
        """Returns the stored prompts that are still valid, by episode index.

        Detected boxes become invalid when the detector's settings or the phrases change. The user's boxes stay valid,
        unless the episode's length or instruction has changed or a new boxes file is for another camera.
        """
        earlier = self.earlier
        if not earlier:
            return {}
        if self.boxes and earlier.camera != camera:  # The new boxes replace the boxes of another camera.
            return {}
        has_same_settings = earlier.detected_with in (None, self._detector_hash(dataset, camera))
        has_new_phrases = self.detects and self.phrases != earlier.phrases
        detections_are_valid = has_same_settings and not has_new_phrases
        present = {episode.index for episode in dataset} - self.replaced
        reusable = {}
        for index, prompts in (earlier.absent | earlier.episodes).items():
            is_drawn = any((index, prompt.object_id) in self.drawn for prompt in prompts)
            has_boxes = is_drawn or any(prompt.box for prompt in prompts)
            if self.options.phrases and not (self.boxes or self.detects):  # Its objects may be found by example.
                has_boxes |= any(prompt.object_id in self.boxed for prompt in prompts)
            if not has_boxes and (self.boxes or self.options.phrases or self.options.detect):
                continue  # This episode's phrases were inferred from other episodes, which may have changed.
            if index in present and (self._is_from_user(index) or is_drawn or detections_are_valid):
                reusable[index] = prompts
        return reusable

    def _with_phrases(self, prompts: list[Prompt]) -> list[Prompt]:
        """Returns an episode's prompts with the objects of `--phrases` added.

        Any other object is left out, unless it has a box in `prompts` or the user has given it a box anywhere.
        """
        kept = [
            prompt
            for prompt in prompts
            if prompt.box
            or prompt.role == "robot"
            or prompt.object_id in self.boxed
            or self._names(prompt) & {*self.phrases}
        ]
        known = {name for prompt in kept for name in self._names(prompt)}
        return kept + [Prompt(phrase=phrase, box=None) for phrase in self.phrases if phrase not in known]

    def _names(self, prompt: Prompt) -> set[str]:
        """Returns the prompt's phrase, together with every phrase that its object was given in review."""
        return {prompt.phrase, *(edit.phrase for edit in self.review.edits if edit.object_id == prompt.object_id)}

    def _is_from_user(self, index: int) -> bool:
        """Returns whether an episode's stored boxes came from the user, and not from the detector."""
        return bool(self.earlier and (not self.earlier.detected_with or index in self.earlier.own_episodes))

    def _edited_file(self) -> Path | None:
        """Returns the boxes file that an earlier command gave with `--boxes`, if it has been edited since then."""
        if not (self.earlier and self.earlier.file):
            return None
        name, content = self.earlier.file
        path = Path(os.path.normpath(self.run.folder.resolve() / name))
        if not path.is_file() or _hash(read_boxes(path)) == content:
            return None
        say(f"Reading {path} again, because it has changed.")
        return path

    def _detector_hash(self, dataset: Dataset, camera: str) -> str:
        config = self.run.config.annotate
        image_changes = dataset.conventions.picture_changes()
        return digest(camera, config.parser, config.detector, config.detector_threshold, *image_changes)

    def _refuse_renumbered(self) -> None:
        """Raises an error if the user's boxes or review decisions would be applied to a different recording.

        This can happen because deleting an episode can renumber the episodes after it.
        """
        review = self.review
        marked = {entry.episode for entry in (*review.boxes, *review.discarded, *review.absent)}
        reviewed = self.replaced & {*review.excluded, *marked, *(edit.episode for edit in review.edits)}
        earlier = self.earlier.episodes if self.earlier else {}
        unlisted = self.replaced - set(self.boxes.episodes if self.boxes else ())
        boxed = {
            index
            for index in unlisted
            if self._is_from_user(index) and any(prompt.box for prompt in earlier.get(index, ()))
        }
        if reviewed:
            fix = f"delete that episode's entries from {self.run.folder / Review.FILE}"
        elif boxed:
            fix = (
                "give --boxes with a file that lists that episode's new boxes, or [] for none. "
                f"If the stored boxes are still right, give --boxes {self.path}"
            )
        else:
            return
        raise ObjDreamError(
            f"the length or instruction of episode {min(reviewed or boxed)} has changed since it was annotated, "
            f"so it may be a different recording: {fix}",
            ErrorCode.OUT_OF_DATE,
        )


def _hash(boxes: BoxesFile) -> str:
    episodes = {str(index): [prompt.as_given() for prompt in prompts] for index, prompts in boxes.episodes.items()}
    return digest({"camera": boxes.camera, "episodes": episodes})


def read_prompts(folder: Path) -> BoxesFile:
    """Reads a run's `prompts.json`. Before format version 6 it had no ids and origins, so these are filled in."""
    stored = read_boxes(folder / PROMPTS_FILE)
    own = set(stored.own_episodes)
    prompts = stored.absent | stored.episodes
    if all(prompt.object_id and (prompt.origin or not prompt.box) for prompt in itertools.chain(*prompts.values())):
        return stored
    for index in prompts:
        prompts[index] = _with_origin(
            prompts[index], "detector" if stored.detected_with and index not in own else "file"
        )
    prompts = identify(prompts)
    parts = {name: {index: prompts[index] for index in getattr(stored, name)} for name in ("episodes", "absent")}
    return stored.model_copy(update=parts)


def _with_origin(prompts: list[Prompt], origin: Origin) -> list[Prompt]:
    """Returns the prompts with `origin` given to each box that has none."""
    return [
        prompt.model_copy(update={"origin": prompt.origin or origin}) if prompt.box else prompt for prompt in prompts
    ]


def _as_users(boxes: BoxesFile) -> BoxesFile:
    """Marks a boxes file's prompts as the user's, including those without a box, unless the file states an origin."""

    def marked(prompt: Prompt) -> Prompt:
        is_stated = "origin" in prompt.model_fields_set and (prompt.origin or not prompt.box)
        return prompt if is_stated else prompt.model_copy(update={"origin": "file"})

    return boxes.model_copy(update={"episodes": {index: [*map(marked, own)] for index, own in boxes.episodes.items()}})
