"""Tracks masks through the episodes whose boxes have changed, and saves each episode as soon as it is done."""

import itertools
from collections.abc import Iterator
from concurrent.futures import CancelledError
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from objdream.annotate.jobs import Jobs, free_memory_and_load
from objdream.annotate.original_sam2 import OriginalTracker, is_original
from objdream.annotate.plans import NO_BOX, TrackingPlan
from objdream.annotate.tracker import Tracker
from objdream.core.config.schema import Config
from objdream.core.data.dataset import Episode
from objdream.core.errors import ObjDreamError
from objdream.core.runtime.device import divide_cpu_threads
from objdream.core.storage.annotations import Annotation, annotation_path
from objdream.core.storage.artifacts import read_header, verify
from objdream.core.utils.progress import progress
from objdream.core.utils.streams import read_ahead

FRAMES_AHEAD = 4  # Video decoding runs this many frames ahead of the tracker.


def _load_tracker(config: Config) -> Tracker | OriginalTracker:
    return OriginalTracker(config) if is_original(config.annotate.tracker) else Tracker(config)


def _stored_parents(path: Path) -> dict[str, str]:
    """Returns the hashes of the inputs that an annotation file was made from. A missing or damaged file has none."""
    try:
        verify(path)
        return read_header(path).parents
    except (ObjDreamError, FileNotFoundError):
        return {}


def _reusable_tracks(stored: dict[str, str], wanted: dict[str, str]) -> dict[int, int]:
    """Maps the position of each wanted track to that of the stored track with the same boxes.

    The result is empty unless the episode has exactly the same boxes as before, because tracks affect each other.
    """
    old, new = (
        sorted((track, n) for n, track in enumerate(parents.get("tracks", "").split()) if track != NO_BOX)
        for parents in (stored, wanted)
    )
    if stored.get("episode") != wanted["episode"] or [track for track, _ in old] != [track for track, _ in new]:
        return {}
    return {n: m for (_, n), (_, m) in zip(new, old, strict=True)}


def _with_tracks(blank: Annotation, source: Annotation, positions: dict[int, int]) -> Annotation:
    """Returns `blank` with the masks of `source`. `positions` maps a track of `blank` to a track of `source`."""
    geometry = blank.geometry.copy()
    geometry[:, list(positions)] = source.geometry[:, list(positions.values())]
    runs = [
        source.run_lengths(t, positions[n]) if n in positions else blank.edges
        for t, n in np.ndindex(blank.labelled.shape)
    ]
    return replace(blank, geometry=geometry, edges=np.concatenate(runs), offsets=np.cumsum([0, *map(len, runs)]))


def propagate(jobs: Jobs, plans: dict[Episode, TrackingPlan], camera: str, config: Config) -> int:
    """Tracks and saves every episode whose annotation is missing, damaged or made from other inputs.

    An episode keeps its masks if its objects were only renamed or reordered, or if objects without a box came or went.
    Returns the number of frames to track, over all the processes and including episodes that failed.
    """
    parents = {
        episode: {
            "episode": episode.fingerprint(camera),
            "prompts": plan.hash(camera, config),
            "tracks": " ".join(plan.track_hashes(config)),
        }
        for episode, plan in plans.items()
    }
    paths = {episode: annotation_path(jobs.folder, episode.index) for episode in plans}
    changed = {}
    for episode, path in paths.items():
        stored = _stored_parents(path)
        if any(stored.get(name) != parents[episode][name] for name in ("episode", "prompts")):
            changed[episode.index] = _reusable_tracks(stored, parents[episode])
    # Every process uses the main process's list, which was made before any process began to write.
    changed = jobs.distributed.gather(changed)[0]
    work = {
        episode: 0 if changed[episode.index] else plan.length
        for episode, plan in plans.items()
        if episode.index in changed
    }
    # Sorting the longest episodes first divides the work evenly.
    assigned = jobs.distributed.shard(sorted(work, key=lambda episode: -work[episode]))
    frame_count = sum(work[episode] for episode in assigned)

    def track_episode(episode: Episode, plan: TrackingPlan) -> Iterator[np.ndarray]:
        frames = itertools.islice(episode.stream(camera), plan.length)
        for masks in tracker.track(read_ahead(frames, FRAMES_AHEAD), plan.prompts):
            if jobs.stopping.is_set():
                raise CancelledError
            yield masks
            advance()

    def annotate(episode: Episode) -> None:
        plan = plans[episode]
        size = episode.image_size(camera)
        objects = [chain[0].as_phrase() for chain in plan.prompts]
        masks = track_episode(episode, plan) if work[episode] else ()
        annotation = Annotation.from_masks(objects, camera, size, plan.labelled(len(episode)), masks)
        if reused := changed[episode.index]:
            annotation = _with_tracks(annotation, Annotation.load(paths[episode]), reused)
        annotation.save(paths[episode], config, parents[episode])

    tracker: Any = free_memory_and_load(lambda: _load_tracker(config)) if frame_count else None
    threads = min(tracker.episodes_at_once, len(assigned)) if tracker else 1
    with progress("Tracking masks", frame_count, estimates=True) as advance, divide_cpu_threads(threads):
        jobs.run(assigned, annotate, threads)
    return sum(work.values())
