"""Episodes and datasets, whatever format they were read from."""

import hashlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from objdream.core.config.schema import DataConfig
from objdream.core.data.conventions import Conventions
from objdream.core.errors import ObjDreamError, suggest
from objdream.core.utils.files import digest

_WRIST = re.compile(r"wrist|hand|gripper", re.IGNORECASE)


def is_named(camera: str, name: str | None) -> bool:
    """Says whether `name` is the camera's, in full or by its last part."""
    return name in (camera, camera.rpartition(".")[2])


def used_cameras(cameras: Sequence[str], config: DataConfig, external: str | None = None) -> list[str]:
    """Returns the cameras that the policy or the object encoder sees. A fault in another costs no episode."""
    chosen = [camera for camera in cameras if any(is_named(camera, name) for name in config.cameras)]
    if not chosen:
        return list(cameras)
    fixed = [camera for camera in cameras if not _WRIST.search(camera)]
    external = config.camera or external or (fixed[0] if len(fixed) == 1 else None)
    return [camera for camera in cameras if camera in chosen or is_named(camera, external)]


class FrameSource(Protocol):
    """One camera of one episode."""

    @property
    def path(self) -> Path: ...

    def read(self, start: int) -> Iterator[np.ndarray]:
        """uint8 [H, W, 3] as they are stored, one for each row from `start` on."""

    def pick(self, rows: Sequence[int]) -> Iterator[np.ndarray]:
        """Yields the same for `rows`, which rise, in one pass over the file."""

    def check(self) -> None:
        """Raises if frames are missing, at far less cost than decoding them."""

    def fingerprint(self) -> object:
        """Returns JSON values that tell these frames from others, wherever they lie and whatever shares their file."""


@dataclass(frozen=True, eq=False)
class Episode:
    index: int
    instruction: str
    actions: np.ndarray  # float32 [T, A]: each is what was done on seeing its row's frames and state
    states: np.ndarray  # float32 [T, S]
    sources: Mapping[str, FrameSource]
    conventions: Conventions = field(default_factory=Conventions)

    def __len__(self) -> int:
        return len(self.actions)

    @property
    def cameras(self) -> list[str]:
        return list(self.sources)

    def stream(self, camera: str, start: int = 0) -> Iterator[np.ndarray]:
        """uint8 [H, W, 3] frames, RGB and upright, decoded one at a time."""
        stored = zip(range(start, len(self)), self._source(camera).read(start), strict=False)
        return (self.conventions.as_seen(frame) for _, frame in stored)

    def sample(self, camera: str, rows: Sequence[int]) -> Iterator[np.ndarray]:
        """Yields the frames of `rows`, which rise, in one pass over the file."""
        return (self.conventions.as_seen(frame) for frame in self._source(camera).pick(rows))

    def _source(self, camera: str) -> FrameSource:
        if camera not in self.sources:
            raise ObjDreamError(f"episode {self.index} has no camera {camera!r}: {suggest(camera, self.sources)}")
        return self.sources[camera]

    def frames(self, camera: str) -> np.ndarray:
        """uint8 [T, H, W, 3], RGB, upright."""
        return np.fromiter(self.stream(camera), (np.uint8, (*self.image_size(camera), 3)), len(self))

    def frame(self, camera: str, row: int) -> np.ndarray:
        """uint8 [H, W, 3], RGB, upright."""
        return next(self.stream(camera, range(len(self))[row]))

    def image_size(self, camera: str) -> tuple[int, int]:
        """Height and width, from the pictures themselves, since metadata can be wrong."""
        if camera not in self._sizes:
            self._sizes[camera] = self.frame(camera, 0).shape[:2]
        return self._sizes[camera]

    @cached_property
    def _sizes(self) -> dict[str, tuple[int, int]]:
        return {}

    def fingerprint(self, camera: str) -> str:
        """Returns a hash that changes when the camera's frames do, and not when they are moved or renumbered."""
        if camera not in self._fingerprints:
            content = self._source(camera).fingerprint()
            self._fingerprints[camera] = digest(len(self), camera, content, self.conventions.picture_changes())
        return self._fingerprints[camera]

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        return {}

    @cached_property
    def rows_hash(self) -> str:
        """A hash of the actions and states."""
        return hashlib.sha256(self.actions.tobytes() + self.states.tobytes()).hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class Dataset:
    path: Path
    format: str
    fps: float
    episodes: Sequence[Episode]
    problems: Sequence[str] = ()
    """Oddities that cost no episode."""
    faults: Mapping[int | str, str] = field(default_factory=dict)
    """Why each episode that is left out is, by its index, or by its file where that cannot be known."""
    doubts: Sequence[str] = ()
    """What the files cannot tell, and the settings must before a run starts."""
    robot: str | None = None
    action_names: Sequence[str] = ()
    """One for each dimension, or none where the format neither gives nor implies them."""
    state_names: Sequence[str] = ()
    settings: DataConfig = field(default_factory=DataConfig)
    """Those that it was opened with."""
    external: str | None = None
    """The external camera, in a format that fixes it."""

    def __post_init__(self) -> None:
        if not self.episodes:
            more = f" (and so for {len(self.faults) - 1} more)" if len(self.faults) > 1 else ""
            raise ObjDreamError(next(iter(self.faults.values()), f"{self.path} has no episodes left to use") + more)

    def __iter__(self) -> Iterator[Episode]:
        return iter(self.episodes)

    def __len__(self) -> int:
        return len(self.episodes)

    def __getitem__(self, position: int) -> Episode:
        return self.episodes[position]

    @property
    def cameras(self) -> list[str]:
        return self.episodes[0].cameras

    @property
    def conventions(self) -> Conventions:
        return self.episodes[0].conventions

    def may_hold(self, index: int) -> bool:
        """Whether an episode that is not here may only be unreadable. A file that holds many cannot say which."""
        return any(key == index or isinstance(key, str) for key in self.faults)

    def without(self, indices: Collection[int]) -> Self:
        return replace(self, episodes=[episode for episode in self if episode.index not in indices])

    def with_faults(self, faults: Mapping[int, str]) -> Self:
        episodes = [episode for episode in self if episode.index not in faults]
        return replace(self, episodes=episodes, faults=dict([*self.faults.items(), *faults.items()]))

    def without_camera(self, camera: str, why: str) -> Self:
        episodes = [
            replace(episode, sources={name: source for name, source in episode.sources.items() if name != camera})
            for episode in self
        ]
        problem = f"camera {camera} is not used, and is left out since {why}"
        return replace(self, episodes=episodes, problems=[*self.problems, problem])

    def with_conventions(self, **changes: object) -> Self:
        episodes = [replace(episode, conventions=episode.conventions.model_copy(update=changes)) for episode in self]
        return replace(self, episodes=episodes)

    def camera(self, name: str) -> str:
        """The camera called `name`, in full or by its last part."""
        matches = [camera for camera in self.cameras if is_named(camera, name)]
        if len(matches) != 1:
            raise ObjDreamError(f"{self.path} has no camera {name!r}: {suggest(name, self.cameras)}")
        return matches[0]

    def policy_cameras(self, names: Sequence[str]) -> list[str]:
        """Returns the cameras that `data.cameras` names, or all of them if it names none."""
        return list(dict.fromkeys(map(self.camera, names))) or self.cameras

    def external_camera(self, name: str | None = None) -> str:
        """The view for the object encoder: `name`, or else the only one that is not on a wrist."""
        if name := name or self.external:
            return self.camera(name)
        candidates = [camera for camera in self.cameras if not _WRIST.search(camera)]
        if len(candidates) != 1:
            cause = "several cameras could be the external one" if candidates else "every camera is on a wrist"
            raise ObjDreamError(f"in {self.path}, {cause}: name one with --camera ({', '.join(self.cameras)})")
        return candidates[0]
