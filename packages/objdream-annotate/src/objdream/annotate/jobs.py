"""Runs one job for each episode, divided among the distributed processes, and caches the results for resuming."""

import functools
import gc
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from objdream.core.data.dataset import Episode
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.utils.files import digest, write_text
from objdream.core.utils.progress import progress, say


@dataclass
class Jobs:
    """A runner of per-episode jobs, in which the failure of one episode does not stop the others."""

    folder: Path
    """The run folder."""
    distributed: DistributedContext
    faults: dict[int, str] = field(default_factory=dict)
    """The error message of each failed episode, by episode index. A failed episode gets no further jobs."""
    stopping: threading.Event = field(default_factory=threading.Event)
    """An event that is set after Ctrl-C or an error, so that long jobs can end early."""

    def run(self, episodes: Sequence[Episode], job: Callable[[Episode], None], threads: int = 1) -> None:
        """Calls `job` for each of `episodes`, which must be only the episodes that were assigned to this process.

        If the job raises an `ObjDreamError`, its episode is recorded in `faults` and the others continue. A failed
        write, as on a full disk, is raised instead. At the end the processes exchange their faults, so every process
        must call this method.
        """

        def attempt(episode: Episode) -> None:
            try:
                job(episode)
            except ObjDreamError as error:
                if error.code == ErrorCode.WRITE_FAILED:
                    raise
                self.faults[episode.index] = str(error)
                say(f"Episode {episode.index} is left out: {error}")

        with ThreadPoolExecutor(threads) as pool:
            try:
                list(pool.map(attempt, episodes))
            except BaseException:
                self.stopping.set()
                raise
        for faults in self.distributed.gather(self.faults):
            self.faults |= faults

    def run_cached(
        self,
        title: str,
        keys: Mapping[Episode, Any],
        load_model: Callable[[], Any] | None,
        job: Callable[[Any, Episode], Any],
        threads: int = 1,
    ) -> dict[int, Any]:
        """Returns the JSON result of `job(model, episode)` by episode index, for the episodes in `keys` with no fault.

        A result is computed only if none is cached under the episode's entry in `keys`, and `load_model` is called only
        if there is something to compute. `title` labels the progress bar and is also part of the cache key, so changing
        it discards the cached results. A value in `keys` must hold every input that the episode's result depends on.
        """
        paths = {
            episode: self.folder / "cache" / "annotation" / f"{digest(title, episode.index, key)}.json"
            for episode, key in keys.items()
            if episode.index not in self.faults
        }
        missing = [episode.index for episode, path in paths.items() if not path.exists()]
        # Every process uses the main process's list, which was made before any process began to write.
        pending = set(self.distributed.shard(self.distributed.gather(missing)[0]))

        def store(model: Any, episode: Episode) -> None:
            result = job(model, episode)
            write_text(paths[episode], json.dumps(result))
            advance()

        model = free_memory_and_load(load_model) if load_model and pending else None
        with progress(title, len(pending), estimates=True) as advance:
            assigned = [episode for episode in paths if episode.index in pending]
            self.run(assigned, functools.partial(store, model), threads)
        return {
            episode.index: json.loads(path.read_bytes())
            for episode, path in paths.items()
            if episode.index not in self.faults
        }


def free_memory_and_load(load_model: Callable[[], Any]) -> Any:
    """Runs the garbage collector, empties the CUDA cache, and returns the result of `load_model`.

    The models do not all fit in memory at once. This frees the previous model only if the caller has already dropped
    every reference to that model.
    """
    gc.collect()
    torch.cuda.empty_cache()
    return load_model()
