"""Doing one job for each episode: shared among a team's processes, and resumable."""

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
    folder: Path
    distributed: DistributedContext
    faults: dict[int, str] = field(default_factory=dict)
    """Why each episode that failed did. It gets no further jobs."""
    stopping: threading.Event = field(default_factory=threading.Event)
    """Set after Ctrl-C or an error, for long jobs to end early."""

    def run(self, episodes: Sequence[Episode], job: Callable[[Episode], None], threads: int = 1) -> None:
        """`episodes` are this process's own. A job's `ObjDreamError` costs its episode, unless a write failed."""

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

    def remembered(
        self,
        title: str,
        keys: Mapping[Episode, Any],
        load: Callable[[], Any] | None,
        job: Callable[[Any, Episode], Any],
        threads: int = 1,
    ) -> dict[int, Any]:
        """Each episode's JSON result, computed only if none is stored under its key."""
        paths = {
            episode: self.folder / "cache" / "annotation" / f"{digest(title, episode.index, key)}.json"
            for episode, key in keys.items()
            if episode.index not in self.faults
        }
        pending = self.distributed.shard(
            self.distributed.gather([each.index for each in paths if not paths[each].exists()])[0]
        )

        def store(worker: Any, episode: Episode) -> None:
            result = job(worker, episode)
            write_text(paths[episode], json.dumps(result))
            advance()

        worker = fresh(load) if load and pending else None
        with progress(title, len(pending), estimates=True) as advance:
            own = set(pending)
            self.run([each for each in paths if each.index in own], functools.partial(store, worker), threads)
        return {
            each.index: json.loads(path.read_bytes()) for each, path in paths.items() if each.index not in self.faults
        }


def fresh(load: Callable[[], Any]) -> Any:
    """A model, loaded once the memory of the last has been freed: they do not all fit together."""
    gc.collect()
    torch.cuda.empty_cache()
    return load()
