"""The record of the episodes that a stage was trained on, and the choice of those that are held out."""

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
FEWEST_TO_HOLD_OUT = 5  # episodes: a smaller dataset cannot spare one


class EpisodeEntry(Strict):
    index: int
    frames: int
    meaning: str
    """A hash of the instruction, the rate, the policy's cameras, and the way that pictures are turned."""
    videos: str
    """A hash of the policy's views. It changes when a video is only encoded again."""
    view: str
    """A hash of the external camera's name and the way that its pictures are turned."""
    video: str
    """A hash of the external view, which is all that the encoder sees."""
    masks: str
    """A hash of the annotation, as far as it is trusted."""
    tracks: str
    """A hash of the annotation, trusted or not."""
    objects: list[str]
    """The phrases that have trusted masks."""
    is_tracked: bool
    held_out: bool = False


class Changes(NamedTuple):
    """How the episodes to train on differ from those that a result was trained on."""

    added: list[EpisodeEntry]
    changed: list[EpisodeEntry]  # the same recordings, with other masks or video files
    lost: list[EpisodeEntry]  # removed, held out, or read in another way


class EpisodeRecord(Document):
    """Each episode is named by its actions and states, so that it is still known after a renumbering."""

    episodes: dict[str, EpisodeEntry]

    @classmethod
    def describe(cls, dataset: Dataset, annotations: Mapping[int, Annotation], cameras: Sequence[str]) -> Self:
        """Describes the episodes, with none held out. `cameras` are the policy's."""
        entries = {}
        for name, episode in zip(episode_names(dataset), dataset, strict=True):
            annotation = annotations[episode.index]
            turned = episode.conventions.picture_changes()
            has_masks = zip(annotation.phrases, np.any(annotation.trusted, axis=0).tolist(), strict=True)
            entries[name] = EpisodeEntry(
                index=episode.index,
                frames=len(episode),
                meaning=digest(dataset.fps, episode.instruction, list(cameras), turned),
                videos=digest([episode.fingerprint(camera) for camera in cameras]),
                view=digest(annotation.camera, turned),
                video=episode.fingerprint(annotation.camera),
                masks=annotation.fingerprint,
                tracks=replace(annotation, flagged=()).fingerprint,
                objects=[phrase for phrase, is_masked in has_masks if is_masked],
                is_tracked=bool(annotation.labelled[-1:].any()),
            )
        return cls(episodes=entries)

    @classmethod
    def of(cls, header: Header, results: Path) -> Self | None:
        """Returns the record that an artifact or checkpoint names. A policy that was saved alone has none."""
        path = record_path(results, header.parents.get("episodes", ""))
        return cls.read(path) if path.is_file() else None

    def store(self, results: Path) -> None:
        if not (path := record_path(results, self.name)).exists():
            self.write(path)

    @cached_property
    def name(self) -> str:
        return digest(self.model_dump(include={"episodes"}))

    @property
    def held_out(self) -> set[int]:
        return {entry.index for entry in self.episodes.values() if entry.held_out}

    @cached_property
    def trained(self) -> dict[str, EpisodeEntry]:
        return {name: entry for name, entry in self.episodes.items() if not entry.held_out}

    def split(self, fraction: float | None, earlier: Collection["EpisodeRecord"] = ()) -> Self:
        """Holds episodes out. Those that an `earlier` record knows stay on their side, and the new ones are divided."""
        trained = {name for record in earlier for name in record.trained}
        known = {name for record in earlier for name in record.episodes}
        held = (known - trained) & self.episodes.keys()
        sides = {
            _recording(name, own): name not in trained for record in earlier for name, own in record.episodes.items()
        }
        for name, entry in self.episodes.items():  # a second copy of a known episode goes where the first is
            if name not in known and (side := sides.get(_recording(name, entry))) is not None:
                known.add(name)
                held |= {name} if side else set()
        if held == self.episodes.keys():  # nothing would be left to train on
            held = set()
            known = set()
        new = {name: entry for name, entry in self.episodes.items() if name not in known}
        share = min(HELD_OUT_FRACTION if fraction is None else fraction, MOST_HELD_OUT / len(self.episodes))
        for is_tracked in (True, False):  # a spread of those with masks throughout, and one of the rest
            names = [name for name, entry in new.items() if entry.is_tracked == is_tracked]
            count = int(share * len(names) + 1e-9)
            held |= {names[(2 * n + 1) * len(names) // (2 * count)] for n in range(count)}
        if fraction is None and not held and len(self.episodes) >= FEWEST_TO_HOLD_OUT and len(new) > 1:
            held.add(min(reversed(new), key=lambda name: new[name].is_tracked))  # masks are scarcer than actions
        entries = {name: entry.model_copy(update={"held_out": name in held}) for name, entry in self.episodes.items()}
        return type(self)(episodes=entries)

    def changes_since(self, earlier: "EpisodeRecord") -> Changes:
        """Returns what has changed for the policy."""
        now = self.trained
        before = earlier.trained
        pairs = [(entry, before[name]) for name, entry in now.items() if name in before]
        return Changes(
            [entry for name, entry in now.items() if name not in before],
            [new for new, old in pairs if (new.masks, new.videos) != (old.masks, old.videos)],
            [old for name, old in before.items() if name not in now or now[name].meaning != old.meaning],
        )

    def mask_changes_since(self, earlier: "EpisodeRecord") -> Changes:
        """Returns what has changed for the encoder, which learns only from the videos that have masks.

        An episode is known by its video, so that actions can be read another way. One whose video was only encoded
        again, or whose tracks are only trusted differently, counts as added: it corrects nothing.
        """
        now = self.trained
        before = earlier.trained
        videos = {entry.video for entry in self.episodes.values()}
        masked = {entry.video for entry in before.values() if entry.objects}
        known = {(entry.video, entry.masks) for entry in before.values()}
        tracks = {(entry.video, entry.tracks) for entry in before.values()}
        earlier_videos = {entry.video for entry in before.values()}
        other = [
            new for new in now.values() if (new.video, new.masks) not in known and (new.objects or new.video in masked)
        ]
        is_corrected = [new.video in earlier_videos and (new.video, new.tracks) not in tracks for new in other]
        gone = {name: old for name, old in before.items() if old.objects and old.video not in videos}
        return Changes(
            [new for new, corrected in zip(other, is_corrected, strict=True) if not corrected],
            [new for new, corrected in zip(other, is_corrected, strict=True) if corrected],
            [old for name, old in gone.items() if name not in now or now[name].view != old.view],
        )


def _recording(name: str, entry: EpisodeEntry) -> tuple[str, str]:
    return name.partition("-")[0], entry.videos


def episode_names(dataset: Dataset) -> list[str]:
    counts = Counter[str]()
    names = []
    for episode in dataset:
        names.append(f"{episode.rows_hash}-{counts[episode.rows_hash]}")
        counts[episode.rows_hash] += 1
    return names


def record_path(results: Path, name: str) -> Path:
    return results / RECORDS / f"{Path(name).name}.json"
