"""Annotates a run's dataset: finds prompts, tracks masks, and scores the tracks. Unchanged work is not repeated."""

import functools
import shlex
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from objdream.annotate.activity import publishing_progress
from objdream.annotate.corrections import corrected
from objdream.annotate.found_boxes import Prompts, find_missing_boxes, with_found_boxes
from objdream.annotate.grounding import complete_prompts, require_enough_slots
from objdream.annotate.jobs import Jobs
from objdream.annotate.original_sam2 import is_original
from objdream.annotate.plans import TrackingPlan, make_plans, select_episodes
from objdream.annotate.prompts import MaskedEpisodes
from objdream.annotate.propagation import propagate
from objdream.annotate.scoring import score_run
from objdream.annotate.sources import SourceOptions, Sources
from objdream.core.config.schema import Config
from objdream.core.data.checks import check_dataset
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.joining import DATASET_STRIDE
from objdream.core.data.motion_problems import motion_problems
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.models.pretrained import pin_revision
from objdream.core.runtime.distributed import distributed_context
from objdream.core.storage.annotation_status import AnnotationStatus, Quality, Review
from objdream.core.storage.annotations import Annotations
from objdream.core.storage.artifacts import FORMAT_VERSION, read_header
from objdream.core.storage.run import Run
from objdream.core.storage.run_migration import upgrade
from objdream.core.utils.progress import say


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

    with distributed_context(run) as distributed, ExitStack() as stack:
        if distributed.is_main:
            stack.enter_context(publishing_progress(run.folder))
            _upgrade_review(run.folder)
        # The page may save a decision at any moment, and every process must work from the same decisions.
        status = distributed.gather(AnnotationStatus(run.folder))[0]
        jobs = Jobs(run.folder, distributed)
        given = sources.identified(complete_prompts(jobs, dataset, run.config, given, sources.phrases, sources.detects))
        prompts = corrected(given, status.review)
        require_enough_slots(prompts, run.config)
        found = {}
        if run.config.annotate.by_example:
            search = functools.partial(_search, jobs, dataset.with_faults(jobs.faults), camera, run.config)
            found = find_missing_boxes(search, prompts, sources.found_earlier(camera), status)
        prompts = with_found_boxes(prompts, found)
        dataset = dataset.with_faults(jobs.faults)
        earlier_selection = sources.earlier.selection if sources.earlier else MaskedEpisodes()
        selection = select_episodes(dataset, prompts, status.corrections, run.config, earlier_selection)
        plans = make_plans(dataset, prompts, status.corrections, selection)
        has_boxes = any(plan.length for plan in plans.values())
        if not has_boxes and sources.detects and not sources.has_detected(dataset, camera):
            raise ObjDreamError(
                "the detector found no object in any episode: "
                "lower the setting annotate.detector_threshold, or add --boxes FILE or --draw",
                ErrorCode.NOT_FOUND,
            )
        if distributed.is_main:
            status.quality.model_copy(update={"finished": False}).save(run.folder)
            sources.store(dataset, camera, given, found, selection)
            run.save()
        distributed.barrier()
        _say_limit(plans, run.config)
        frames = propagate(jobs, plans, camera, run.config)
        quality = score_run(jobs, plans, camera, status.review)
        dataset = dataset.with_faults(jobs.faults)
        if distributed.is_main:
            _save_scores(run, dataset, quality)
    status = AnnotationStatus(run.folder)
    flagged = sum(len(status.flagged(episode.index)) for episode in dataset)
    firsts = [chain[0] for plan in plans.values() for chain in plan.prompts]
    unboxed = sum(not any(chain[0].box for chain in plan.prompts) for plan in plans.values())
    review = f"`objdream review --run {shlex.quote(str(run.folder))}`"
    if not has_boxes:
        say(f"No object has a box yet. Draw each object's box in one episode with {review}.")
    elif unboxed:
        say(f"{unboxed} of {len(plans)} episodes have no boxes, so they train the actions only.")
    if has_boxes and flagged:
        say(f"Training will ignore {flagged} doubtful tracks. Look at them with {review}.")
    return {
        "run": run.folder,
        "preset": run.config.preset,
        "camera": camera,
        "episodes": len(dataset),
        "episodes_left_out": list(dataset.faults.values()),
        "frames_tracked": frames,
        "phrases": sorted({prompt.phrase for episode_prompts in prompts.values() for prompt in episode_prompts}),
        "tracks_found_by_example": sum(first.origin == "example" and bool(first.box) for first in firsts),
        "tracks_without_a_box": sum(not first.box for first in firsts),
        "tracks_flagged": flagged,
        "seconds": time.monotonic() - started,
    }


def _search(jobs: Jobs, dataset: Dataset, camera: str, config: Config, prompts: Prompts, exemplars: Prompts) -> Prompts:
    from objdream.annotate.by_example import find_by_example  # It imports torchvision, which takes seconds.

    return find_by_example(jobs, dataset, camera, config, prompts, exemplars)


def _say_limit(plans: dict[Episode, TrackingPlan], config: Config) -> None:
    """Says so if `annotate.tracked_frames` keeps some episodes from being tracked, because a preset may have set it."""
    whole = sum(plan.length == len(episode) for episode, plan in plans.items())
    with_boxes = sum(any(chain[0].box for chain in plan.prompts) for plan in plans.values())
    if whole < with_boxes and config.annotate.tracked_frames and not config.annotate.tracked_episodes:
        say(
            f"Only {whole} of {with_boxes} episodes are tracked to their end, to save time. "
            "To track them all, add --set annotate.tracked_frames=null."
        )


def _upgrade_review(folder: Path) -> None:
    """Rewrites an older `review.json`, whose boxes can be matched to objects only while the older scores exist."""
    with Review.locked(folder) as review:
        if review.format_version < FORMAT_VERSION:
            review.save(folder)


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


def _save_scores(run: Run, dataset: Dataset, quality: Quality) -> None:
    """Deletes the annotations of episodes that have left the dataset, and saves the quality scores."""
    for index, path in Annotations(run.folder).paths.items():
        if index not in quality.episodes and not dataset.may_contain(index):
            path.unlink()
    faults = {index: reason for index, reason in dataset.faults.items() if isinstance(index, int)}
    quality.model_copy(update={"faults": faults}).save(run.folder)
