"""What is odd in a dataset's actions and states, and what training does about it."""

import numpy as np

from objdream.core.data.dataset import Dataset
from objdream.core.data.rows import all_rows, glitches, idle_frames, stored_rows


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
