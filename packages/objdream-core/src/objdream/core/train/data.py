"""The annotated episodes that a run trains on."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from objdream.core.data.dataset import Dataset
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.storage.annotations import Annotation, load_annotations
from objdream.core.storage.artifacts import read_header
from objdream.core.storage.records import EpisodeRecord
from objdream.core.storage.run import Run
from objdream.core.storage.run_migration import upgrade


@dataclass(frozen=True)
class TrainingData:
    """The episodes that all three stages use, with their annotations and the record of which are held out."""

    dataset: Dataset
    """All usable episodes, the held-out ones included."""
    annotations: Mapping[int, Annotation]
    camera: str
    """The external camera, in which objects are annotated."""
    cameras: list[str]
    """The cameras that the policy sees."""
    record: EpisodeRecord

    @classmethod
    def load(cls, run: Run, origin: Run | None = None) -> Self:
        """Loads and checks the run's episodes and annotations, and chooses the held-out episodes.

        Faulty and excluded episodes are left out. Unless `training.held_out` has changed, an episode stays held out if
        this run, or the run `origin` that gives the starting weights, held it out. A run of an older format is upgraded
        on disk.
        """
        annotations = load_annotations(run.folder)
        status = annotations.status
        if not status.quality.finished:
            raise ObjDreamError(
                f"the annotation of {run.folder} was interrupted: run `objdream annotate` again to finish it",
                ErrorCode.INTERRUPTED,
            )
        dataset = run.open_dataset()
        upgrade(run, dataset)
        dataset = dataset.without({*status.quality.faults, *status.review.excluded})
        camera = dataset.external_camera(run.config.data.camera)
        cameras = dataset.policy_cameras(run.config.data.cameras)
        if camera not in cameras:
            raise ObjDreamError(
                f"data.cameras must include {camera}, in which the objects were annotated", ErrorCode.INVALID_SETTING
            )
        if fault := _new_fault(dataset, cameras, status.quality.episodes):
            raise ObjDreamError(f"{fault}, or run `objdream annotate` to go on without it", ErrorCode.INVALID_DATASET)
        for episode in dataset:
            annotations.require_current(episode, camera)
        record = EpisodeRecord.describe(dataset, annotations, cameras)
        record = record.split(run.config.training.held_out, _earlier_records(run, origin))
        return cls(dataset, annotations, camera, cameras, record)

    @cached_property
    def training_set(self) -> Dataset:
        """The episodes that are not held out."""
        return self.dataset.without(self.record.held_out)

    def excerpt(self, episodes: int, frames: int, with_masks: bool) -> Self:
        """Returns up to `episodes` training episodes, cut to about `frames` frames each, for timing a stage.

        With `with_masks`, only episodes that have masks are chosen, and `frames` counts from the first trusted mask.
        The actions and states are spread over the whole episode and do not match the images, so never train a real
        model on the result.
        """
        entries = [entry for entry in self.record.trained.values() if entry.objects or not with_masks]
        chosen = {entries[n * len(entries) // (episodes + 1)].index for n in range(1, episodes + 1) if entries}
        clips = []
        annotations = {}
        for episode in (episode for episode in self.dataset if episode.index in chosen):
            annotation = self.annotations[episode.index]
            length = min(len(episode), frames + with_masks * int(annotation.trusted.any(1).argmax()))
            rows = np.linspace(0, len(episode) - 1, length, dtype=int)  # The robot must move within these.
            clips.append(replace(episode, actions=episode.actions[rows], states=episode.states[rows]))
            annotations[episode.index] = annotation.truncated(length)
        dataset = replace(self.dataset, episodes=clips or self.dataset.episodes[:1])
        known = annotations or self.annotations
        return type(self)(dataset, known, self.camera, self.cameras, EpisodeRecord.describe(dataset, known, []))


def _new_fault(dataset: Dataset, cameras: list[str], annotated: Collection[int]) -> str | None:
    """Returns why an episode that was readable when it was annotated cannot be read now, if there is such a one."""
    for index, fault in dataset.faults.items():
        if index in annotated:
            return fault
    try:
        for episode in dataset:
            for camera in cameras:
                episode.fingerprint(camera)
    except ObjDreamError as error:
        return str(error)
    return None


def _earlier_records(run: Run, origin: Run | None) -> list[EpisodeRecord]:
    """Returns the records whose split into training and held-out episodes must be kept."""
    fraction = run.config.training.held_out
    stored = [*_records(run.present), *_records(run.latest)]
    records = [record for record, record_fraction in stored if record_fraction == fraction]
    for record, record_fraction in _records(origin) if origin else ():
        # Whatever the setting, an episode that the starting weights were trained on cannot be held out.
        records.append(record if record_fraction == fraction else EpisodeRecord(episodes=record.trained))
    return records


def _records(run: Run) -> Iterator[tuple[EpisodeRecord, float | None]]:
    """Yields the record of each result and checkpoint, with its `training.held_out`."""
    headers = {}
    for path in run.stage_files():
        with suppress(ObjDreamError, FileNotFoundError):
            header = read_header(path)
            headers[header.parents.get("episodes")] = header
    for header in headers.values():
        if record := EpisodeRecord.from_header(header, run.results):
            yield record, header.config.training.held_out
