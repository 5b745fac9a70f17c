"""The `Episode` and `Dataset` classes, which are the same for every dataset format."""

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
from objdream.core.errors import ErrorCode, ObjDreamError, suggest
from objdream.core.utils.files import digest

_WRIST = re.compile(r"wrist|hand|gripper", re.IGNORECASE)


def camera_has_name(camera: str, name: str | None) -> bool:
    """Returns whether `name` is the camera's full name or the part of it after the last dot."""
    return name in (camera, camera.rpartition(".")[2])


def used_cameras(cameras: Sequence[str], config: DataConfig, external: str | None = None) -> list[str]:
    """Returns the cameras that `data.cameras` names and the external camera, or all if that setting matches none.

    A fault in any other camera does not cause an episode to be left out.
    """
    chosen = [camera for camera in cameras if any(camera_has_name(camera, name) for name in config.cameras)]
    if not chosen:
        return list(cameras)
    fixed = [camera for camera in cameras if not _WRIST.search(camera)]
    external = config.camera or external or (fixed[0] if len(fixed) == 1 else None)
    return [camera for camera in cameras if camera in chosen or camera_has_name(camera, external)]


class FrameSource(Protocol):
    """A reader of the frames that one camera recorded in one episode."""

    @property
    def path(self) -> Path:
        """The file that error messages name."""

    def pick(self, rows: Sequence[int]) -> Iterator[np.ndarray]:
        """Yields the stored uint8 [H, W, 3] frame of each of `rows`, which are in increasing order."""

    def check(self) -> None:
        """Raises `ObjDreamError` if frames are missing. The check should be much faster than decoding them all."""

    def fingerprint(self) -> object:
        """Returns JSON values that change when the frames change.

        The values must not depend on the file's path, or on other episodes in the same file.
        """


@dataclass(frozen=True, eq=False)
class Episode:
    """One demonstration: an instruction and T rows of actions, states and frames. Frames are decoded on demand."""

    index: int
    """The episode's number, which stays the same when other episodes are left out."""
    instruction: str
    actions: np.ndarray  # float32 [T, A]. Action t is the response to the frames and the state of row t.
    states: np.ndarray  # float32 [T, S]
    sources: Mapping[str, FrameSource]
    """The reader of each camera's frames, by camera name."""
    conventions: Conventions = field(default_factory=Conventions)

    def __len__(self) -> int:
        return len(self.actions)

    @property
    def cameras(self) -> list[str]:
        return list(self.sources)

    def stream(self, camera: str, start: int = 0) -> Iterator[np.ndarray]:
        """Yields upright RGB frames, uint8 [H, W, 3], from row `start` to the end, decoding one at a time."""
        return self.sample(camera, range(start, len(self)))

    def sample(self, camera: str, rows: Sequence[int]) -> Iterator[np.ndarray]:
        """Yields the upright RGB frames of `rows`, which must be in increasing order, in one pass over the file."""
        return (self.conventions.to_upright_rgb(frame) for frame in self._source(camera).pick(rows))

    def _source(self, camera: str) -> FrameSource:
        if camera not in self.sources:
            raise ObjDreamError(f"episode {self.index} has no camera {camera!r}: {suggest(camera, self.sources)}")
        return self.sources[camera]

    def frames(self, camera: str) -> np.ndarray:
        """Returns all frames of a camera as upright RGB, uint8 [T, H, W, 3]."""
        return np.fromiter(self.stream(camera), (np.uint8, (*self.image_size(camera), 3)), len(self))

    def frame(self, camera: str, row: int) -> np.ndarray:
        """Returns one frame of a camera as upright RGB, uint8 [H, W, 3]."""
        return next(self.stream(camera, range(len(self))[row]))

    def image_size(self, camera: str) -> tuple[int, int]:
        """Returns a camera's height and width. They come from a decoded frame, because metadata can be wrong."""
        if camera not in self._sizes:
            self._sizes[camera] = self.frame(camera, 0).shape[:2]
        return self._sizes[camera]

    @cached_property
    def _sizes(self) -> dict[str, tuple[int, int]]:
        return {}

    def fingerprint(self, camera: str) -> str:
        """Returns a hash that identifies a camera's frames. Moving the files or renumbering the episode keeps the hash.

        For pictures that are not stored as video, only the first frame or the first and last frames are hashed.
        """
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
    """A sequence of episodes of one robot, with a record of what was wrong in the files."""

    path: Path
    format: str
    """The name of the format, as `objdream inspect` prints it."""
    fps: float
    episodes: Sequence[Episode]
    problems: Sequence[str] = ()
    """Warnings that did not cause any episode to be left out."""
    faults: Mapping[int | str, str] = field(default_factory=dict)
    """Maps each episode that was left out to the reason.

    The key is the episode's index, or the path of its file if the index is unknown.
    """
    doubts: Sequence[str] = ()
    """Messages about facts that the files do not give. A setting must give each fact before a run can start."""
    robot: str | None = None
    action_names: Sequence[str] = ()
    """The name of each action dimension. The sequence is empty if the format gives no names."""
    state_names: Sequence[str] = ()
    """The name of each state dimension. The sequence is empty if the format gives no names."""
    settings: DataConfig = field(default_factory=DataConfig)
    """The `data` settings with which the dataset was opened."""
    external: str | None = None
    """The name of the external camera, if the format defines which camera that is."""

    def __post_init__(self) -> None:
        if not self.episodes:
            more = f" (and {len(self.faults) - 1} more episodes or files are faulty)" if len(self.faults) > 1 else ""
            raise ObjDreamError(
                next(iter(self.faults.values()), f"{self.path} has no episodes left to use") + more,
                ErrorCode.INVALID_DATASET,
            )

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

    def may_contain(self, index: int) -> bool:
        """Returns whether episode `index` could be among those that were left out as faulty.

        That is so if `faults` lists the index, or lists an unreadable file whose episode indices are unknown.
        """
        return any(key == index or isinstance(key, str) for key in self.faults)

    def without(self, indices: Collection[int]) -> Self:
        """Returns a copy without the episodes that have these indices."""
        return replace(self, episodes=[episode for episode in self if episode.index not in indices])

    def with_faults(self, faults: Mapping[int, str]) -> Self:
        """Returns a copy in which the episodes in `faults` are left out, with the reasons recorded."""
        episodes = [episode for episode in self if episode.index not in faults]
        return replace(self, episodes=episodes, faults=dict([*self.faults.items(), *faults.items()]))

    def without_camera(self, camera: str, reason: str) -> Self:
        """Returns a copy without a camera, with the reason added to `problems`."""
        episodes = [
            replace(episode, sources={name: source for name, source in episode.sources.items() if name != camera})
            for episode in self
        ]
        problem = f"camera {camera} is not used, and is left out since {reason}"
        return replace(self, episodes=episodes, problems=[*self.problems, problem])

    def with_conventions(self, **changes: object) -> Self:
        """Returns a copy in which these fields of every episode's `Conventions` are changed."""
        episodes = [replace(episode, conventions=episode.conventions.model_copy(update=changes)) for episode in self]
        return replace(self, episodes=episodes)

    def camera(self, name: str) -> str:
        """Returns the full name of a camera, given its full name or the part after the last dot."""
        matches = [camera for camera in self.cameras if camera_has_name(camera, name)]
        if len(matches) != 1:
            raise ObjDreamError(
                f"{self.path} has no camera {name!r}: {suggest(name, self.cameras)}", ErrorCode.INVALID_SETTING
            )
        return matches[0]

    def policy_cameras(self, names: Sequence[str]) -> list[str]:
        """Returns the full names of the cameras in `names` (the setting `data.cameras`), or of all if it is empty."""
        return list(dict.fromkeys(map(self.camera, names))) or self.cameras

    def external_camera(self, name: str | None = None) -> str:
        """Returns the camera that the object encoder sees.

        That is `name` if given, or else the format's external camera, or else the only camera without "wrist",
        "hand" or "gripper" in its name. If there is not exactly one such camera, an error is raised.
        """
        if name := name or self.external:
            return self.camera(name)
        candidates = [camera for camera in self.cameras if not _WRIST.search(camera)]
        if len(candidates) != 1:
            cause = "several cameras could be the external one" if candidates else "every camera is on a wrist"
            raise ObjDreamError(
                f"in {self.path}, {cause}: name one with --camera ({', '.join(self.cameras)})",
                ErrorCode.INVALID_SETTING,
            )
        return candidates[0]
