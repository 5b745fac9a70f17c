"""Joins a new action chunk to the committed actions, which the robot goes on executing while the policy computes.

A chunk is a path, planned from where the robot was when the images were taken. The robot joins that path at the point
nearest to where the committed actions end. A robot that is late therefore skips no grasp, and one that has made a
mistake turns back. Axes: H action horizon, A action width.
"""

import numpy as np

from objdream.core.data.motion import Motion

# These are in units of the largest step that the demonstrations have.
LATENESS_COST = 0.1  # for each step by which the joining point is earlier or later than planned
SKIPPING_COST = 2.0  # for each step that is skipped, if its gripper command is not among the committed ones
GRIPPER_WEIGHT = 2.0  # of a gripper's dimension in the distance to the path
REACHED_DISTANCE = 1.3  # a waypoint this near counts as reached in one step
ON_PATH_DISTANCE = 0.25  # a robot this near to the path may open or close its gripper


def splice(chunk: np.ndarray, committed: np.ndarray, motion: Motion, unit: np.ndarray) -> np.ndarray:
    """Returns a chunk [H, A] that runs the `committed` actions [k, A], and then joins and follows `chunk` [H, A].

    `unit` [A] is the largest step that each dimension is allowed to take.
    """
    horizon = len(chunk)
    is_delta = motion.is_movement
    is_gripper = np.array(motion.kinds) == "gripper"
    unit = np.where(unit > 0, unit, np.inf)
    path = motion.path(chunk)
    position = motion.path(committed)[-1]
    goal = _first_waypoint(path, position, committed, unit, is_gripper)

    actions = list(committed)
    while len(actions) < horizon:
        goal = min(goal, horizon - 1)
        step = path[goal] - position
        distance = np.abs(step / unit)[~is_gripper].max(initial=0)
        step[~is_gripper] /= max(1, distance)
        if distance <= REACHED_DISTANCE:
            goal += 1
        elif goal:
            step[is_gripper] = (path[goal - 1] - position)[is_gripper]
        position = position + step
        actions.append(np.where(is_delta, step, position))
    return np.array(actions)


def _first_waypoint(
    path: np.ndarray, position: np.ndarray, committed: np.ndarray, unit: np.ndarray, is_gripper: np.ndarray
) -> int:
    """Returns the index of the point on `path` [H, A] that the robot heads for from `position` [A]."""
    count = len(committed)
    gaps = (path[: len(path) - count] - position) / unit * np.where(is_gripper, GRIPPER_WEIGHT, 1)
    lateness = np.abs(np.arange(len(gaps)) - (count - 1))
    # A path that opens the gripper to try again ends near where a failed grasp does, and must not be joined there.
    differs = np.abs(path[: len(gaps), None] - committed) > unit / 2
    skipped = differs[..., is_gripper].any(2).all(1).cumsum()
    nearest = int(np.argmin(np.linalg.norm(gaps, axis=1) + LATENESS_COST * lateness + SKIPPING_COST * skipped))
    # A gripper acts only once the robot is on the path, so a small error is corrected before a grasp and not during it.
    gripper_acts = (np.abs(path[nearest + 1] - path[nearest]) > unit / 2)[is_gripper].any()
    is_reached = np.abs(gaps[nearest]).max() < (ON_PATH_DISTANCE if gripper_acts else 1)
    return nearest + 1 if is_reached else nearest
