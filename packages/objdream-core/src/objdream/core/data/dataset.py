"""Episodes and datasets, whatever format they were read from."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from objdream.core.errors import ObjDreamError, suggest
from objdream.core.files import digest
from objdream.core.progress import progress

_WRIST = re.compile(r"wrist|hand|gripper", re.IGNORECASE)


class FrameSource(Protocol):
    """One camera of one episode."""

    @property
    def path(self) -> Path: ...

    def __iter__(self) -> Iterator[np.ndarray]:
        """uint8 [H, W, 3], RGB and upright, one for each row."""


@dataclass(frozen=True, eq=False)
class Episode:
    index: int
    instruction: str
    actions: np.ndarray  # float32 [T, A]
    states: np.ndarray  # float32 [T, S]
    sources: Mapping[str, FrameSource]

    def __len__(self) -> int:
        return len(self.actions)

    @property
    def cameras(self) -> list[str]:
        return list(self.sources)

    def stream(self, camera: str) -> Iterator[np.ndarray]:
        """uint8 [H, W, 3] frames, decoded one at a time."""
        if camera not in self.sources:
            raise ObjDreamError(f"episode {self.index} has no camera {camera!r}: {suggest(camera, self.sources)}")
        return iter(self.sources[camera])

    def frames(self, camera: str) -> np.ndarray:
        """uint8 [T, H, W, 3], RGB, upright."""
        return np.stack(list(self.stream(camera)))

    def fingerprint(self, camera: str) -> str:
        """Changes when the camera's video is recorded again, but not when the dataset moves."""
        return digest(self.index, len(self), camera, self.sources[camera].path.stat().st_size)


@dataclass(frozen=True, eq=False)
class Dataset:
    path: Path
    format: str
    fps: float
    episodes: Sequence[Episode]
    problems: Sequence[str] = ()  # what was left out, and why

    def __iter__(self) -> Iterator[Episode]:
        return iter(self.episodes)

    def __len__(self) -> int:
        return len(self.episodes)

    def __getitem__(self, position: int) -> Episode:
        return self.episodes[position]

    @property
    def cameras(self) -> list[str]:
        return self.episodes[0].cameras

    @cached_property
    def fingerprint(self) -> str:
        sums = [
            each.sum(0, dtype=np.float64).tolist() for episode in self for each in (episode.actions, episode.states)
        ]
        videos = [episode.fingerprint(camera) for episode in self for camera in self.cameras]
        return digest(self.fps, [episode.instruction for episode in self], sums, videos)

    def image_size(self, camera: str) -> tuple[int, int]:
        """Height and width, from the pictures themselves, since metadata can be wrong."""
        height, width, _ = next(self.episodes[0].stream(camera)).shape
        return height, width

    def check_videos(self) -> None:
        """Opens every video, so that a bad one is met before long work and not in the middle of it."""
        sizes = {camera: self.image_size(camera) for camera in self.cameras}
        with progress("Checking videos", len(self) * len(sizes)) as advance:
            for episode, camera in itertools.product(self, sizes):
                if (own := next(episode.stream(camera)).shape[:2]) != sizes[camera]:
                    found = "is {1} x {0}, and the first episode's is {3} x {2}".format(*own, *sizes[camera])
                    raise ObjDreamError(f"{episode.sources[camera].path} {found}: give them all one size")
                advance()

    def camera(self, name: str) -> str:
        """The camera called `name`, in full or by its last part."""
        matches = [camera for camera in self.cameras if name in (camera, camera.rpartition(".")[2])]
        if len(matches) != 1:
            raise ObjDreamError(f"{self.path} has no camera {name!r}: {suggest(name, self.cameras)}")
        return matches[0]

    def external_camera(self, name: str | None = None) -> str:
        """The view for the object encoder: `name`, or else the only one that is not on a wrist."""
        if name:
            return self.camera(name)
        candidates = [camera for camera in self.cameras if not _WRIST.search(camera)]
        if len(candidates) != 1:
            cause = "several cameras could be the external one" if candidates else "every camera is on a wrist"
            raise ObjDreamError(f"in {self.path}, {cause}: name one with --camera ({', '.join(self.cameras)})")
        return candidates[0]
