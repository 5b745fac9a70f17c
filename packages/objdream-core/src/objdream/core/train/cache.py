"""Caches of per-episode arrays in the run folder. A file's name is a hash of everything that it is computed from."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
import safetensors.torch

from objdream.core.data.dataset import Episode
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.artifacts import atomic_safetensors
from objdream.core.storage.layout import CACHE
from objdream.core.storage.run import Run
from objdream.core.utils.files import digest, remove
from objdream.core.utils.progress import progress

MAPPED_FILES = 16_384  # Linux allows a process four times as many memory maps.


class FrameGrid:
    """The set of cached frames, which is every `stride`th frame of each episode. Frame numbers run across episodes."""

    def __init__(self, lengths: Iterable[int], stride: int) -> None:
        self.bounds = np.cumsum([0, *lengths])
        self.stride = stride

    def locate(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each frame's episode, and the row of the nearest cached frame that is not later."""
        episodes = np.searchsorted(self.bounds, frames, side="right") - 1
        return episodes, (frames - self.bounds[episodes]) // self.stride

    def snapped(self, frames: np.ndarray) -> np.ndarray:
        """Returns for each of `frames` the nearest cached frame that is not later."""
        episodes, rows = self.locate(frames)
        return self.bounds[episodes] + rows * self.stride


class CacheFiles:
    """The paths of one cache's files, which `fill` writes.

    Every episode has separate files, so interrupted caching can resume.
    """

    def __init__(
        self, run: Run, name: str, keys: Mapping[Episode, Sequence[object]], frames: Mapping[Episode, int]
    ) -> None:
        """Names one file for each of an episode's `keys`. `frames` gives each episode's number of cached frames."""
        self.name = name
        self.folder = run.folder / CACHE / name
        self.paths = {episode: [self.folder / digest(key) for key in keys[episode]] for episode in keys}
        self.frames = frames
        self.seconds_per_frame = 0.0

    def missing(self) -> list[Episode]:
        """Returns the episodes that have a missing or incomplete file. Of episodes that share files, it returns one."""
        distinct = {tuple(paths): episode for episode, paths in self.paths.items()}
        return [episode for paths, episode in distinct.items() if not all(map(_is_whole, paths))]

    def missing_frames(self) -> int:
        return sum(self.frames[episode] for episode in self.missing())

    def fill(
        self,
        distributed: DistributedContext,
        compute: Callable[[Episode], Sequence[Mapping[str, np.ndarray]]],
        threads: int = 1,
    ) -> None:
        """Computes the missing files, and then deletes every file in the cache's folder that this object does not name.

        `compute` takes an episode, and returns the arrays for each of its files. The episodes are divided among the
        processes, so every process must call this.
        """
        episodes = list(self.paths)
        missing = set(self.missing()) if distributed.is_main else set()
        positions = distributed.gather([position for position, episode in enumerate(episodes) if episode in missing])[0]
        assigned = [episodes[position] for position in distributed.shard(positions)]

        def write(episode: Episode) -> float:
            started = time.monotonic()
            for path, arrays in zip(self.paths[episode], compute(episode), strict=True):
                with atomic_safetensors(path) as partial:
                    safetensors.numpy.save_file(
                        {name: np.ascontiguousarray(array) for name, array in arrays.items()}, partial
                    )
            advance(self.frames[episode])
            return (time.monotonic() - started) / self.frames[episode]

        total = sum(self.frames[episode] for episode in assigned)
        with progress(f"Caching {self.name}", total) as advance, ThreadPoolExecutor(threads) as pool:
            seconds = list((pool.map if threads > 1 else map)(write, assigned))
        self.seconds_per_frame = statistics.median(seconds or [0]) / threads
        distributed.barrier()
        if distributed.is_main:
            for stale in set(self.folder.glob("*")).difference(*self.paths.values()):
                remove(stale)


def _is_whole(path: Path) -> bool:
    """Says whether the file exists and is complete. Copying a run can leave a file cut off."""
    try:
        with safetensors.safe_open(path, "numpy"):
            return True
    except (FileNotFoundError, safetensors.SafetensorError):
        return False


class CachedArrays:
    """A reader that gives random access to the rows of a filled cache."""

    def __init__(self, files: CacheFiles) -> None:
        self.files = files
        self._paths = list(files.paths.values())
        self._arrays = lru_cache(MAPPED_FILES)(self._map)

    def read(self, field: str, episodes: np.ndarray, keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns the array `field` for B samples, as [B, ...].

        Sample b is `rows[b]` of file number `keys[b]` of the episode at position `episodes[b]`.
        """
        samples = zip(episodes.tolist(), keys.tolist(), rows, strict=True)
        return np.stack([self._arrays(episode, key)[field][row] for episode, key, row in samples])

    def _map(self, episode: int, key: int) -> dict[str, np.ndarray]:
        # torch maps the file without keeping it open, while numpy would hold a file descriptor for each map.
        tensors = safetensors.torch.load_file(self._paths[episode][key])
        return {name: tensor.numpy() for name, tensor in tensors.items()}
