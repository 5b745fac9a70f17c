"""Finding what is wrong with a dataset before long work starts: faults in its files, and what would freeze a robot."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.rows import all_rows, glitches, idle_frames, stored_rows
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


def motion_problems(dataset: Dataset, pause_s: float) -> list[str]:
    (actions, states), problems = all_rows(dataset), []
    skipped = idle_frames(dataset, pause_s)
    idle = [int(np.append(each, False).argmin()) for each in skipped]
    if still := [each.index for each, count in zip(dataset, idle, strict=True) if count == len(each)]:
        problems.append(f"the robot never moves in {len(still)} episodes, such as {still[0]}, which are not trained on")
    if waits := {each.index: n for each, n in zip(dataset, idle, strict=True) if 0 < n < len(each)}:
        longest = max(waits, key=waits.__getitem__)
        problems.append(
            f"{len(waits)} of {len(dataset)} episodes start with idle frames, {waits[longest]} in episode {longest}, "
            "which are not trained on"
        )
    if paused := [each.index for each, own, n in zip(dataset, skipped, idle, strict=True) if own[n:].any()]:
        problems.append(
            f"{len(paused)} episodes, such as {paused[0]}, stand still for over {pause_s:g} s in the middle, which "
            "training passes over: raise data.pause_s if the task needs that wait"
        )
    varied = np.ptp(actions, axis=0) > 0
    if varied.any() and (copied := _copied(actions, states)[varied]).mean() > 0.5:
        problems.append(
            f"{copied.sum()} action dimensions merely copy the state of their row, so a policy would learn to stand "
            "still: --set data.action_shift=1 takes each action from the next row"
        )
    for name, values in zip(("action", "state"), stored_rows(dataset), strict=True):
        if (constant := np.flatnonzero(np.ptp(values, axis=0) == 0)).size:
            problems.append(f"{name} dimensions {constant.tolist()} are constant, and are held at their value")
        if (wild := np.flatnonzero(glitches(values).any(0))).size:
            problems.append(f"{name} dimensions {wild.tolist()} have a few outliers, which training cuts to size")
    return problems


def _copied(actions: np.ndarray, states: np.ndarray) -> np.ndarray:
    """bool [A]: whether a state dimension is nearly always equal to it."""
    return np.array([(states == action[:, None]).mean(0).max() > 0.95 for action in actions.T])
