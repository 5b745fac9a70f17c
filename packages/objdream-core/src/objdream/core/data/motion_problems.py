"""What is odd in a dataset's actions and states, and what training does about it."""

import numpy as np

from objdream.core.data.dataset import Dataset
from objdream.core.data.motion import Motion
from objdream.core.data.pauses import idle_frames
from objdream.core.data.rows import glitches


def motion_problems(dataset: Dataset, pause_s: float) -> list[str]:
    motion = Motion.measure(dataset)
    problems = []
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
    if motion.copies:
        problems.append(f"action dimensions {motion.copies} merely copy the state, and are learnt from the next row")
    if unknown := [motion.actions.label(at) for at, kind in enumerate(motion.kinds) if kind == "unknown"]:
        problems.append(
            f"the kind of action dimension {', '.join(unknown)} does not show in the recordings, so no driver will run "
            "the policy: give each in data.dimensions, or list the movements in data.deltas"
        )
    rows = motion.unwrapped_rows(dataset)
    for name, values in ("action", rows.actions), ("state", rows.states):
        if (constant := np.flatnonzero(np.ptp(values, axis=0) == 0)).size:
            problems.append(f"{name} dimensions {constant.tolist()} are constant, and are held at their value")
        if (wild := np.flatnonzero(glitches(values).any(0))).size:
            problems.append(f"{name} dimensions {wild.tolist()} have a few outliers, which training cuts to size")
    return problems
