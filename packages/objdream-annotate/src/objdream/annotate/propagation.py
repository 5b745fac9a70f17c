"""Tracks masks through the episodes whose prompts have changed, and saves each episode as soon as it is done."""

import itertools
from collections.abc import Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from objdream.annotate.jobs import Jobs, free_memory_and_load
from objdream.annotate.original_sam2 import OriginalTracker, is_original
from objdream.annotate.prompts import MaskedEpisodes, Prompt
from objdream.annotate.tracker import Tracker
from objdream.core.config.schema import Config
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.errors import ObjDreamError
from objdream.core.runtime.device import divide_cpu_threads
from objdream.core.storage.annotation_status import DrawnBox, Review
from objdream.core.storage.annotations import Annotation, annotation_path
from objdream.core.storage.artifacts import read_header, verify
from objdream.core.utils.files import digest
from objdream.core.utils.progress import progress
from objdream.core.utils.streams import read_ahead

FRAMES_AHEAD = 4  # Video decoding runs this many frames ahead of the tracker.


class TrackingPlan(NamedTuple):
    """The prompts from which one episode is tracked, and how far it is tracked."""

    prompts: list[list[Prompt]]
    """One chain of prompts for each object, in frame order. A later prompt restarts the object's track."""
    length: int
    """The number of frames to track, counted from the start of the episode."""

    def labelled(self, frames: int) -> np.ndarray:
        """Returns a bool mask [frames, N], which is true where the annotation has a label for a frame and object.

        `frames` is the episode's length.
        """
        starts = []
        for first, *_ in self.prompts:
            if not first.box:
                starts.append(frames)
            else:
                starts.append(first.frame if first.before == "unknown" else 0)
        rows = np.arange(frames)[:, None]
        return (rows >= np.array(starts, int)) & (rows < self.length)

    def hash(self, camera: str, config: Config) -> str:
        """Returns a hash of the plan and of the settings that affect its masks."""
        prompts = [
            prompt.model_dump(exclude=None if prompt.before == "unknown" else {"before"})
            for prompt in itertools.chain(*self.prompts)
        ]
        annotate = config.annotate
        settings = annotate.tracker, annotate.tracker_size, annotate.memory_frames, annotate.growth_penalty
        return digest((prompts, camera, self.length), settings)


def select_episodes(
    dataset: Dataset, prompts: dict[int, list[Prompt]], config: Config, earlier: MaskedEpisodes
) -> MaskedEpisodes:
    """Chooses which of the episodes that have a box get masks.

    The limits are `annotate.tracked_episodes` and `annotate.masked_episodes`. The episodes in `earlier` are chosen
    first, and the rest are spaced evenly over the dataset.
    """
    with_boxes = [episode.index for episode in dataset if any(prompt.box for prompt in prompts[episode.index])]
    tracked = _choose(with_boxes, config.annotate.tracked_episodes, set(earlier.tracked))
    untracked = [index for index in with_boxes if index not in tracked]
    masked = _choose(untracked, config.annotate.masked_episodes, set(earlier.masked))
    return MaskedEpisodes(tracked=sorted(tracked), masked=sorted(masked))


def _choose(indices: list[int], limit: int | None, preferred: set[int]) -> set[int]:
    limit = limit or len(indices)
    kept = _evenly_spaced([index for index in indices if index in preferred], limit)
    return kept | _evenly_spaced([index for index in indices if index not in preferred], limit - len(kept))


def _evenly_spaced(indices: list[int], limit: int) -> set[int]:
    return {indices[round(position)] for position in np.linspace(0, len(indices) - 1, min(len(indices), limit))}


def make_plans(
    dataset: Dataset, prompts: dict[int, list[Prompt]], review: Review, selection: MaskedEpisodes
) -> dict[Episode, TrackingPlan]:
    """Returns each episode's tracking plan. An episode with a box that was drawn in review is tracked in full."""
    tracked = set(selection.tracked)
    masked = set(selection.masked)
    chains = {episode.index: [[prompt] for prompt in prompts[episode.index]] for episode in dataset}
    lengths = {episode.index: len(episode) for episode in dataset}
    for drawn in review.boxes:
        if drawn.frame < lengths.get(drawn.episode, 0) and _apply_drawn_box(chains[drawn.episode], drawn):
            tracked.add(drawn.episode)
    plans = {}
    for episode in dataset:
        length = 0
        if episode.index in tracked:
            length = len(episode)
        elif episode.index in masked:
            length = max((prompt.frame + 1 for prompt in prompts[episode.index] if prompt.box), default=0)
        plans[episode] = TrackingPlan(chains[episode.index], length)
    return plans


def _apply_drawn_box(chains: list[list[Prompt]], drawn: DrawnBox) -> bool:
    """Replaces an object's prompts in `chains` by the drawn box, from the drawn frame on.

    Returns False, and changes nothing, if no object has the drawn box's phrase.
    """
    matches = [n for n, chain in enumerate(chains) if chain[0].phrase == drawn.phrase]
    if not matches:
        return False
    chain = chains[drawn.track if drawn.track in matches else matches[0]]
    redrawn = chain[0].model_copy(update={"box": drawn.box, "frame": drawn.frame, "before": "unknown"})
    earlier = [prompt for prompt in chain if prompt.box and prompt.frame < drawn.frame]
    chain[:] = [*earlier, redrawn]
    return True


def _load_tracker(config: Config) -> Tracker | OriginalTracker:
    return OriginalTracker(config) if is_original(config.annotate.tracker) else Tracker(config)


def _is_current(path: Path, parents: dict[str, str]) -> bool:
    """Returns whether the annotation file exists, is undamaged, and was made from the inputs in `parents`.

    `parents` holds the hashes of the episode's recording and of its tracking plan.
    """
    try:
        verify(path)
        return read_header(path).parents == parents
    except (ObjDreamError, FileNotFoundError):
        return False


def propagate(jobs: Jobs, plans: dict[Episode, TrackingPlan], camera: str, config: Config) -> int:
    """Tracks and saves every episode whose annotation is missing, damaged or made from other inputs.

    Returns the number of frames to track in those episodes, over all the processes and including episodes that failed.
    """
    parents = {
        episode: {"episode": episode.fingerprint(camera), "prompts": plan.hash(camera, config)}
        for episode, plan in plans.items()
    }
    paths = {episode: annotation_path(jobs.folder, episode.index) for episode in plans}
    changed = [episode.index for episode, path in paths.items() if not _is_current(path, parents[episode])]
    # Every process uses the main process's list, which was made before any process began to write.
    changed = jobs.distributed.gather(changed)[0]
    by_index = {episode.index: episode for episode in plans}
    # Sorting the longest episodes first divides the work evenly.
    pending = sorted((by_index[index] for index in changed), key=lambda episode: -plans[episode].length)
    assigned = jobs.distributed.shard(pending)
    frame_count = sum(plans[episode].length for episode in assigned)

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
        masks = track_episode(episode, plan) if plan.length else ()
        annotation = Annotation.from_masks(objects, camera, size, plan.labelled(len(episode)), masks)
        annotation.save(paths[episode], config, parents[episode])

    tracker: Any = free_memory_and_load(lambda: _load_tracker(config)) if frame_count else None
    threads = min(tracker.episodes_at_once, len(assigned)) if tracker else 1
    with progress("Tracking masks", frame_count, estimates=True) as advance, divide_cpu_threads(threads):
        jobs.run(assigned, annotate, threads)
    return sum(plans[episode].length for episode in pending)
