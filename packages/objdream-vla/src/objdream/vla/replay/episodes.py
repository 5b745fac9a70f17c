"""The episodes to replay, as batches like those of training, with nothing random in them."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch

from objdream.core.config.schema import AugmentConfig
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.phrases import Phrase, canonical
from objdream.core.errors import ObjDreamError
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.annotations import Annotation, load_annotations
from objdream.core.storage.layout import RUN_FILE
from objdream.core.storage.records import EpisodeRecord, episode_names
from objdream.core.storage.run import Run
from objdream.core.storage.run_migration import upgrade
from objdream.core.train.augmentation import Augmentation
from objdream.core.train.data import TrainingData
from objdream.vla.inference.inputs import validate_images, validate_numbers
from objdream.vla.inference.policy import Policy
from objdream.vla.model.network import PolicyBatch
from objdream.vla.train.sampler import SampleIndices, Sampler
from objdream.vla.train.slot_cache import SlotCache

MOST_ORIGINS, BATCH = 2000, 16
PLAIN = AugmentConfig(crop=0, colour=0, noise=0, tint=0, blur=0, overlay=0)


def find_episodes(run: Run, source: Path | None, most: int, policy: Policy) -> tuple[Dataset, dict[int, Annotation]]:
    """At most so many, those with masks first. Episodes without an annotation get one that has only phrases."""
    annotations: Mapping[int, Annotation] = {}
    if source and list(run.datasets) == [source.resolve()]:  # its own dataset, which it has annotated
        source = run.folder
    if source is None:
        data = TrainingData.load(run.as_trained())
        if not (record := EpisodeRecord.of(run.require(2), run.results)):
            raise ObjDreamError(f"{run.folder} has no record of its held-out episodes: name a dataset to replay")
        names = zip(episode_names(data.dataset), data.dataset, strict=True)
        others = {each.index for name, each in names if name not in record.episodes or name in record.trained}
        if len(others) == len(data.dataset):
            raise ObjDreamError(f"{run.folder} was trained on every episode: name a dataset or a run to replay")
        dataset = data.dataset.without(others)
        annotations = data.annotations
    elif (source / RUN_FILE).is_file():
        other = Run.open(source)
        upgrade(other, dataset := other.open_dataset())
        annotations = stored = load_annotations(source)
        dataset = dataset.without({*stored.status.review.excluded, *stored.status.quality.faults})
        for episode in dataset:
            stored.current(episode, policy.spec.external_camera)
    else:
        dataset = run.as_trained().with_datasets([source]).open_dataset()
    spec = policy.spec
    if missing := set(spec.cameras) - set(dataset.cameras):
        raise ObjDreamError(f"{dataset.path} has no camera {missing.pop()}, which the policy needs")
    validate_images(spec, {camera: dataset[0].frame(camera, 0) for camera in spec.cameras})
    validate_numbers("a state", dataset[0].states[0], (len(spec.states),))
    validate_numbers("an action", dataset[0].actions[0], (len(spec.actions),))
    if abs(dataset.fps / spec.fps - 1) > 0.05:
        raise ObjDreamError(f"{dataset.path} is at {dataset.fps:g} steps a second, and the policy at {spec.fps:g}")

    spread = np.random.default_rng(0).permutation([each.index for each in dataset]).tolist()
    spread.sort(key=lambda index: index not in annotations or not annotations[index].labelled[-1].any())
    dataset = dataset.without(set(spread[most:]))
    found = {each.index: annotations.get(each.index) or _named(each, policy) for each in dataset}
    return dataset, found


def trained_episodes(run: Run, dataset: Dataset) -> int:
    """Returns how many of the episodes the run's policy is known to have been trained on."""
    record = EpisodeRecord.of(run.require(2), run.results)
    trained = {name.partition("-")[0] for name in record.trained} if record else set()
    return sum(episode.rows_hash in trained for episode in dataset)


def _named(episode: Episode, policy: Policy) -> Annotation:
    book, camera = policy.spec.phrases, policy.spec.external_camera
    if (phrases := book.settled(episode.instruction)) is None:
        phrases = policy.parse(episode.instruction, episode.frame(camera, 0)) if policy.perception else []
    return _unlabelled(episode, book.with_grippers(phrases), camera)


def _unlabelled(episode: Episode, objects: list[Phrase], camera: str) -> Annotation:
    labelled = np.zeros((len(episode), len(objects)), bool)
    return Annotation.from_masks(objects, camera, episode.image_size(camera), labelled, ())


def with_other_instructions(
    dataset: Dataset, annotations: Mapping[int, Annotation]
) -> tuple[list[str], dict[int, Annotation]] | None:
    """For each episode, the instruction and phrases of one with another. None if all have the same."""
    texts, rng = np.array([canonical(each.instruction) for each in dataset]), np.random.default_rng(0)
    if len(set(texts)) == 1:
        return None
    donors = [dataset[rng.choice(np.flatnonzero(texts != text))] for text in texts]
    return [donor.instruction for donor in donors], {
        own.index: _unlabelled(own, list(annotations[donor.index].objects), annotations[own.index].camera)
        for own, donor in zip(dataset, donors, strict=True)
    }


class ReplaySamples:
    """The frames from which a policy predicts, each with the history that a rollout would have there."""

    def __init__(
        self,
        policy: Policy,
        dataset: Dataset,
        instructions: list[str],
        annotations: Mapping[int, Annotation],
        cache: Path,
    ) -> None:
        plain = {"augment": PLAIN, "augmentations": 1, "single_frame_share": 0, "frame_stride": 1}
        config = policy.config.model_copy(update={"stage2": policy.config.stage2.model_copy(update=plain)})
        run, distributed, slots = Run(cache, config), DistributedContext(), None
        if policy.perception:
            # Forecasts are scored against annotations alone.
            slots = SlotCache(
                run, dataset, annotations, policy.perception, instructions, distributed, self_labelling=False
            )
        self.sampler = Sampler(run, dataset, policy.spec, policy.tokenizer(instructions), slots, distributed)
        self.dataset, usable = dataset, self.sampler.timeline
        self.frames = usable[np.linspace(0, len(usable) - 1, min(MOST_ORIGINS, len(usable)), dtype=int)]
        self.episodes = self.sampler.episode_of[self.frames]
        self.firsts = self.sampler.bounds[self.episodes]
        if slots:
            self.valid = slots.queries.valid[self.episodes].to(policy.device)

    def __len__(self) -> int:
        return len(self.frames)

    def parts(self) -> Iterator[np.ndarray]:
        return iter(np.array_split(np.arange(len(self)), -(-len(self) // BATCH)))

    def batch(self, rows: np.ndarray, earlier: int = 0) -> PolicyBatch:
        """`earlier` goes back so many frames, as far as the episode does."""
        spec = self.sampler.spec
        first = self.firsts[rows]
        frame = np.maximum(self.frames[rows] - earlier, first)
        window = self.sampler.usual_windows(frame)
        draws = Augmentation.draw(PLAIN, np.random.default_rng(0), len(rows) * len(spec.views))
        draws = Augmentation(*(torch.unflatten(part, 0, (len(rows), -1)) for part in draws))
        window[window < first[:, None]] = -1
        zeros = np.zeros_like(frame)
        return self.sampler.batch(SampleIndices(frame, zeros, first, window, draws, zeros))
