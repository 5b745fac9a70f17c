"""Finds the episodes that cannot be trained on, before any long work starts."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from objdream.core.data.dataset import Dataset, Episode, camera_has_name, used_cameras
from objdream.core.data.dead_cameras import CameraActivity, find_dead_episodes, measure_activity
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.utils.progress import progress

ASPECT_TOLERANCE = 0.03  # Aspect ratios that differ by at most this fraction count as equal.


def has_proportions(size: tuple[int, ...], reference: tuple[int, ...]) -> bool:
    """Returns whether two image sizes, each starting with height and width, have the same aspect ratio."""
    return abs(size[1] * reference[0] / (size[0] * reference[1]) - 1) <= ASPECT_TOLERANCE


def check_dataset(dataset: Dataset, pictures: bool = True) -> Dataset:
    """Returns the dataset with every episode that cannot be trained on moved to `faults`.

    Every video is opened and its first frame is decoded. With `pictures`, a few more frames of each used camera are
    decoded, to find black and frozen cameras. An unused camera that has a fault is dropped. An error is raised if no
    episode remains, or if a used camera's aspect ratio differs between episodes.
    """
    used = used_cameras(dataset.cameras, dataset.settings, dataset.external)
    activities: dict[str, dict[Episode, CameraActivity]] = {camera: {} for camera in used}

    def camera_faults(episode: Episode) -> dict[str, str]:
        by_camera = {}
        for camera, source in episode.sources.items():
            try:
                source.check()
                episode.image_size(camera)
                if pictures and camera in used and (activity := measure_activity(episode, camera)):
                    activities[camera][episode] = activity
            except ObjDreamError as error:
                by_camera[camera] = str(error)
        return by_camera

    faults: dict[int, str] = {}
    unusable: dict[str, str] = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress("Checking videos", len(dataset)) as advance:
        for episode, by_camera in zip(dataset, pool.map(camera_faults, dataset), strict=True):
            used_faults = [by_camera[camera] for camera in used if camera in by_camera]
            reason = used_faults[0] if used_faults else _instruction_fault(episode)
            if reason:
                faults[episode.index] = reason
            else:
                unusable = by_camera | unusable
            advance()
    dataset = dataset.with_faults(faults)
    for camera in used:
        dataset = _without_dead(dataset, camera, activities[camera])
    for camera in dataset.cameras:
        if reason := unusable.get(camera) or _proportions_fault(dataset, camera):
            if camera in used:
                raise ObjDreamError(reason, ErrorCode.INVALID_DATASET)
            dataset = dataset.without_camera(camera, reason)
    return dataset


def _instruction_fault(episode: Episode) -> str | None:
    if episode.instruction.strip():
        return None
    return f"episode {episode.index} has a blank instruction: give one with --set data.instruction=TEXT"


def _without_dead(dataset: Dataset, camera: str, activities: dict[Episode, CameraActivity]) -> Dataset:
    """Returns the dataset without the episodes in which `camera` is black or frozen.

    If the camera never changes in any episode, all are kept, and a warning is added provided that the robot moves.
    """
    is_external = camera_has_name(camera, dataset.settings.camera or dataset.external)
    remaining = {episode: activities[episode] for episode in dataset if episode in activities}
    faults, problem = find_dead_episodes(camera, remaining, is_external)
    if problem and problem not in dataset.problems:
        dataset = replace(dataset, problems=[*dataset.problems, problem])
    return dataset.with_faults(faults)


def _proportions_fault(dataset: Dataset, camera: str) -> str | None:
    """Returns a message if the camera's aspect ratio differs between episodes."""
    first = dataset[0].image_size(camera)
    mismatched = next((episode for episode in dataset if not has_proportions(episode.image_size(camera), first)), None)
    if mismatched is None:
        return None
    sizes = "is {1} x {0}, and the first episode's is {3} x {2}".format(*mismatched.image_size(camera), *first)
    return f"{mismatched.sources[camera].path} {sizes}: a camera must keep its proportions in all episodes"
