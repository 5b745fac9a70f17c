"""Describes the problems in a dataset's actions and states, for `objdream inspect` and for training's log."""

import numpy as np

from objdream.core.data.dataset import Dataset
from objdream.core.data.motion import Motion
from objdream.core.data.pauses import idle_frames
from objdream.core.data.rows import find_glitches


def motion_problems(dataset: Dataset, pause_s: float) -> list[str]:
    """Returns warnings about a dataset's actions and states. Each also says what the consequence is.

    `pause_s` is the length in seconds above which training skips a pause.
    """
    motion = Motion.measure(dataset)
    return [*_idle_problems(dataset, pause_s), *_dimension_problems(dataset, motion)]


def _idle_problems(dataset: Dataset, pause_s: float) -> list[str]:
    still = []
    waits = {}
    paused = []
    for episode, is_idle in zip(dataset, idle_frames(dataset, pause_s), strict=True):
        leading_idle = int(np.append(is_idle, False).argmin())
        if leading_idle == len(episode):
            still.append(episode.index)
        elif leading_idle:
            waits[episode.index] = leading_idle
        if is_idle[leading_idle:].any():
            paused.append(episode.index)

    problems = []
    if still:
        problems.append(f"the robot never moves in {len(still)} episodes, such as {still[0]}, which are not trained on")
    if waits:
        longest = max(waits, key=waits.__getitem__)
        problems.append(
            f"{len(waits)} of {len(dataset)} episodes start with idle frames, {waits[longest]} in episode {longest}, "
            "which are not trained on"
        )
    if paused:
        problems.append(
            f"{len(paused)} episodes, such as {paused[0]}, stand still for over {pause_s:g} s in the middle, which "
            "training skips: raise data.pause_s if the task needs that wait"
        )
    return problems


def _dimension_problems(dataset: Dataset, motion: Motion) -> list[str]:
    problems = []
    if motion.copies:
        problems.append(f"action dimensions {motion.copies} merely copy the state, and are learnt from the next row")
    if unknown := [motion.actions.label(index) for index, kind in enumerate(motion.kinds) if kind == "unknown"]:
        problems.append(
            f"the kind of action dimension {', '.join(unknown)} does not show in the recordings, so no driver will run "
            "the policy: give each kind in data.dimensions, or list the deltas in data.deltas"
        )
    rows = motion.unwrapped_rows(dataset)
    for name, values in ("action", rows.actions), ("state", rows.states):
        if constant := np.flatnonzero(np.ptp(values, axis=0) == 0).tolist():
            problems.append(f"{name} dimensions {constant} are constant, and are held at their value")
        if glitchy := np.flatnonzero(find_glitches(values).any(0)).tolist():
            problems.append(f"{name} dimensions {glitchy} have a few outliers, which training clips to the usual range")
    return problems
