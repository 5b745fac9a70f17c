"""Annotating a run's dataset. Each episode is saved as it is done, and only what changed is done again."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from objdream.annotate.grounding import complete_prompts
from objdream.annotate.prompts import BoxesFile, Prompt, check_boxes, read_boxes
from objdream.annotate.tracker import Tracker
from objdream.core.annotations import Annotation, Annotations, annotation_path
from objdream.core.artifacts import read_header
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.errors import ObjDreamError
from objdream.core.files import atomic, digest
from objdream.core.nn.pretrained import pin
from objdream.core.phrases import slot_indices
from objdream.core.progress import progress, say
from objdream.core.run import Run

PROMPTS_FILE = "prompts.json"  # what the run was annotated from, itself a boxes file


def annotate_run(run: Run, boxes_file: Path | None = None, phrases: Sequence[str] = ()) -> dict[str, Any]:
    started = time.monotonic()
    dataset = run.open_dataset()
    for problem in dataset.problems:
        say(f"Note: {problem}.")
    source = boxes_file or run.folder / PROMPTS_FILE
    boxes = read_boxes(boxes_file) if boxes_file else None
    if not (boxes_file or phrases):
        boxes = _earlier_prompts(run, dataset)
    camera = dataset.external_camera(run.config.data.camera or (boxes.camera if boxes else None))
    given = check_boxes(boxes, source, dataset, camera) if boxes else {}
    dataset.check_videos()
    run = run.with_settings({"data.camera": camera, "annotate.tracker": pin(run.config.annotate.tracker)})

    prompts = complete_prompts(dataset, camera, run.config, given, phrases, detect=not boxes_file)
    for episode in dataset:
        try:
            slot_indices([prompt.as_phrase() for prompt in prompts[episode.index]], run.config.encoder.slots)
        except ObjDreamError as error:
            raise ObjDreamError(f"episode {episode.index}: {error}") from None
    if not any(prompt.box for each in prompts.values() for prompt in each):
        raise ObjDreamError("no object was found in any episode: lower annotate.detector_threshold, or give --boxes")

    from_user = boxes_file or (boxes and not boxes.detected_with)
    kept = BoxesFile(camera=camera, episodes=prompts, detected_with=None if from_user else _finding(run, dataset))
    with run.locked():
        run.save()
        with atomic(run.folder / PROMPTS_FILE) as partial:
            partial.write_text(kept.model_dump_json(indent=1), encoding="utf-8")
        frames = _propagate(run, dataset, camera, prompts)
    return {
        "run": run.folder,
        "preset": run.config.preset,
        "camera": camera,
        "episodes": len(dataset),
        "frames_tracked": frames,
        "phrases": sorted({prompt.phrase for each in prompts.values() for prompt in each}),
        "tracks_without_a_box": sum(not prompt.box for each in prompts.values() for prompt in each),
        "seconds": time.monotonic() - started,
    }


def _finding(run: Run, dataset: Dataset) -> str:
    """A hash of the settings that find objects."""
    config = run.config.annotate
    return digest(
        dataset.external_camera(run.config.data.camera), config.parser, config.detector, config.detector_threshold
    )


def _earlier_prompts(run: Run, dataset: Dataset) -> BoxesFile | None:
    """The last annotation's, for the episodes that remain. Detected ones lapse with their settings; a user's never."""
    if not (path := run.folder / PROMPTS_FILE).exists():
        return None
    boxes = read_boxes(path)
    if boxes.detected_with and boxes.detected_with != _finding(run, dataset):
        return None
    remaining = {each.index: boxes.episodes[each.index] for each in dataset if each.index in boxes.episodes}
    return boxes.model_copy(update={"episodes": remaining})


def _propagate(run: Run, dataset: Dataset, camera: str, prompts: dict[int, list[Prompt]]) -> int:
    """Returns the number of frames that went through the tracker."""
    config, size = run.config.annotate, dataset.image_size(camera)
    boxed = [episode.index for episode in dataset if any(prompt.box for prompt in prompts[episode.index])]
    spread = np.linspace(0, len(boxed) - 1, min(len(boxed), config.tracked_episodes or len(boxed)))
    tracked = {boxed[round(at)] for at in spread}

    pending = []
    for episode in dataset:
        own = prompts[episode.index]
        length = max((prompt.frame + 1 for prompt in own if prompt.box), default=0)
        length = len(episode) if episode.index in tracked else length
        recipe = [prompt.model_dump() for prompt in own], camera, length
        tracker_recipe = config.tracker, config.tracker_size, config.memory_frames, config.growth_penalty
        parents = {"episode": episode.fingerprint(camera), "prompts": digest(recipe, tracker_recipe)}
        if not _is_current(annotation_path(run.folder, episode.index), parents):
            pending.append((episode, length, parents))

    tracker = functools.cache(lambda: Tracker(run.config, size))
    total = sum(length for _, length, _ in pending)
    with progress("Tracking masks", total) as advance:
        for episode, length, parents in pending:
            own = prompts[episode.index]
            labelled = (np.arange(len(episode)) < length)[:, None] & np.array([bool(each.box) for each in own], bool)
            masks = _masks(tracker, episode, camera, own, length, advance)
            annotation = Annotation.from_masks([each.as_phrase() for each in own], camera, size, labelled, masks)
            annotation.save(annotation_path(run.folder, episode.index), run.config, parents)
    for index, path in Annotations(run.folder).paths.items():
        if index not in prompts:  # the episode has left the dataset
            path.unlink()
    return total


def _is_current(path: Path, parents: dict[str, str]) -> bool:
    return path.exists() and read_header(path).parents == parents


def _masks(
    tracker: Callable[[], Tracker],
    episode: Episode,
    camera: str,
    prompts: Sequence[Prompt],
    length: int,
    advance: Callable[[], None],
) -> Iterator[np.ndarray]:
    if length:
        for masks in tracker().track(episode.stream(camera), prompts, length):
            yield masks
            advance()
