"""The record of the episodes that a stage was trained on, and the choice of those that are held out."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from objdream.core.annotations import Annotation
from objdream.core.artifacts import Document, Header
from objdream.core.config import Strict
from objdream.core.data.dataset import Dataset
from objdream.core.files import digest
from objdream.core.storage.layout import RECORDS

HELD_OUT_FRACTION = 0.1
MOST_HELD_OUT = 50
FEWEST_TO_HOLD_OUT = 5  # episodes: a smaller dataset cannot spare one


class EpisodeEntry(Strict):
    index: int
    frames: int
    content: str
    """A hash of all that the policy sees of the episode."""
    video: str
    """A hash of the external view, which is all that the encoder sees."""
    masks: str
    """A hash of the annotation, as far as it is trusted."""
    objects: list[str]
    """The phrases that have trusted masks."""
    is_tracked: bool
    held_out: bool = False


class Changes(NamedTuple):
    """How the episodes to train on differ from those that a result was trained on."""

    added: list[EpisodeEntry]
    reannotated: list[EpisodeEntry]
    lost: list[EpisodeEntry]  # removed, held out or recorded again


class EpisodeRecord(Document):
    """Each episode is named by its actions and states, so that it is still known after a renumbering."""

    episodes: dict[str, EpisodeEntry]

    @classmethod
    def describe(cls, dataset: Dataset, annotations: Mapping[int, Annotation], cameras: Sequence[str]) -> Self:
        """Describes the episodes, with none held out. `cameras` are the policy's."""
        entries = {}
        for name, episode in zip(episode_names(dataset), dataset, strict=True):
            annotation = annotations[episode.index]
            videos = [episode.fingerprint(camera) for camera in cameras]
            has_masks = zip(annotation.phrases, np.any(annotation.trusted, axis=0).tolist(), strict=True)
            entries[name] = EpisodeEntry(
                index=episode.index,
                frames=len(episode),
                content=digest(dataset.fps, episode.instruction, videos),
                video=episode.fingerprint(annotation.camera),
                masks=annotation.fingerprint,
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

    @property
    def trained(self) -> dict[str, EpisodeEntry]:
        return {name: entry for name, entry in self.episodes.items() if not entry.held_out}

    def split(self, fraction: float | None, earlier: Collection["EpisodeRecord"] = ()) -> Self:
        """Holds episodes out. Those that an `earlier` record knows stay on their side, and the new ones are divided."""
        trained = {name for record in earlier for name in record.trained}
        known = {name for record in earlier for name in record.episodes}
        held = (known - trained) & self.episodes.keys()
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
        return Changes(
            [entry for name, entry in now.items() if name not in before],
            [entry for name, entry in now.items() if name in before and entry.masks != before[name].masks],
            [entry for name, entry in before.items() if name not in now or now[name].content != entry.content],
        )

    def mask_changes_since(self, earlier: "EpisodeRecord") -> Changes:
        """Returns what has changed for the encoder, which learns only from the videos that have masks."""
        now = {entry.video: entry for entry in self.trained.values()}
        before = {entry.video: entry for entry in earlier.trained.values()}
        known = {(entry.video, entry.masks) for entry in earlier.trained.values()}
        changed = [entry for entry in self.trained.values() if (entry.video, entry.masks) not in known]
        return Changes(
            [entry for entry in changed if entry.video not in before and entry.objects],
            [entry for entry in changed if entry.video in before and (entry.objects or before[entry.video].objects)],
            [entry for video, entry in before.items() if video not in now and entry.objects],
        )


def episode_names(dataset: Dataset) -> list[str]:
    counts = Counter[str]()
    names = []
    for episode in dataset:
        names.append(f"{episode.rows_hash}-{counts[episode.rows_hash]}")
        counts[episode.rows_hash] += 1
    return names


def record_path(results: Path, name: str) -> Path:
    return results / RECORDS / f"{Path(name).name}.json"
