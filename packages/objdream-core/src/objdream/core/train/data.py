"""The annotated episodes that a run trains on."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from objdream.core.data.dataset import Dataset
from objdream.core.errors import ObjDreamError
from objdream.core.storage.annotations import Annotation, load_annotations
from objdream.core.storage.artifacts import read_header
from objdream.core.storage.layout import STAGE_KINDS
from objdream.core.storage.records import EpisodeRecord
from objdream.core.storage.run import Run
from objdream.core.storage.run_migration import upgrade


@dataclass(frozen=True)
class TrainingData:
    dataset: Dataset
    annotations: Mapping[int, Annotation]
    camera: str
    """The external view."""
    cameras: list[str]
    """The policy's views."""
    record: EpisodeRecord

    @classmethod
    def load(cls, run: Run, origin: Run | None = None) -> Self:
        """Episodes that the run or its `origin` has held out stay held out."""
        status = load_annotations(run.folder).status
        if not status.quality.finished:
            raise ObjDreamError(f"the annotation of {run.folder} was interrupted: run `objdream annotate` to finish it")
        dataset = run.open_dataset()
        upgrade(run, dataset)
        dataset = dataset.without({*status.quality.faults, *status.review.excluded})
        if new := [why for key, why in dataset.faults.items() if key in status.quality.episodes]:
            raise ObjDreamError(f"{new[0]}, or run `objdream annotate` to go on without it")
        annotations = load_annotations(run.folder)
        camera = dataset.external_camera(run.config.data.camera)
        cameras = dataset.policy_cameras(run.config.data.cameras)
        if camera not in cameras:
            raise ObjDreamError(f"data.cameras must include {camera}, in which the objects were annotated")
        try:
            for episode in dataset:
                for name in cameras:
                    episode.fingerprint(name)
        except ObjDreamError as error:
            raise ObjDreamError(f"{error}, or run `objdream annotate` to go on without it") from error
        for episode in dataset:
            annotations.current(episode, camera)
        fraction = run.config.training.held_out
        earlier = [record for own in (run.present, run.latest) for record, held in _records(own) if held == fraction]
        for record, held in _records(origin) if origin else ():
            # Under any setting, what the starting weights were trained on cannot be held out.
            earlier.append(record if held == fraction else EpisodeRecord(episodes=record.trained))
        record = EpisodeRecord.describe(dataset, annotations, cameras).split(fraction, earlier)
        return cls(dataset, annotations, camera, cameras, record)

    @cached_property
    def training_set(self) -> Dataset:
        return self.dataset.without(self.record.held_out)

    def excerpt(self, episodes: int, frames: int, with_masks: bool) -> Self:
        """Returns the starts of a few episodes, on which to time training. Their rows are not those of their frames."""
        entries = [entry for entry in self.record.trained.values() if entry.objects or not with_masks]
        chosen = {entries[n * len(entries) // (episodes + 1)].index for n in range(1, episodes + 1) if entries}
        clips = []
        annotations = {}
        for episode in (episode for episode in self.dataset if episode.index in chosen):
            annotation = self.annotations[episode.index]
            length = min(len(episode), frames + with_masks * int(annotation.trusted.any(1).argmax()))
            rows = np.linspace(0, len(episode) - 1, length, dtype=int)  # from all through, so that the robot moves
            clips.append(replace(episode, actions=episode.actions[rows], states=episode.states[rows]))
            annotations[episode.index] = annotation.head(length)
        dataset = replace(self.dataset, episodes=clips or self.dataset.episodes[:1])
        known = annotations or self.annotations
        return type(self)(dataset, known, self.camera, self.cameras, EpisodeRecord.describe(dataset, known, []))


def _records(run: Run) -> Iterator[tuple[EpisodeRecord, float | None]]:
    """Yields the record of each result and checkpoint, with its `training.held_out`."""
    headers = {}
    for path in (path for stage in STAGE_KINDS for path in (run.artifact(stage), run.checkpoint(stage))):
        with suppress(ObjDreamError, FileNotFoundError):
            header = read_header(path)
            headers[header.parents.get("episodes")] = header
    for header in headers.values():
        if record := EpisodeRecord.of(header, run.results):
            yield record, header.config.training.held_out
