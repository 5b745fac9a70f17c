"""Annotating a run's dataset: prompts, then masks, then their quality. Only what has changed is done again."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from objdream.annotate.grounding import check_room, complete_prompts
from objdream.annotate.jobs import Jobs
from objdream.annotate.original_sam2 import is_original
from objdream.annotate.prompts import BoxesFile, check_boxes, read_boxes
from objdream.annotate.propagation import Plan, make_plans, propagate
from objdream.annotate.quality import Assessment, assess, score_tracks
from objdream.core.annotations import Annotation, Annotations, annotation_path
from objdream.core.artifacts import read_header
from objdream.core.data.checks import checked
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.motion_problems import motion_problems
from objdream.core.errors import ObjDreamError
from objdream.core.files import digest, write_text
from objdream.core.nn.pretrained import pin
from objdream.core.nn.team import working_on
from objdream.core.progress import say
from objdream.core.run import Run
from objdream.core.verdicts import Quality, Review, TrackQuality, Verdicts

PROMPTS_FILE = "prompts.json"  # what the run was annotated from, itself a boxes file
SCORING_THREADS = 4


def annotate_run(
    run: Run, boxes_file: Path | None = None, phrases: Sequence[str] = (), draw: bool = False
) -> dict[str, Any]:
    started = time.monotonic()
    dataset = run.open_dataset()
    if dataset.doubts:
        raise ObjDreamError(dataset.doubts[0])
    boxes = read_boxes(boxes_file) if boxes_file else None
    earlier = read_boxes(path) if (path := run.folder / PROMPTS_FILE).exists() else None
    shift, named = run.config.data.action_shift, (each for each in dataset if each.instruction.strip())
    recordings = {each.index: digest(len(each) + shift, each.instruction) for each in named}
    if earlier:
        changed = {index for index, own in recordings.items() if earlier.recordings.get(index, own) != own}
        _refuse_renumbered(run, changed, is_users=not (boxes_file or phrases or earlier.detected_with))
        if not (boxes_file or phrases):
            boxes, phrases = _still_valid(earlier, changed, run, dataset), earlier.phrases
    camera = dataset.external_camera(run.config.data.camera or (boxes.camera if boxes else None))
    dataset = checked(dataset)
    given = check_boxes(boxes, boxes_file or run.folder / PROMPTS_FILE, dataset, camera) if boxes else {}
    check_room(given, run.config)
    tracker = run.config.annotate.tracker
    tracker = str(Path(tracker).expanduser().resolve(strict=True)) if is_original(tracker) else pin(tracker)
    run = run.with_settings({"data.camera": camera, "annotate.tracker": tracker})
    for note in (*dataset.problems, *motion_problems(dataset, run.config.data.pause_s)):
        say(f"Note: {note}.")
    for why in dataset.faults.values():
        say(f"Left out: {why}.")

    with working_on(run) as team:
        jobs = Jobs(run.folder, team)
        prompts = complete_prompts(jobs, dataset, run.config, given, phrases, detect=not (boxes_file or draw))
        dataset, review = dataset.with_faults(jobs.faults), Review.load(run.folder)
        plans = make_plans(dataset, prompts, review, run.config)
        is_boxed = any(plan.length for plan in plans.values())
        if not (is_boxed or draw):
            raise ObjDreamError(
                "no object was found in any episode: lower annotate.detector_threshold, or give --boxes or --draw"
            )
        if team.leads:
            from_user = boxes_file or draw or (boxes and not boxes.detected_with)
            # An episode that cannot be read today keeps its boxes for when it can.
            waiting = {
                index: own for index, own in (boxes.episodes if boxes else {}).items() if dataset.may_hold(index)
            }
            finding = None if from_user else _finding(run, dataset)
            kept = {"phrases": list(phrases), "recordings": (earlier.recordings if earlier else {}) | recordings}
            _begin(
                run, BoxesFile(camera=camera, episodes=waiting | prompts, detected_with=finding).model_copy(update=kept)
            )
        frames = propagate(jobs, plans, camera, run.config)
        scores = _score(jobs, plans, camera)
        dataset = dataset.with_faults(jobs.faults)
        if team.leads:
            _finish(run, dataset, scores)
    verdicts = Verdicts(run.folder)
    flagged = sum(len(verdicts.flagged(episode.index)) for episode in dataset)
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


def _finding(run: Run, dataset: Dataset) -> str:
    """A hash of the settings that find objects."""
    config, turned = run.config.annotate, dataset.conventions.picture_changes()
    camera = dataset.external_camera(run.config.data.camera)
    return digest(camera, config.parser, config.detector, config.detector_threshold, *turned)


def _refuse_renumbered(run: Run, changed: set[int], is_users: bool) -> None:
    """Deleting an episode can renumber the rest, and what a user said of one must not pass to another."""
    review = Review.load(run.folder)
    reviewed = changed & {*review.excluded, *(box.episode for box in review.boxes)}
    if reviewed or (changed and is_users):
        fix = f"take it out of {run.folder / Review.FILE}" if reviewed else "give --boxes or --phrases again"
        raise ObjDreamError(f"episode {min(reviewed or changed)} is not the recording that it was: {fix}")


def _still_valid(boxes: BoxesFile, changed: set[int], run: Run, dataset: Dataset) -> BoxesFile | None:
    """The last annotation's, for the episodes that remain. Detected ones lapse with their settings; a user's never."""
    if boxes.detected_with and boxes.detected_with != _finding(run, dataset):
        return None
    known = {episode.index for episode in dataset} - changed
    kept = {n: own for n, own in boxes.episodes.items() if n in known or (n not in changed and dataset.may_hold(n))}
    return boxes.model_copy(update={"episodes": kept})


def _begin(run: Run, prompts: BoxesFile) -> None:
    Quality.load(run.folder).model_copy(update={"finished": False}).save(run.folder)
    write_text(run.folder / PROMPTS_FILE, prompts.model_dump_json(indent=1))
    run.save()


def _score(jobs: Jobs, plans: dict[Episode, Plan], camera: str) -> dict[int, list[TrackQuality]]:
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
