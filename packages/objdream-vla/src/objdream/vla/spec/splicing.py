"""Joining a new chunk to the actions that a robot is already committed to.

A chunk is a path, planned from where the robot was when the cameras looked. The robot joins that path at the point
nearest to where its committed actions leave it. So it skips no grasp when it is late, and turns back from a mistake.
"""

import numpy as np

from objdream.core.data.motion import Motion

# These are in units of the largest step that the demonstrations have.
LATENESS_COST = 0.1  # for each step by which the joint is moved from its place in time
SKIPPING_COST = 2.0  # for each step that is passed over, if its gripper command is not among the committed ones
GRIPPER_WEIGHT = 2.0
NEARLY_THERE = 1.3
ON_THE_PATH = 0.25


def splice(chunk: np.ndarray, committed: np.ndarray, motion: Motion, unit: np.ndarray) -> np.ndarray:
    """Returns [H, A]: the `committed` actions [k, A], and then the rest of `chunk` [H, A].

    `unit` [A] is the largest step that each dimension may take.
    """
    horizon = len(chunk)
    count = len(committed)
    is_delta = motion.is_movement
    is_gripper = np.array(motion.kinds) == "gripper"
    unit = np.where(unit > 0, unit, np.inf)
    path = motion.path(chunk)
    place = motion.path(committed)[-1]

    gaps = (path[: horizon - count] - place) / unit * np.where(is_gripper, GRIPPER_WEIGHT, 1)
    lateness = np.abs(np.arange(len(gaps)) - (count - 1))
    # A path that opens the gripper to try again ends near where a failed grasp does, and must not be joined there.
    differs = np.abs(path[: len(gaps), None] - committed) > unit / 2
    skipped = differs[..., is_gripper].any(2).all(1).cumsum()
    goal = int(np.argmin(np.linalg.norm(gaps, axis=1) + LATENESS_COST * lateness + SKIPPING_COST * skipped))
    # A gripper acts only once the robot is on the path, so a small error is corrected before a grasp and not during it.
    gripper_acts = (np.abs(path[goal + 1] - path[goal]) > unit / 2)[is_gripper].any()
    goal += bool(np.abs(gaps[goal]).max() < (ON_THE_PATH if gripper_acts else 1))

    actions = list(committed)
    while len(actions) < horizon:
        goal = min(goal, horizon - 1)
        step = path[goal] - place
        distance = np.abs(step / unit)[~is_gripper].max(initial=0)
        step[~is_gripper] /= max(1, distance)
        if distance <= NEARLY_THERE:
            goal += 1
        elif goal:
            step[is_gripper] = (path[goal - 1] - place)[is_gripper]
        place = place + step
        actions.append(np.where(is_delta, step, place))
    return np.array(actions)
