"""Finding the episodes that cannot be trained on, before long work starts."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from objdream.core.data.dataset import Dataset, Episode, is_named, used_cameras
from objdream.core.data.dead_cameras import Glimpse, dead_camera, glimpse
from objdream.core.errors import ObjDreamError
from objdream.core.utils.progress import progress

ASPECT_TOLERANCE = 0.03


def has_proportions(size: tuple[int, ...], of: tuple[int, ...]) -> bool:
    return abs(size[1] * of[0] / (size[0] * of[1]) - 1) <= ASPECT_TOLERANCE


def check_dataset(dataset: Dataset, pictures: bool = True) -> Dataset:
    """Moves every episode that cannot be trained on to `faults`, and drops an unused camera that has a fault.

    It opens every video. With `pictures` it also decodes a few frames of each, to find black and frozen cameras.
    """
    used = used_cameras(dataset.cameras, dataset.settings, dataset.external)
    glimpses: dict[str, dict[Episode, Glimpse]] = {camera: {} for camera in used}

    def camera_faults(episode: Episode) -> dict[str, str]:
        found = {}
        for camera, source in episode.sources.items():
            try:
                source.check()
                episode.image_size(camera)
                if pictures and camera in used and (seen := glimpse(episode, camera)):
                    glimpses[camera][episode] = seen
            except ObjDreamError as error:
                found[camera] = str(error)
        return found

    faults: dict[int, str] = {}
    unusable: dict[str, str] = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress("Checking videos", len(dataset)) as advance:
        for episode, found in zip(dataset, pool.map(camera_faults, dataset), strict=True):
            if why := next((found[camera] for camera in used if camera in found), _instruction_fault(episode)):
                faults[episode.index] = why
            else:
                unusable = found | unusable
            advance()
    dataset = dataset.with_faults(faults)
    for camera in used:
        dataset = _without_dead(dataset, camera, glimpses[camera])
    for camera in dataset.cameras:
        if why := unusable.get(camera) or _proportions_fault(dataset, camera):
            if camera in used:
                raise ObjDreamError(why)
            dataset = dataset.without_camera(camera, why)
    return dataset


def _instruction_fault(episode: Episode) -> str | None:
    if episode.instruction.strip():
        return None
    return f"episode {episode.index} has a blank instruction: give one with --set data.instruction=TEXT"


def _without_dead(dataset: Dataset, camera: str, glimpses: dict[Episode, Glimpse]) -> Dataset:
    is_external = is_named(camera, dataset.settings.camera or dataset.external)
    sound = {episode: glimpses[episode] for episode in dataset if episode in glimpses}
    faults, problem = dead_camera(camera, sound, is_external)
    if problem and problem not in dataset.problems:
        dataset = replace(dataset, problems=[*dataset.problems, problem])
    return dataset.with_faults(faults)


def _proportions_fault(dataset: Dataset, camera: str) -> str | None:
    first = dataset[0].image_size(camera)
    odd = next((episode for episode in dataset if not has_proportions(episode.image_size(camera), first)), None)
    if odd is None:
        return None
    found = "is {1} x {0}, and the first episode's is {3} x {2}".format(*odd.image_size(camera), *first)
    return f"{odd.sources[camera].path} {found}: one camera must keep its proportions"
