"""Finding the episodes that cannot be trained on, before long work starts."""

from concurrent.futures import ThreadPoolExecutor

from objdream.core.data.dataset import Dataset, Episode
from objdream.core.errors import ObjDreamError
from objdream.core.progress import progress

ASPECT_TOLERANCE = 0.03


def has_proportions(size: tuple[int, ...], of: tuple[int, ...]) -> bool:
    return abs(size[1] * of[0] / (size[0] * of[1]) - 1) <= ASPECT_TOLERANCE


def checked(dataset: Dataset) -> Dataset:
    """With every episode that cannot be trained on moved to `faults`. It opens every video."""

    def fault(episode: Episode) -> str | None:
        try:
            for camera, source in episode.sources.items():
                source.check()
                episode.image_size(camera)
        except ObjDreamError as error:
            return str(error)
        if not episode.instruction.strip():
            return f"episode {episode.index} has a blank instruction: give one with --set data.instruction=TEXT"
        return None

    faults = {}
    with ThreadPoolExecutor() as pool, progress("Checking videos", len(dataset)) as advance:
        for episode, why in zip(dataset, pool.map(fault, dataset), strict=True):
            if why:
                faults[episode.index] = why
            advance()
    dataset = dataset.with_faults(faults)
    for camera in dataset.cameras:
        first = dataset[0].image_size(camera)
        if odd := next((each for each in dataset if not has_proportions(each.image_size(camera), first)), None):
            found = "is {1} x {0}, and the first episode's is {3} x {2}".format(*odd.image_size(camera), *first)
            raise ObjDreamError(f"{odd.sources[camera].path} {found}: one camera must keep its proportions")
    return dataset
