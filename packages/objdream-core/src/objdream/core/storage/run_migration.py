"""Upgrades an older run folder in the ways that need its dataset. `annotate`, `train` and `replay` do this first.

Up to format version 4, a video was identified by its file size, and a stage stored only two hashes of its whole dataset
in place of an `EpisodeRecord`.
"""

from contextlib import suppress

import numpy as np
from filelock import FileLock

from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.video import DisplayTransform, VideoClip, video_index
from objdream.core.errors import ObjDreamError
from objdream.core.storage.annotations import Annotations
from objdream.core.storage.artifacts import Header, read_header, read_tensors, save_artifact
from objdream.core.storage.layout import STAGE_KINDS
from objdream.core.storage.migration import record_name
from objdream.core.storage.records import EpisodeRecord, record_path
from objdream.core.storage.run import Run
from objdream.core.utils.files import digest, remove


def upgrade(run: Run, dataset: Dataset) -> None:
    """Writes an older run's episode records, and links every annotation to a hash of its video's content.

    No weights are rewritten. A file that was not made from the dataset as it is now is left alone, and later counts as
    out of date.
    """
    if not _old_annotations(Annotations(run.folder)):
        return
    lock = run.folder / ".upgrading"
    with FileLock(lock):  # several processes may have been started together
        annotations = Annotations(run.folder)
        _write_record(run, dataset, annotations)
        old = _old_annotations(annotations)
        for episode in dataset:
            header = old.get(episode.index)
            camera = header.info["camera"] if header else ""
            if header and camera in episode.sources and header.parents["episode"] == _old_fingerprint(episode, camera):
                path = annotations.paths[episode.index]
                parents = header.parents | {"episode": episode.fingerprint(camera)}
                with suppress(ObjDreamError):  # `annotate` will replace a damaged annotation
                    save_artifact(path, header.model_copy(update={"parents": parents}), read_tensors(path))
        remove(lock)


def _old_annotations(annotations: Annotations) -> dict[int, Header]:
    """Returns the headers of the annotations of format version 4 or earlier, by episode index."""
    headers = {}
    for index, path in annotations.paths.items():
        with suppress(ObjDreamError):
            headers[index] = read_header(path)
    return {index: header for index, header in headers.items() if header.format_version < 5}


def _write_record(run: Run, dataset: Dataset, annotations: Annotations) -> None:
    """Writes an episode record for every older stage whose stored hashes match the dataset and annotations."""
    status = annotations.status
    left_out = {*status.quality.faults, *status.review.excluded}
    with suppress(ObjDreamError):  # an error means that the stages were trained on other data
        dataset = dataset.without({episode.index for episode in dataset if episode.index not in annotations} | left_out)
        rows = [part for episode in dataset for part in (episode.actions, episode.states)]
        sums = [part.sum(0, dtype=np.float64).tolist() for part in rows]
        videos = [_old_fingerprint(episode, camera) for episode in dataset for camera in dataset.cameras]
        demonstrations = digest(dataset.fps, [episode.instruction for episode in dataset], sums, videos)
        masks = []
        for episode in dataset:
            masks += [read_header(annotations.paths[episode.index]).hash, *map(str, status.flagged(episode.index))]
        paths = [path for stage in STAGE_KINDS for path in (run.checkpoint(stage), run.artifact(stage))]
        headers = [read_header(path) for path in paths if path.exists()]
        # The policy comes first, because only its header is sure to name the cameras that it was trained with.
        for header in sorted(headers, key=lambda header: header.kind != "policy"):
            held_out = header.config.training.held_out
            name = record_name(demonstrations, digest(masks), held_out)
            if header.parents.get("episodes") == name and not record_path(run.results, name).exists():
                cameras = dataset.policy_cameras(header.config.data.cameras)
                record = EpisodeRecord.describe(dataset, annotations, cameras).split(held_out)
                record.write(record_path(run.results, name))


def _old_fingerprint(episode: Episode, camera: str) -> str:
    """Returns the hash by which format version 4 and earlier identified an episode's video."""
    source = episode.sources[camera]
    changes: list[object] = list(episode.conventions.picture_changes())
    if isinstance(source, VideoClip):
        changes += _frame_differences(source)
    return digest(episode.index, len(episode), camera, source.path.stat().st_size, *changes)


def _frame_differences(clip: VideoClip) -> list[object]:
    """Returns how the clip's frames differ from those that versions 1 to 3 read: unrotated, and in file order."""
    found: list[object] = []
    try:
        turn = clip.display_transform()
        if turn != DisplayTransform():
            found.append(list(turn))
        if clip.config.video_timing == "timestamps":
            frames = clip.positions()
            first = np.searchsorted(video_index(clip.path).times, clip.span.start_s - 0.5 / clip.fps)
            if clip.is_disputed or (frames != first + np.arange(len(frames))).any():
                found.append(digest(frames.tolist()))
    except ObjDreamError:
        return []
    return found
