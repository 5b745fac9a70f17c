"""Where each episode's boxes come from: what the command gives, over what the run remembers. No user's box is lost."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from objdream.annotate.prompts import BoxesFile, MaskedEpisodes, Prompt, check_boxes, in_slot_order, read_boxes
from objdream.core.data.dataset import Dataset
from objdream.core.errors import ObjDreamError
from objdream.core.storage.annotation_status import Review
from objdream.core.storage.run import Run
from objdream.core.utils.files import digest, write_text
from objdream.core.utils.progress import say

PROMPTS_FILE = "prompts.json"  # what the run was annotated from, itself a boxes file


@dataclass(frozen=True)
class SourceOptions:
    """The options of `annotate` that say where phrases and boxes come from."""

    boxes: Path | None = None
    phrases: Sequence[str] = ()
    draw: bool = False
    detect: bool = False


class Sources:
    def __init__(self, run: Run, dataset: Dataset, options: SourceOptions) -> None:
        self.run = run
        self.options = options
        self.path = run.folder / PROMPTS_FILE
        self.earlier = read_boxes(self.path) if self.path.exists() else None
        self.file = options.boxes or self._edited_file()
        self.boxes = read_boxes(self.file) if self.file else None
        self.phrases = list(options.phrases or (self.earlier.phrases if self.earlier else ()))
        used_detector = not self.earlier or bool(self.earlier.detected_with)
        self.detects = options.detect or (used_detector and not (options.boxes or options.draw))
        shift = run.config.data.action_shift
        named = (episode for episode in dataset if episode.instruction.strip())
        self.recordings = {episode.index: digest(len(episode) + shift, episode.instruction) for episode in named}
        before = self.earlier.recordings if self.earlier else {}
        self.replaced = {index for index, own in self.recordings.items() if before.get(index, own) != own}
        self.review = Review.load(run.folder)
        self.drawn = {(box.episode, box.phrase) for box in self.review.boxes}
        self.own_episodes: set[int] = set()
        self._refuse_renumbered()

    @property
    def camera(self) -> str | None:
        source = self.boxes or self.earlier
        return source.camera if source else None

    def given(self, dataset: Dataset, camera: str) -> dict[int, list[Prompt]]:
        """Returns the prompts of each episode that needs neither the parser nor the detector."""
        listed = self.boxes.episodes if self.boxes else {}
        kept = {index: own for index, own in self._remembered(dataset, camera).items() if index not in listed}
        given = {}
        if kept and self.earlier:
            given = check_boxes(self.earlier.model_copy(update={"episodes": kept}), self.path, dataset, camera)
        if self.boxes and self.file:
            given |= check_boxes(self.boxes, self.file, dataset, camera)
        if self.boxes and kept:
            say(f"Note: episodes that {self.file} leaves out keep their boxes. To drop an episode's, list it as [].")
        self.own_episodes = {index for index in given if index in listed or self._is_users(index)}
        if self.options.phrases and not self.options.boxes:
            episodes = (episode for episode in dataset if episode.index in given)
            given = {own.index: in_slot_order(self._with_phrases(own.index, given[own.index]), own) for own in episodes}
            if others := {prompt.phrase for own in given.values() for prompt in own if prompt.role == "object"}:
                for phrase in sorted(others - set(self.phrases)):
                    say(f"Note: {phrase!r} stays, since it has boxes. To drop it, take it out of {self.path}.")
        return given

    def store(self, dataset: Dataset, camera: str, prompts: dict[int, list[Prompt]], selection: MaskedEpisodes) -> None:
        for index, phrase in sorted(self.drawn):
            if index in prompts and all(prompt.phrase != phrase for prompt in prompts[index]):
                say(f"Note: episode {index} no longer has {phrase!r}, so the box drawn for it is kept and not used.")
        earlier = self.earlier
        known = (earlier.absent | earlier.episodes if earlier else {}) | (self.boxes.episodes if self.boxes else {})
        gone = {index: own for index, own in known.items() if index not in prompts and index not in self.replaced}
        file = earlier.file if earlier else None
        if self.file and self.boxes and self.file.resolve() != self.path.resolve():
            file = os.path.relpath(self.file.resolve(), self.run.folder.resolve()), _hash(self.boxes)
        stored = BoxesFile(
            camera=camera,
            episodes=prompts,
            detected_with=self._detector_hash(dataset, camera) if self.detects else None,
            own_episodes=sorted(self.own_episodes | set(filter(self._is_users, gone))) if self.detects else [],
            absent=gone,
            file=file,
            selection=selection,
            phrases=self.phrases,
            recordings=(earlier.recordings if earlier else {}) | self.recordings,
        )
        write_text(self.path, stored.model_dump_json(indent=1))

    def _remembered(self, dataset: Dataset, camera: str) -> dict[int, list[Prompt]]:
        """Returns the last annotation's prompts. Detected ones lapse with their settings, and a user's never."""
        if not (earlier := self.earlier):
            return {}
        if self.boxes and earlier.camera != camera:  # these boxes take the place of those of another camera
            return {}
        is_alike = earlier.detected_with in (None, self._detector_hash(dataset, camera))
        detects_anew = self.detects and (not is_alike or self.phrases != earlier.phrases)
        present = {episode.index for episode in dataset} - self.replaced
        remembered = {}
        for index, own in (earlier.absent | earlier.episodes).items():
            is_drawn = any((index, prompt.phrase) in self.drawn for prompt in own)
            has_boxes = is_drawn or any(prompt.box for prompt in own)
            if not has_boxes and (self.boxes or self.options.phrases or self.options.detect):
                continue  # its phrases were only inferred from others, which may have changed
            if index in present and (self._is_users(index) or is_drawn or (is_alike and not detects_anew)):
                remembered[index] = own
        return remembered

    def _with_phrases(self, index: int, prompts: list[Prompt]) -> list[Prompt]:
        wanted = {*self.phrases, *(phrase for episode, phrase in self.drawn if episode == index)}
        kept = [prompt for prompt in prompts if prompt.box or prompt.role == "robot" or prompt.phrase in wanted]
        known = {prompt.phrase for prompt in kept}
        return kept + [Prompt(phrase=phrase, box=None) for phrase in self.phrases if phrase not in known]

    def _is_users(self, index: int) -> bool:
        return bool(self.earlier and (not self.earlier.detected_with or index in self.earlier.own_episodes))

    def _edited_file(self) -> Path | None:
        """Returns the file of an earlier `--boxes`, if it has been changed since."""
        if not (self.earlier and self.earlier.file):
            return None
        name, content = self.earlier.file
        path = Path(os.path.normpath(self.run.folder.resolve() / name))
        if not path.is_file() or _hash(read_boxes(path)) == content:
            return None
        say(f"Reading {path} again, since it has changed.")
        return path

    def _detector_hash(self, dataset: Dataset, camera: str) -> str:
        config = self.run.config.annotate
        turned = dataset.conventions.picture_changes()
        return digest(camera, config.parser, config.detector, config.detector_threshold, *turned)

    def _refuse_renumbered(self) -> None:
        """Deleting an episode can renumber the rest, and what a user said of one must not pass to another."""
        reviewed = self.replaced & {*self.review.excluded, *(index for index, _ in self.drawn)}
        earlier = self.earlier.episodes if self.earlier else {}
        unlisted = self.replaced - set(self.boxes.episodes if self.boxes else ())
        boxed = {n for n in unlisted if self._is_users(n) and any(prompt.box for prompt in earlier.get(n, ()))}
        if reviewed or boxed:
            fix = (
                f"take it out of {self.run.folder / Review.FILE}"
                if reviewed
                else f"give --boxes again, with its boxes or []. If {self.path} is still right, give that"
            )
            raise ObjDreamError(f"episode {min(reviewed or boxed)} is not the recording that it was: {fix}")


def _hash(boxes: BoxesFile) -> str:
    return digest(boxes.model_dump(mode="json", include={"camera", "episodes"}))
