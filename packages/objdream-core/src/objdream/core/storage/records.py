"""Records which episodes a stage was trained on, and chooses the episodes that are held out for validation."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from objdream.core.config.schema import Strict
from objdream.core.data.dataset import Dataset
from objdream.core.storage.annotations import Annotation
from objdream.core.storage.artifacts import Document, Header
from objdream.core.storage.layout import RECORDS
from objdream.core.utils.files import digest

HELD_OUT_FRACTION = 0.1
MOST_HELD_OUT = 50
FEWEST_TO_HOLD_OUT = 5  # by default, a dataset with fewer episodes than this holds none out


class EpisodeEntry(Strict):
    """The description of one episode in an `EpisodeRecord`. Its hashes show later whether the episode has changed."""

    index: int
    frames: int
    meaning: str
    """A hash of the instruction, the control rate, the policy's camera names, and the corrections applied to images."""
    videos: str
    """A hash of the videos of the policy's cameras. It also changes when a video is merely re-encoded."""
    view: str
    """A hash of the external camera's name and the corrections applied to its images."""
    video: str
    """A hash of the external camera's video, which is the only video that the encoder sees."""
    masks: str
    """A hash of the annotation that also changes when a track becomes flagged or trusted."""
    tracks: str
    """A hash of the annotation that ignores which tracks are flagged."""
    objects: list[str]
    """The phrases that have trusted masks."""
    is_tracked: bool
    """Whether masks were tracked through to the episode's last frame."""
    held_out: bool = False


class Changes(NamedTuple):
    """The differences between the current training episodes and those that a stage was trained on."""

    added: list[EpisodeEntry]
    """The episodes that the stage was not trained on."""
    changed: list[EpisodeEntry]
    """The episodes that are the same recordings, but now have other masks or video files."""
    lost: list[EpisodeEntry]
    """The episodes that have since been removed, held out, or read with other settings."""


class EpisodeRecord(Document):
    """The list of episodes that a stage was trained on or held out, as stored in the run's `trained_on` folder.

    An episode's name is a hash of its actions and states, so it is still recognised after the dataset is renumbered.
    """

    episodes: dict[str, EpisodeEntry]

    @classmethod
    def describe(cls, dataset: Dataset, annotations: Mapping[int, Annotation], cameras: Sequence[str]) -> Self:
        """Returns a record of the dataset with no episode held out. `cameras` are the cameras that the policy sees."""
        entries = {}
        for name, episode in zip(episode_names(dataset), dataset, strict=True):
            annotation = annotations[episode.index]
            corrections = episode.conventions.picture_changes()
            has_masks = zip(annotation.phrases, np.any(annotation.trusted, axis=0).tolist(), strict=True)
            entries[name] = EpisodeEntry(
                index=episode.index,
                frames=len(episode),
                meaning=digest(dataset.fps, episode.instruction, list(cameras), corrections),
                videos=digest([episode.fingerprint(camera) for camera in cameras]),
                view=digest(annotation.camera, corrections),
                video=episode.fingerprint(annotation.camera),
                masks=annotation.fingerprint,
                tracks=replace(annotation, flagged=()).fingerprint,
                objects=[phrase for phrase, is_masked in has_masks if is_masked],
                is_tracked=bool(annotation.labelled[-1:].any()),
            )
        return cls(episodes=entries)

    @classmethod
    def from_header(cls, header: Header, results: Path) -> Self | None:
        """Loads the record that the header of an artifact or checkpoint names, from the folder `results`.

        It returns None if the file is absent, as it is for a policy that `objdream save` wrote.
        """
        path = record_path(results, header.parents.get("episodes", ""))
        return cls.read(path) if path.is_file() else None

    def store(self, results: Path) -> None:
        """Writes the record into the folder `results`, unless the same record is already there."""
        path = record_path(results, self.name)
        if not path.exists():
            self.write(path)

    @cached_property
    def name(self) -> str:
        """A hash of the record, which is its file name and the way that a header refers to it."""
        return digest(self.model_dump(include={"episodes"}))

    @property
    def held_out(self) -> set[int]:
        """The indices of the held-out episodes."""
        return {entry.index for entry in self.episodes.values() if entry.held_out}

    @cached_property
    def trained(self) -> dict[str, EpisodeEntry]:
        """The episodes that are not held out, by name."""
        return {name: entry for name, entry in self.episodes.items() if not entry.held_out}

    def split(self, fraction: float | None, earlier: Collection["EpisodeRecord"] = ()) -> Self:
        """Returns a copy of the record with about `fraction` of the episodes held out.

        An episode that is in an `earlier` record stays a training or a held-out episode. Only new episodes are divided.
        Their count is rounded down, and the fraction is lowered if it would give over `MOST_HELD_OUT` of all episodes.
        None means a tenth, and at least one episode if there are five or more and several are new.
        """
        known, held = self._earlier_split(earlier)
        new = {name: entry for name, entry in self.episodes.items() if name not in known}
        new_fraction = min(HELD_OUT_FRACTION if fraction is None else fraction, MOST_HELD_OUT / len(self.episodes))
        new_fraction = min(new_fraction, max(0, MOST_HELD_OUT - len(held)) / max(1, len(new)))
        for is_tracked in (True, False):  # tracked and untracked episodes each give an evenly spaced sample
            names = [name for name, entry in new.items() if entry.is_tracked == is_tracked]
            count = int(new_fraction * len(names) + 1e-9)
            held |= {names[(2 * n + 1) * len(names) // (2 * count)] for n in range(count)}
        if fraction is None and not held and len(self.episodes) >= FEWEST_TO_HOLD_OUT and len(new) > 1:
            # Hold out at least one episode. An untracked one is preferred, because masks are scarcer than actions.
            held.add(min(reversed(new), key=lambda name: new[name].is_tracked))
        entries = {name: entry.model_copy(update={"held_out": name in held}) for name, entry in self.episodes.items()}
        return type(self)(episodes=entries)

    def _earlier_split(self, earlier: Collection["EpisodeRecord"]) -> tuple[set[str], set[str]]:
        """Returns the names of the episodes that `earlier` records have already divided, and of the held-out ones."""
        trained = {name for record in earlier for name in record.trained}
        known = {name for record in earlier for name in record.episodes}
        held = (known - trained) & self.episodes.keys()
        was_held_out = {
            _recording(name, entry): name not in trained
            for record in earlier
            for name, entry in record.episodes.items()
        }
        for name, entry in self.episodes.items():  # a duplicate of a known episode is treated like the original
            recording = _recording(name, entry)
            if name not in known and recording in was_held_out:
                known.add(name)
                if was_held_out[recording]:
                    held.add(name)
        if held == self.episodes.keys():  # nothing would be left to train on, so divide all episodes afresh
            return set(), set()
        return known, held

    def changes_since(self, earlier: "EpisodeRecord") -> Changes:
        """Returns the training episodes that were added, changed or lost since `earlier`, for stages 2 and 3."""
        now = self.trained
        before = earlier.trained
        pairs = [(entry, before[name]) for name, entry in now.items() if name in before]
        return Changes(
            [entry for name, entry in now.items() if name not in before],
            [new for new, old in pairs if (new.masks, new.videos) != (old.masks, old.videos)],
            [old for name, old in before.items() if name not in now or now[name].meaning != old.meaning],
        )

    def mask_changes_since(self, earlier: "EpisodeRecord") -> Changes:
        """Returns the changes since `earlier` that matter to the encoder, which learns only from videos with masks.

        Episodes are matched by their videos, so reading the actions in another way is not a change. An episode counts
        as added, and not as changed, if its video was only re-encoded or its tracks were only flagged or accepted. Such
        a difference does not correct any mask that the encoder has learnt.
        """
        now = self.trained
        before = earlier.trained
        videos = {entry.video for entry in self.episodes.values()}
        masked = {entry.video for entry in before.values() if entry.objects}
        known = {(entry.video, entry.masks) for entry in before.values()}
        tracks = {(entry.video, entry.tracks) for entry in before.values()}
        earlier_videos = {entry.video for entry in before.values()}
        different = [
            new for new in now.values() if (new.video, new.masks) not in known and (new.objects or new.video in masked)
        ]
        is_corrected = [new.video in earlier_videos and (new.video, new.tracks) not in tracks for new in different]
        missing = {name: old for name, old in before.items() if old.objects and old.video not in videos}
        return Changes(
            [new for new, corrected in zip(different, is_corrected, strict=True) if not corrected],
            [new for new, corrected in zip(different, is_corrected, strict=True) if corrected],
            [old for name, old in missing.items() if name not in now or now[name].view != old.view],
        )


def _recording(name: str, entry: EpisodeEntry) -> tuple[str, str]:
    """Returns a key that is equal for duplicates of an episode: the hash of its rows, and the hash of its videos."""
    return name.partition("-")[0], entry.videos


def episode_names(dataset: Dataset) -> list[str]:
    """Returns a unique name for every episode: the hash of its rows, and a counter that tells duplicates apart."""
    counts = Counter[str]()
    names = []
    for episode in dataset:
        names.append(f"{episode.rows_hash}-{counts[episode.rows_hash]}")
        counts[episode.rows_hash] += 1
    return names


def record_path(results: Path, name: str) -> Path:
    """Returns the path of the episode record `name` in the folder `results`."""
    return results / RECORDS / f"{Path(name).name}.json"
