"""Tracking the episodes whose prompts have changed. Each is saved as it is done."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from objdream.annotate.jobs import Jobs, fresh
from objdream.annotate.original_sam2 import OriginalTracker, is_original
from objdream.annotate.prompts import MaskedEpisodes, Prompt
from objdream.core.config.schema import Config
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.errors import ObjDreamError
from objdream.core.runtime.device import share_cpu_threads
from objdream.core.storage.annotation_status import Review
from objdream.core.storage.annotations import Annotation, annotation_path
from objdream.core.storage.artifacts import read_header, verify
from objdream.core.utils.files import digest
from objdream.core.utils.progress import progress
from objdream.core.utils.streams import read_ahead

FRAMES_AHEAD = 4


class TrackingPlan(NamedTuple):
    """What one episode is tracked from."""

    prompts: list[list[Prompt]]  # each object's, by frame
    length: int  # how many of its frames

    def labelled(self, frames: int) -> np.ndarray:
        """bool [frames, N]."""
        firsts = [own[0] for own in self.prompts]
        starts = [(each.frame if each.before == "unknown" else 0) if each.box else frames for each in firsts]
        rows = np.arange(frames)[:, None]
        return (rows >= np.array(starts, int)) & (rows < self.length)

    def hash(self, camera: str, config: Config) -> str:
        prompts = [
            each.model_dump(exclude=None if each.before == "unknown" else {"before"})
            for each in itertools.chain(*self.prompts)
        ]
        tracker = config.annotate
        recipe = tracker.tracker, tracker.tracker_size, tracker.memory_frames, tracker.growth_penalty
        return digest((prompts, camera, self.length), recipe)


def select(
    dataset: Dataset, prompts: dict[int, list[Prompt]], config: Config, earlier: MaskedEpisodes
) -> MaskedEpisodes:
    """Chooses the episodes that get masks, as many as the settings allow, and first those chosen `earlier`."""
    boxed = [episode.index for episode in dataset if any(prompt.box for prompt in prompts[episode.index])]
    tracked = _choose(boxed, config.annotate.tracked_episodes, set(earlier.tracked))
    rest = [index for index in boxed if index not in tracked]
    return MaskedEpisodes(
        tracked=sorted(tracked), masked=sorted(_choose(rest, config.annotate.masked_episodes, set(earlier.masked)))
    )


def make_plans(
    dataset: Dataset, prompts: dict[int, list[Prompt]], review: Review, selection: MaskedEpisodes
) -> dict[Episode, TrackingPlan]:
    """With the boxes drawn in review, each of which takes the place of its object's from that frame on."""
    tracked = set(selection.tracked)
    masked = set(selection.masked)
    chains = {episode.index: [[prompt] for prompt in prompts[episode.index]] for episode in dataset}
    lengths = {episode.index: len(episode) for episode in dataset}
    for drawn in (each for each in review.boxes if each.frame < lengths.get(each.episode, 0)):
        own = chains[drawn.episode]
        if matches := [n for n, chain in enumerate(own) if chain[0].phrase == drawn.phrase]:
            chain = own[drawn.track if drawn.track in matches else matches[0]]
            redrawn = chain[0].model_copy(update={"box": drawn.box, "frame": drawn.frame, "before": "unknown"})
            chain[:] = [*(each for each in chain if each.box and each.frame < drawn.frame), redrawn]
            tracked.add(drawn.episode)
    plans = {}
    for episode in dataset:
        needed = max((prompt.frame + 1 for prompt in prompts[episode.index] if prompt.box), default=0)
        needed *= episode.index in masked
        plans[episode] = TrackingPlan(chains[episode.index], len(episode) if episode.index in tracked else needed)
    return plans


def _choose(indices: list[int], most: int | None, preferred: set[int]) -> set[int]:
    most = most or len(indices)
    kept = _spread([index for index in indices if index in preferred], most)
    return kept | _spread([index for index in indices if index not in preferred], most - len(kept))


def _spread(indices: list[int], most: int) -> set[int]:
    return {indices[round(at)] for at in np.linspace(0, len(indices) - 1, min(len(indices), most))}


def _load_tracker(config: Config) -> Any:
    from objdream.annotate.tracker import (
        Tracker,
    )  # transformers takes seconds to import, and there may be nothing to do

    return (OriginalTracker if is_original(config.annotate.tracker) else Tracker)(config)


def _is_current(path: Path, parents: dict[str, str]) -> bool:
    """Says whether the file is the annotation that is wanted. A damaged one is tracked again."""
    try:
        verify(path)
        return read_header(path).parents == parents
    except (ObjDreamError, FileNotFoundError):
        return False


def propagate(jobs: Jobs, plans: dict[Episode, TrackingPlan], camera: str, config: Config) -> int:
    """Returns the number of frames that went through the tracker."""
    parents = {
        each: {"episode": each.fingerprint(camera), "prompts": plans[each].hash(camera, config)} for each in plans
    }
    paths = {episode: annotation_path(jobs.folder, episode.index) for episode in plans}
    changed = [each.index for each, path in paths.items() if not _is_current(path, parents[each])]
    # All take the leader's list, which it made before any began to write. Longest first shares them out evenly.
    changed = jobs.distributed.gather(changed)[0]
    by_index = {episode.index: episode for episode in plans}
    pending = sorted(map(by_index.__getitem__, changed), key=lambda each: -plans[each].length)
    own = jobs.distributed.shard(pending)
    frames = sum(plans[episode].length for episode in own)

    def masks(episode: Episode, prompts: Sequence[Sequence[Prompt]], length: int) -> Iterator[np.ndarray]:
        for each in tracker.track(read_ahead(itertools.islice(episode.stream(camera), length), FRAMES_AHEAD), prompts):
            if jobs.stopping.is_set():
                raise CancelledError
            yield each
            advance()

    def annotate(episode: Episode) -> None:
        plan, size = plans[episode], episode.image_size(camera)
        objects = [chain[0].as_phrase() for chain in plan.prompts]
        tracked = masks(episode, *plan) if plan.length else ()
        annotation = Annotation.from_masks(objects, camera, size, plan.labelled(len(episode)), tracked)
        annotation.save(paths[episode], config, parents[episode])

    tracker: Any = fresh(lambda: _load_tracker(config)) if frames else None
    at_once = min(tracker.episodes_at_once, len(own)) if tracker else 1
    with progress("Tracking masks", frames, estimates=True) as advance, share_cpu_threads(at_once):
        jobs.run(own, annotate, at_once)
    return sum(plans[episode].length for episode in pending)
