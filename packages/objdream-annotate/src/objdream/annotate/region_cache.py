"""Computes frames' features and exemplars' regions, divided among the processes, and keeps them in the run's cache."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from objdream.annotate.jobs import Jobs, free_memory_and_load
from objdream.annotate.original_sam2 import is_original
from objdream.annotate.prompts import Prompt
from objdream.annotate.regions import FrameFeatures, RegionFinder, Regions, Template
from objdream.annotate.tracker import CPU_EPISODES
from objdream.core.config.schema import Config
from objdream.core.data.dataset import Episode
from objdream.core.models.pretrained import pin_revision
from objdream.core.runtime.device import divide_cpu_threads
from objdream.core.storage.quality import Box
from objdream.core.utils.files import atomic, digest, require_room
from objdream.core.utils.progress import progress

VERSION = 1  # Increase this when a change to `regions` alters its results, so that cached ones are not reused.
FEATURE_BYTES_PER_PIXEL = 12

Place = tuple[Episode, int]  # An episode, and the index of one of its frames.
Frame = tuple[np.ndarray, FrameFeatures]
Tensors = TypeVar("Tensors", FrameFeatures, Regions, Template)


class Exemplar(NamedTuple):
    """A trusted box of an object, and the episode that it is in."""

    episode: Episode
    prompt: Prompt

    @property
    def box(self) -> Box:
        assert self.prompt.box
        return self.prompt.box


class RegionCache:
    """A store of everything in grounding by example that needs a model. The models load only if something is missing.

    The argument `size` is always the side, in pixels, to which the models resize a frame.
    """

    def __init__(self, jobs: Jobs, camera: str, config: Config) -> None:
        self.jobs = jobs
        self.camera = camera
        self.folder = jobs.folder / "cache" / "annotation" / "regions"
        # transformers cannot load an original checkpoint, but the encoder's backbone is a whole SAM2 model too.
        segmenter = config.encoder.backbone if is_original(config.annotate.tracker) else config.annotate.tracker
        self.models = pin_revision(config.annotate.matcher), pin_revision(segmenter)
        self._finder = functools.lru_cache(1)(
            lambda size: free_memory_and_load(lambda: RegionFinder(config, *self.models, size))
        )

    def learn(self, exemplars: Sequence[Exemplar], size: int) -> dict[Exemplar, Regions]:
        """Returns the region of each exemplar whose episode can be read."""

        def compute(finder: RegionFinder, _: Place, exemplar: Exemplar, frame: Frame) -> None:
            template, region = finder.learn(*frame, exemplar.box)
            _save(self._exemplar_path(exemplar, size), template._asdict() | region._asdict())

        requests = defaultdict(list)
        for exemplar in exemplars:
            if not self._exemplar_path(exemplar, size).exists():
                requests[exemplar.episode, exemplar.prompt.frame].append(exemplar)
        self._run("Learning the objects' looks", requests, size, compute)
        readable = (exemplar for exemplar in exemplars if exemplar.episode.index not in self.jobs.faults)
        return {exemplar: _load(Regions, self._exemplar_path(exemplar, size)) for exemplar in readable}

    def propose(self, requests: Mapping[Place, Sequence[Exemplar]], size: int) -> list[Episode]:
        """Makes sure that `proposed` has the regions of each exemplar in each episode and frame that `requests` lists.

        Returns the episodes that could be read.
        """

        def compute(finder: RegionFinder, place: Place, exemplar: Exemplar, frame: Frame) -> None:
            regions = finder.propose(*frame, _load(Template, self._exemplar_path(exemplar, size)))
            _save(self._proposal_path(*place, exemplar, size), regions._asdict())

        missing = {
            place: [exemplar for exemplar in exemplars if not self._proposal_path(*place, exemplar, size).exists()]
            for place, exemplars in requests.items()
        }
        self._run("Finding objects by example", missing, size, compute)
        return [episode for episode, _ in requests if episode.index not in self.jobs.faults]

    def proposed(self, episode: Episode, t: int, exemplar: Exemplar, size: int) -> Regions:
        """Returns the regions that an earlier call of `propose` found for an exemplar in frame `t` of an episode."""
        return _load(Regions, self._proposal_path(episode, t, exemplar, size))

    def _run(
        self,
        title: str,
        requests: Mapping[Place, Sequence[Exemplar]],
        size: int,
        compute: Callable[[RegionFinder, Place, Exemplar, Frame], None],
    ) -> None:
        """Calls `compute` for each exemplar of each episode and frame in `requests`, in one of the processes."""
        frames = defaultdict(list)
        for (episode, t), exemplars in requests.items():
            if exemplars and episode.index not in self.jobs.faults:
                frames[episode].append(t)
        # No process writes before all have listed what is missing, so their lists are equal.
        self.jobs.distributed.barrier()
        assigned = self.jobs.distributed.shard(list(frames))

        def job(episode: Episode) -> None:
            for t in frames[episode]:
                frame = episode.frame(self.camera, t)
                path = self._path(episode, t, size)
                if not path.exists():
                    _save(path, finder.encode(frame)._asdict())
                features = _load(FrameFeatures, path)
                for exemplar in requests[episode, t]:
                    compute(finder, (episode, t), exemplar, (frame, features))
            advance()

        threads = 1
        if assigned:
            new = sum(not self._path(episode, t, size).exists() for episode in assigned for t in frames[episode])
            require_room(self.folder, new * FEATURE_BYTES_PER_PIXEL * size**2)
            finder = self._finder(size)
            threads = min(CPU_EPISODES, torch.get_num_threads(), len(assigned))
        with progress(title, len(assigned), estimates=True) as advance, divide_cpu_threads(threads):
            self.jobs.run(assigned, job, threads)

    def _path(self, episode: Episode, t: int, size: int, *more: object) -> Path:
        key = digest(VERSION, self.models, episode.index, episode.fingerprint(self.camera), t, size, *more)
        return self.folder / f"{key}.safetensors"

    def _exemplar_path(self, exemplar: Exemplar, size: int) -> Path:
        return self._path(exemplar.episode, exemplar.prompt.frame, size, exemplar.box)

    def _proposal_path(self, episode: Episode, t: int, exemplar: Exemplar, size: int) -> Path:
        return self._path(episode, t, size, self._exemplar_path(exemplar, size).stem)


def _save(path: Path, tensors: dict[str, Tensor]) -> None:
    with atomic(path) as partial:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial)


def _load(kind: type[Tensors], path: Path) -> Tensors:
    tensors = load_file(path)
    return kind(*(tensors[name] for name in kind._fields))
