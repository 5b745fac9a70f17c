"""Annotating a run's dataset: prompts, then masks, then their quality. Only what has changed is done again."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from objdream.annotate.grounding import check_room, complete_prompts
from objdream.annotate.jobs import Jobs
from objdream.annotate.original_sam2 import is_original
from objdream.annotate.prompts import MaskedEpisodes
from objdream.annotate.propagation import TrackingPlan, make_plans, propagate, select
from objdream.annotate.quality import Assessment, assess, score_tracks
from objdream.annotate.sources import SourceOptions, Sources
from objdream.core.data.checks import check_dataset
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.joining import DATASET_STRIDE
from objdream.core.data.motion_problems import motion_problems
from objdream.core.errors import ObjDreamError
from objdream.core.models.pretrained import pin_revision
from objdream.core.runtime.distributed import distributed_context
from objdream.core.storage.annotation_status import AnnotationStatus, Quality, Review, TrackQuality
from objdream.core.storage.annotations import Annotation, Annotations, annotation_path
from objdream.core.storage.artifacts import read_header
from objdream.core.storage.run import Run
from objdream.core.storage.run_migration import upgrade
from objdream.core.utils.progress import say

SCORING_THREADS = 4


def annotate_run(run: Run, options: SourceOptions, earlier_datasets: Sequence[Path] = ()) -> dict[str, Any]:
    """`earlier_datasets` are where the run's datasets were before this command named them."""
    started = time.monotonic()
    dataset = run.open_dataset()
    if dataset.doubts:
        raise ObjDreamError(dataset.doubts[0])
    upgrade(run, dataset)
    _require_same_recordings(run, dataset, earlier_datasets)
    sources = Sources(run, dataset, options)
    camera = dataset.external_camera(run.config.data.camera or sources.camera)
    dataset = check_dataset(dataset)
    given = sources.given(dataset, camera)
    check_room(given, run.config)
    tracker = run.config.annotate.tracker
    tracker = str(Path(tracker).expanduser().resolve(strict=True)) if is_original(tracker) else pin_revision(tracker)
    run = run.with_settings({"data.camera": camera, "annotate.tracker": tracker})
    for note in (*dataset.problems, *motion_problems(dataset, run.config.data.pause_s)):
        say(f"Note: {note}.")
    for why in dataset.faults.values():
        say(f"Left out: {why}.")

    with distributed_context(run) as distributed:
        jobs = Jobs(run.folder, distributed)
        prompts = complete_prompts(jobs, dataset, run.config, given, sources.phrases, sources.detects)
        dataset, review = dataset.with_faults(jobs.faults), Review.load(run.folder)
        selection = select(
            dataset, prompts, run.config, sources.earlier.selection if sources.earlier else MaskedEpisodes()
        )
        plans = make_plans(dataset, prompts, review, selection)
        is_boxed = any(plan.length for plan in plans.values())
        if not is_boxed and sources.detects:
            raise ObjDreamError(
                "no object was found in any episode: lower annotate.detector_threshold, or give --boxes or --draw"
            )
        if distributed.is_main:
            Quality.load(run.folder).model_copy(update={"finished": False}).save(run.folder)
            sources.store(dataset, camera, prompts, selection)
            run.save()
        distributed.barrier()
        frames = propagate(jobs, plans, camera, run.config)
        scores = _score(jobs, plans, camera)
        dataset = dataset.with_faults(jobs.faults)
        if distributed.is_main:
            _finish(run, dataset, scores)
    status = AnnotationStatus(run.folder)
    flagged = sum(len(status.flagged(episode.index)) for episode in dataset)
    if not is_boxed:
        say(f"Draw each object's box in a few episodes with `objdream review --run {run.folder}`, then annotate again.")
    elif flagged:
        say(f"Training will ignore {flagged} doubtful tracks. Look at them with `objdream review --run {run.folder}`.")
    return {
        "run": run.folder,
        "preset": run.config.preset,
        "camera": camera,
        "episodes": len(dataset),
        "episodes_left_out": list(dataset.faults.values()),
        "frames_tracked": frames,
        "phrases": sorted({prompt.phrase for each in prompts.values() for prompt in each}),
        "tracks_without_a_box": sum(not chain[0].box for plan in plans.values() for chain in plan.prompts),
        "tracks_flagged": flagged,
        "seconds": time.monotonic() - started,
    }


def _require_same_recordings(run: Run, dataset: Dataset, earlier: Sequence[Path]) -> None:
    """A dataset may move or be copied. Another in its place would cost the run all its annotations."""
    changed = {number for number, path in enumerate(earlier) if run.datasets[number : number + 1] != [path]}
    episodes = {episode.index: episode for episode in dataset}
    found: dict[int, list[bool]] = {number: [] for number in changed}
    for index, path in Annotations(run.folder).paths.items():
        if (number := min(index // DATASET_STRIDE, len(earlier) - 1)) in changed:
            header = read_header(path)
            episode = episodes.get(index)
            camera = header.info["camera"]
            with suppress(ObjDreamError):  # an episode that cannot be read says nothing either way
                found[number].append(bool(episode and episode.fingerprint(camera) == header.parents["episode"]))
    for number, is_same in found.items():
        # While the earlier dataset is still there, only a whole copy takes its place.
        enough = all if earlier[number].exists() else any
        if number >= len(run.datasets) or (is_same and not enough(is_same)):
            raise ObjDreamError(
                f"{run.folder} belongs to {' '.join(map(str, earlier))}, of which this is no copy: "
                "name that first to add more, or use a new --run folder"
            )


def _score(jobs: Jobs, plans: dict[Episode, TrackingPlan], camera: str) -> dict[int, list[TrackQuality]]:
    paths = {each: annotation_path(jobs.folder, each.index) for each in plans if each.index not in jobs.faults}

    def measure(_: None, episode: Episode) -> list[dict[str, Any]]:
        starts = [[each.frame for each in chain if each.box] for chain in plans[episode].prompts]
        return [each.model_dump() for each in assess(Annotation.load(paths[episode]), episode.stream(camera), starts)]

    keys = {episode: read_header(path).model_dump(include={"hash", "parents"}) for episode, path in paths.items()}
    found = jobs.remembered("Scoring tracks", keys, None, measure, SCORING_THREADS)
    return score_tracks({index: [Assessment(**each) for each in tracks] for index, tracks in found.items()})


def _finish(run: Run, dataset: Dataset, scores: dict[int, list[TrackQuality]]) -> None:
    for index, path in Annotations(run.folder).paths.items():
        if index not in scores and not dataset.may_hold(index):
            path.unlink()  # its episode has left the dataset
    faults = {index: why for index, why in dataset.faults.items() if isinstance(index, int)}
    Quality(episodes=scores, faults=faults).save(run.folder)
