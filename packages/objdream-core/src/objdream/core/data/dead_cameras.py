"""Finding the episodes in which a camera was black or frozen while the robot moved."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from PIL import Image

from objdream.core.data.dataset import Episode

SAMPLES = 7
FIRST_SAMPLE = 0.05  # of the episode: a camera's first frames are often black
THUMBNAIL = (32, 24)
BLACK_LEVEL = 16
CODEC_NOISE = 8  # the levels by which a thumbnail of one picture differs, when that is encoded again and again
MOVED, STIRRED = 0.2, 0.02  # of a state dimension's range in the dataset
SMALLEST_RANGE = 1e-3
FEWEST_MOVED = 0.25  # of the dimensions that move in the episode: fingers alone can be too small to see
_ON_AN_ARM = re.compile(r"wrist|hand|gripper|left|right|arm|image2", re.IGNORECASE)


@dataclass(frozen=True)
class Glimpse:
    """What a few frames of one camera show of an episode, for each interval between two of them."""

    is_black: np.ndarray  # bool [SAMPLES - 1]
    is_still: np.ndarray  # bool [SAMPLES - 1]


def sampled_rows(episode: Episode) -> list[int]:
    return np.ceil(np.linspace(FIRST_SAMPLE, 1, SAMPLES) * (len(episode) - 1)).astype(int).tolist()


def glimpse(episode: Episode, camera: str) -> Glimpse | None:
    """Returns None for an episode that is too short to judge."""
    rows = sampled_rows(episode)
    if len(set(rows)) < SAMPLES:
        return None
    frames = episode.sample(camera, rows)
    thumbnails = np.array([Image.fromarray(frame).resize(THUMBNAIL, Image.Resampling.BOX) for frame in frames], int)
    is_dark = thumbnails.max((1, 2, 3)) <= BLACK_LEVEL
    is_black = is_dark[1:] & is_dark[:-1]
    return Glimpse(is_black, is_black | (np.abs(np.diff(thumbnails, axis=0)).max((1, 2, 3)) <= CODEC_NOISE))


def dead_camera(camera: str, glimpses: dict[Episode, Glimpse], is_external: bool) -> tuple[dict[int, str], str | None]:
    """Returns why each episode is to be left out, and a problem if the camera never shows a change at all.

    A still picture is a fault only where the same part of comparable episodes shows a change. The robot may work out
    of view, and a camera on an idle arm sees nothing move.
    """
    if not glimpses:
        return {}, None
    episodes = list(glimpses)
    still = np.array([glimpses[episode].is_still for episode in episodes])
    lowest, highest = _extremes(episodes)
    if still.all():
        look = "black" if all(own.is_black.all() for own in glimpses.values()) else "a still picture"
        has_moved = (highest > lowest).any()
        return {}, f"camera {camera} is {look} in every episode, though the robot moves" if has_moved else None
    is_on_an_arm = not is_external and bool(_ON_AN_ARM.search(camera))
    faults = {}
    for position, episode in enumerate(episodes):
        moving = (highest[position].max(0) - lowest[position].min(0) > MOVED).sum()
        for stretch, look in _stretches(glimpses[episode], 3 if is_on_an_arm else 2):
            travel = highest[:, stretch].max(1) - lowest[:, stretch].min(1)
            if (travel[position] > (STIRRED if look == "black" else MOVED)).sum() < max(1, FEWEST_MOVED * moving):
                continue
            if is_on_an_arm and look == "frozen":
                comparable = ~((travel > MOVED) & (travel[position] < STIRRED)).any(1) & (travel > MOVED).any(1)
            else:
                comparable = ~still.all(1)
            comparable[position] = False
            changes = (~still[comparable, stretch]).mean(1) >= 0.5
            is_usual = changes.mean() < 0.5 if len(changes) else look == "frozen"
            if is_usual:
                continue
            rows = sampled_rows(episode)
            faults[episode.index] = (
                f"{episode.sources[camera].path}: camera {camera} is {look} in episode {episode.index}, at least from "
                f"row {rows[stretch.start]} to {rows[stretch.stop]}, while the robot moves: record the episode again, "
                "or leave the camera out of data.cameras"
            )
            break
    return faults, None


def _extremes(episodes: Sequence[Episode]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lowest and highest state [E, SAMPLES - 1, S] of each interval, as fractions of the whole range."""
    pieces = [[episode.states[a : b + 1] for a, b in pairwise(sampled_rows(episode))] for episode in episodes]
    lowest = np.array([[piece.min(0) for piece in own] for own in pieces])
    highest = np.array([[piece.max(0) for piece in own] for own in pieces])
    whole = highest.max((0, 1)) - lowest.min((0, 1))
    whole[whole < SMALLEST_RANGE] = np.inf
    return lowest / whole, highest / whole


def _stretches(seen: Glimpse, shortest_freeze: int) -> Iterator[tuple[slice, str]]:
    for look, flags, shortest in (("black", seen.is_black, 1), ("frozen", seen.is_still, shortest_freeze)):
        edges = np.flatnonzero(np.diff(np.concatenate([[0], flags, [0]]))).reshape(-1, 2)
        yield from ((slice(start, stop), look) for start, stop in edges.tolist() if stop - start >= shortest)
