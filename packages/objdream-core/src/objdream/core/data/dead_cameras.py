"""Finds the episodes in which a camera was black or frozen while the robot moved."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from PIL import Image

from objdream.core.data.dataset import Episode

SAMPLES = 7
FIRST_SAMPLE = 0.05  # Sampling starts at this fraction of the episode, because the first frames are often black.
THUMBNAIL = (32, 24)
BLACK_LEVEL = 16
CODEC_NOISE = 8  # Thumbnails of one repeated picture differ by up to this many levels after video encoding.
# A state dimension has moved clearly, or slightly, if it travels these fractions of its range in the dataset.
MOVED = 0.2
MOVED_SLIGHTLY = 0.02
SMALLEST_RANGE = 1e-3
# At least this fraction of the episode's moving dimensions must move, because a movement of the fingers alone can be
# too small to see.
MIN_MOVED_FRACTION = 0.25
# A freeze must last this many intervals between samples. A camera on an arm is often still for longer.
SHORTEST_FREEZE = 2
SHORTEST_FREEZE_ON_ARM = 3
_ON_AN_ARM = re.compile(r"wrist|hand|gripper|left|right|arm|image2", re.IGNORECASE)


@dataclass(frozen=True)
class CameraActivity:
    """A record of whether one camera was black or still in each interval between an episode's sampled frames."""

    is_black: np.ndarray  # bool [SAMPLES - 1]
    is_still: np.ndarray  # bool [SAMPLES - 1]


def sampled_rows(episode: Episode) -> list[int]:
    """Returns the evenly spaced rows of an episode whose frames are compared."""
    return np.ceil(np.linspace(FIRST_SAMPLE, 1, SAMPLES) * (len(episode) - 1)).astype(int).tolist()


def measure_activity(episode: Episode, camera: str) -> CameraActivity | None:
    """Returns whether a camera was black or still between each consecutive pair of an episode's `sampled_rows`.

    Returns None if the episode is too short to give `SAMPLES` distinct rows.
    """
    rows = sampled_rows(episode)
    if len(set(rows)) < SAMPLES:
        return None
    frames = episode.sample(camera, rows)
    thumbnails = np.array([Image.fromarray(frame).resize(THUMBNAIL, Image.Resampling.BOX) for frame in frames], int)
    is_dark = thumbnails.max((1, 2, 3)) <= BLACK_LEVEL
    is_black = is_dark[1:] & is_dark[:-1]
    is_unchanged = np.abs(np.diff(thumbnails, axis=0)).max((1, 2, 3)) <= CODEC_NOISE
    return CameraActivity(is_black, is_black | is_unchanged)


def find_dead_episodes(
    camera: str, activities: dict[Episode, CameraActivity], is_external: bool
) -> tuple[dict[int, str], str | None]:
    """Returns the reason to leave out each episode in which the camera is black or frozen, and a warning or None.

    The reasons are keyed by episode index. If the camera never changes in any episode, none is left out, and the
    warning says so provided that the robot moves.

    A still picture is a fault only if comparable episodes show a change at the same stage. The robot may be working out
    of view, and a camera on an idle arm sees nothing move.
    """
    if not activities:
        return {}, None
    episodes = list(activities)
    still = np.array([activities[episode].is_still for episode in episodes])
    lowest, highest = _extremes(episodes)
    if still.all():
        symptom = "black" if all(activity.is_black.all() for activity in activities.values()) else "a still picture"
        has_moved = (highest > lowest).any()
        return {}, f"camera {camera} is {symptom} in every episode, though the robot moves" if has_moved else None
    is_on_an_arm = not is_external and bool(_ON_AN_ARM.search(camera))
    shortest_freeze = SHORTEST_FREEZE_ON_ARM if is_on_an_arm else SHORTEST_FREEZE
    faults = {}
    for position, episode in enumerate(episodes):
        moving = (highest[position].max(0) - lowest[position].min(0) > MOVED).sum()
        for stretch, symptom in _stretches(activities[episode], shortest_freeze):
            travel = highest[:, stretch].max(1) - lowest[:, stretch].min(1)
            threshold = MOVED_SLIGHTLY if symptom == "black" else MOVED
            if (travel[position] > threshold).sum() < max(1, MIN_MOVED_FRACTION * moving):
                continue
            if is_on_an_arm and symptom == "frozen":
                # Compare only with episodes that move no joint which is at rest in this episode.
                moves_other_joints = ((travel > MOVED) & (travel[position] < MOVED_SLIGHTLY)).any(1)
                comparable = ~moves_other_joints & (travel > MOVED).any(1)
            else:
                comparable = ~still.all(1)
            comparable[position] = False
            changes = (~still[comparable, stretch]).mean(1) >= 0.5
            is_usual = changes.mean() < 0.5 if len(changes) else symptom == "frozen"
            if is_usual:
                continue
            rows = sampled_rows(episode)
            faults[episode.index] = (
                f"{episode.sources[camera].path}: camera {camera} is {symptom} in episode {episode.index}, at least "
                f"from row {rows[stretch.start]} to {rows[stretch.stop]}, while the robot moves: record the episode "
                "again, or leave the camera out of data.cameras"
            )
            break
    return faults, None


def _extremes(episodes: Sequence[Episode]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lowest and highest state [E, SAMPLES - 1, S] of each interval, as fractions of the whole range."""
    pieces = [
        [episode.states[start : end + 1] for start, end in pairwise(sampled_rows(episode))] for episode in episodes
    ]
    lowest = np.array([[piece.min(0) for piece in intervals] for intervals in pieces])
    highest = np.array([[piece.max(0) for piece in intervals] for intervals in pieces])
    whole = highest.max((0, 1)) - lowest.min((0, 1))
    whole[whole < SMALLEST_RANGE] = np.inf
    return lowest / whole, highest / whole


def _stretches(activity: CameraActivity, shortest_freeze: int) -> Iterator[tuple[slice, str]]:
    """Yields each run of intervals in which the camera is "black" or "frozen", with that word.

    A freeze counts only if it lasts at least `shortest_freeze` intervals.
    """
    for symptom, flags, shortest in (("black", activity.is_black, 1), ("frozen", activity.is_still, shortest_freeze)):
        edges = np.flatnonzero(np.diff(np.concatenate([[0], flags, [0]]))).reshape(-1, 2)
        yield from ((slice(start, stop), symptom) for start, stop in edges.tolist() if stop - start >= shortest)
