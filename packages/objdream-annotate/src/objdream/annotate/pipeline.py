"""Annotates a run's dataset: finds prompts, tracks masks, and scores the tracks. Unchanged work is not repeated."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from objdream.annotate.grounding import complete_prompts, require_enough_slots
from objdream.annotate.jobs import Jobs
from objdream.annotate.original_sam2 import is_original
from objdream.annotate.prompts import MaskedEpisodes
from objdream.annotate.propagation import TrackingPlan, make_plans, propagate, select_episodes
from objdream.annotate.quality import Assessment, assess, score_tracks
from objdream.annotate.sources import SourceOptions, Sources
from objdream.core.data.checks import check_dataset
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.joining import DATASET_STRIDE
from objdream.core.data.motion_problems import motion_problems
from objdream.core.errors import ErrorCode, ObjDreamError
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
    """Annotates the run's dataset, and returns the summary that `objdream annotate` prints.

    `earlier_datasets` holds the dataset paths that the run had before this command gave it new ones. The run's
    settings, prompts, masks and scores are written to the run folder.
    """
    started = time.monotonic()
    dataset = run.open_dataset()
    if dataset.doubts:
        raise ObjDreamError(dataset.doubts[0], ErrorCode.INVALID_DATASET)
    upgrade(run, dataset)
    _require_same_recordings(run, dataset, earlier_datasets)
    sources = Sources(run, dataset, options)
    camera = dataset.external_camera(run.config.data.camera or sources.camera)
    dataset = check_dataset(dataset)
    given = sources.given(dataset, camera)
    require_enough_slots(given, run.config)
    run = run.with_settings({"data.camera": camera, "annotate.tracker": _pin_tracker(run.config.annotate.tracker)})
    for note in (*dataset.problems, *motion_problems(dataset, run.config.data.pause_s)):
        say(f"Note: {note}.")
    for reason in dataset.faults.values():
        say(f"Left out: {reason}.")

    with distributed_context(run) as distributed:
        jobs = Jobs(run.folder, distributed)
        prompts = complete_prompts(jobs, dataset, run.config, given, sources.phrases, sources.detects)
        dataset = dataset.with_faults(jobs.faults)
        review = Review.load(run.folder)
        earlier_selection = sources.earlier.selection if sources.earlier else MaskedEpisodes()
        selection = select_episodes(dataset, prompts, run.config, earlier_selection)
        plans = make_plans(dataset, prompts, review, selection)
        has_boxes = any(plan.length for plan in plans.values())
        if not has_boxes and sources.detects:
            raise ObjDreamError(
                "the detector found no object in any episode: "
                "lower the setting annotate.detector_threshold, or add --boxes FILE or --draw",
                ErrorCode.NOT_FOUND,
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
            _save_scores(run, dataset, scores)
    status = AnnotationStatus(run.folder)
    flagged = sum(len(status.flagged(episode.index)) for episode in dataset)
    if not has_boxes:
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
        "phrases": sorted({prompt.phrase for episode_prompts in prompts.values() for prompt in episode_prompts}),
        "tracks_without_a_box": sum(not chain[0].box for plan in plans.values() for chain in plan.prompts),
        "tracks_flagged": flagged,
        "seconds": time.monotonic() - started,
    }


def _pin_tracker(source: str) -> str:
    """Returns a name that keeps meaning the same tracker weights: an absolute path, or a pinned revision."""
    return str(Path(source).expanduser().resolve(strict=True)) if is_original(source) else pin_revision(source)


def _require_same_recordings(run: Run, dataset: Dataset, earlier: Sequence[Path]) -> None:
    """Raises an error if a dataset path has changed and the new path holds different recordings.

    A dataset may be moved or copied. A different dataset in its place would invalidate all the run's annotations. While
    the earlier path still exists, every annotated episode must match the new data. Otherwise one match is enough.
    Leaving out an earlier dataset is also an error.
    """
    changed = {number for number, path in enumerate(earlier) if run.datasets[number : number + 1] != [path]}
    episodes = {episode.index: episode for episode in dataset}
    matches: dict[int, list[bool]] = {number: [] for number in changed}
    for index, path in Annotations(run.folder).paths.items():
        number = min(index // DATASET_STRIDE, len(earlier) - 1)
        if number in changed:
            header = read_header(path)
            episode = episodes.get(index)
            camera = header.info["camera"]
            with suppress(ObjDreamError):  # An unreadable episode is neither a match nor a mismatch.
                matches[number].append(bool(episode and episode.fingerprint(camera) == header.parents["episode"]))
    for number, episode_matches in matches.items():
        # While the earlier dataset still exists, only a complete copy may replace it.
        enough = all if earlier[number].exists() else any
        if number >= len(run.datasets) or (episode_matches and not enough(episode_matches)):
            raise ObjDreamError(
                f"the run {run.folder} was annotated from {' '.join(map(str, earlier))}, and the data that you named "
                "is no copy of that data: list a new dataset after the earlier ones, or use a new --run folder",
                ErrorCode.INVALID_DATASET,
            )


def _score(jobs: Jobs, plans: dict[Episode, TrackingPlan], camera: str) -> dict[int, list[TrackQuality]]:
    """Returns the quality of every track, by episode index."""
    paths = {
        episode: annotation_path(jobs.folder, episode.index) for episode in plans if episode.index not in jobs.faults
    }

    def measure(_: None, episode: Episode) -> list[dict[str, Any]]:
        box_frames = [[prompt.frame for prompt in chain if prompt.box] for chain in plans[episode].prompts]
        assessments = assess(Annotation.load(paths[episode]), episode.stream(camera), box_frames)
        return [assessment.model_dump() for assessment in assessments]

    keys = {episode: read_header(path).model_dump(include={"hash", "parents"}) for episode, path in paths.items()}
    found = jobs.run_cached("Scoring tracks", keys, None, measure, SCORING_THREADS)
    return score_tracks({index: [Assessment(**fields) for fields in tracks] for index, tracks in found.items()})


def _save_scores(run: Run, dataset: Dataset, scores: dict[int, list[TrackQuality]]) -> None:
    """Deletes the annotations of episodes that have left the dataset, and saves the quality scores."""
    for index, path in Annotations(run.folder).paths.items():
        if index not in scores and not dataset.may_contain(index):
            path.unlink()
    faults = {index: reason for index, reason in dataset.faults.items() if isinstance(index, int)}
    Quality(episodes=scores, faults=faults).save(run.folder)
