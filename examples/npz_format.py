"""An example of a dataset format: a folder with one NumPy archive for each episode. See docs/adding-a-format.md.

The files are named `episode_0.npz`, `episode_1.npz` and so on. Each holds these arrays:

    actions          [T, A]
    states           [T, S]
    images.<camera>  uint8 [T, H, W, 3], one array for each camera
    instruction      a string
"""

import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from objdream.core import ErrorCode, ObjDreamError
from objdream.core.config.schema import DataConfig
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.faults import finite_float32, reading
from objdream.core.data.formats.registry import DatasetFormat

FPS = 10  # The `data.fps` setting overrides this.
READ_ERRORS = (BadZipFile, EOFError, KeyError, zlib.error)


@dataclass(frozen=True)
class NpzFrames:
    """The frames of one camera in one episode. This class follows the `FrameSource` protocol."""

    path: Path
    key: str
    length: int

    def pick(self, rows: Sequence[int]) -> Iterator[np.ndarray]:
        frames = self._load()
        return (frames[row] for row in rows)

    def check(self) -> None:
        """Does nothing, because reading any frame checks the whole array."""

    def fingerprint(self) -> object:
        return zlib.crc32(self._load().tobytes())

    def _load(self) -> np.ndarray:
        with reading(self.path, f"has no readable {self.key}", *READ_ERRORS), np.load(self.path) as archive:
            frames = archive[self.key]
        if frames.dtype != np.uint8 or frames.shape[3:] != (3,) or len(frames) != self.length:
            message = f"{self.path}: {self.key} must be uint8 [{self.length}, H, W, 3]"
            raise ObjDreamError(message, ErrorCode.INVALID_DATASET)
        return frames


def episode_files(folder: Path) -> dict[int, Path]:
    """Returns the episodes' files by their index, in increasing order."""
    files = {}
    for path in folder.glob("episode_*.npz"):
        if match := re.fullmatch(r"episode_(\d+)", path.stem):
            files[int(match[1])] = path
    return dict(sorted(files.items()))


def read_episode(index: int, path: Path) -> Episode:
    with reading(path, "is not a readable episode", *READ_ERRORS), np.load(path) as archive:
        actions = finite_float32(archive["actions"], path, "actions", index)
        states = finite_float32(archive["states"], path, "states", index)
        keys = [key for key in archive if key.startswith("images.")]
        sources = {key.removeprefix("images."): NpzFrames(path, key, len(actions)) for key in keys}
        return Episode(index, str(archive["instruction"]), actions, states, sources)


def matches(path: Path) -> bool:
    return bool(episode_files(path))


def read(folder: Path, config: DataConfig) -> Dataset:
    episodes = []
    faults: dict[int | str, str] = {}
    for index, path in episode_files(folder).items():
        try:
            episodes.append(read_episode(index, path))
        except ObjDreamError as error:
            faults[index] = str(error)  # One bad file should not make the other episodes unusable.
    return Dataset(folder, "NPZ", FPS, episodes, faults=faults)


NPZ = DatasetFormat(matches, read)
