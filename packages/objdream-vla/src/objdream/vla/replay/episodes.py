"""Finds the episodes to replay, and makes batches of them as training does, but without any augmentation."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch

from objdream.core.config.schema import AugmentConfig
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.phrases import Phrase, canonical
from objdream.core.errors import ErrorCode, ObjDreamError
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

MAX_ORIGINS = 2000
BATCH_SIZE = 16
NO_AUGMENTATION = AugmentConfig(crop=0, colour=0, noise=0, tint=0, blur=0, overlay=0)


def find_episodes(
    run: Run, source: Path | None, max_episodes: int, policy: Policy
) -> tuple[Dataset, dict[int, Annotation]]:
    """Returns up to `max_episodes` episodes to replay, and an annotation for each. Episodes with masks are preferred.

    `source` is a dataset or a run folder, or None for the held-out episodes of `run`. A run folder of an older format
    is upgraded. An episode that is not annotated gets an annotation that has only phrases. Raises an error if the
    episodes do not have the policy's cameras, state and action widths, and control rate.
    """
    dataset, annotations = _open_source(run, source, policy)
    _require_same_robot(dataset, policy)
    order = np.random.default_rng(0).permutation([episode.index for episode in dataset]).tolist()
    order.sort(key=lambda index: index not in annotations or not annotations[index].labelled[-1].any())
    dataset = dataset.without(set(order[max_episodes:]))
    found = {episode.index: annotations.get(episode.index) or _phrases_only(episode, policy) for episode in dataset}
    return dataset, found


def _open_source(run: Run, source: Path | None, policy: Policy) -> tuple[Dataset, Mapping[int, Annotation]]:
    """Returns all the episodes of `source` that may be replayed, and the annotations that exist for them."""
    annotations: Mapping[int, Annotation] = {}
    if source and list(run.datasets) == [source.resolve()]:  # the run has annotations of this dataset
        source = run.folder
    if source is None:
        data = TrainingData.load(run.as_trained())
        record = EpisodeRecord.from_header(run.require(2), run.results)
        if not record:
            raise ObjDreamError(
                f"{run.folder} has no record of its held-out episodes: name a dataset to replay", ErrorCode.NOT_FOUND
            )
        names = zip(episode_names(data.dataset), data.dataset, strict=True)
        excluded = {episode.index for name, episode in names if name not in record.episodes or name in record.trained}
        if len(excluded) == len(data.dataset):
            raise ObjDreamError(f"{run.folder} was trained on every episode: name a dataset or a run to replay")
        dataset = data.dataset.without(excluded)
        annotations = data.annotations
    elif (source / RUN_FILE).is_file():
        other = Run.open(source)
        dataset = other.open_dataset()
        upgrade(other, dataset)
        stored = load_annotations(source)
        annotations = stored
        dataset = dataset.without({*stored.status.review.excluded, *stored.status.quality.faults})
        for episode in dataset:
            stored.require_current(episode, policy.spec.external_camera)
    else:
        dataset = run.as_trained().with_datasets([source]).open_dataset()
    return dataset, annotations


def _require_same_robot(dataset: Dataset, policy: Policy) -> None:
    """Raises an error unless the dataset has the policy's cameras, state and action widths, and control rate."""
    spec = policy.spec
    if missing := set(spec.cameras) - set(dataset.cameras):
        raise ObjDreamError(
            f"{dataset.path} has no camera {missing.pop()}, which the policy needs: "
            "replay a dataset that has the policy's cameras",
            ErrorCode.INVALID_DATASET,
        )
    validate_images(spec, {camera: dataset[0].frame(camera, 0) for camera in spec.cameras})
    validate_numbers("a state", dataset[0].states[0], (len(spec.states),))
    validate_numbers("an action", dataset[0].actions[0], (len(spec.actions),))
    if abs(dataset.fps / spec.fps - 1) > 0.05:
        raise ObjDreamError(
            f"{dataset.path} has {dataset.fps:g} steps a second, but the policy was trained at {spec.fps:g}: "
            "replay a dataset that was recorded at the policy's rate",
            ErrorCode.INVALID_DATASET,
        )


def count_trained_episodes(run: Run, dataset: Dataset) -> int:
    """Returns how many of the episodes the run's policy is known to have been trained on."""
    record = EpisodeRecord.from_header(run.require(2), run.results)
    trained = {name.partition("-")[0] for name in record.trained} if record else set()
    return sum(episode.rows_hash in trained for episode in dataset)


def _phrases_only(episode: Episode, policy: Policy) -> Annotation:
    """Returns an annotation without masks, with the phrases that the policy finds in the episode's instruction."""
    book = policy.spec.phrases
    camera = policy.spec.external_camera
    phrases = book.unambiguous_phrases(episode.instruction)
    if phrases is None:
        phrases = policy.parse(episode.instruction, episode.frame(camera, 0)) if policy.perception else []
    return _unlabelled(episode, book.with_grippers(phrases), camera)


def _unlabelled(episode: Episode, objects: list[Phrase], camera: str) -> Annotation:
    labelled = np.zeros((len(episode), len(objects)), bool)
    return Annotation.from_masks(objects, camera, episode.image_size(camera), labelled, ())


def with_other_instructions(
    dataset: Dataset, annotations: Mapping[int, Annotation]
) -> tuple[list[str], dict[int, Annotation]] | None:
    """Gives each episode the instruction and the phrases of a random episode that has a different instruction.

    Returns the new instructions and annotations, or None if all the episodes have the same instruction.
    """
    texts = np.array([canonical(episode.instruction) for episode in dataset])
    rng = np.random.default_rng(0)
    if len(set(texts)) == 1:
        return None
    donors = [dataset[rng.choice(np.flatnonzero(texts != text))] for text in texts]
    return [donor.instruction for donor in donors], {
        episode.index: _unlabelled(episode, list(annotations[donor.index].objects), annotations[episode.index].camera)
        for episode, donor in zip(dataset, donors, strict=True)
    }


class ReplaySamples:
    """The frames from which a policy predicts (its origins), each with the window of earlier frames before it.

    `frames` has each origin's index among all the dataset's frames, `episodes` has its episode's position in the
    dataset, and `episode_starts` has the index of that episode's first frame.
    """

    def __init__(
        self,
        policy: Policy,
        dataset: Dataset,
        instructions: list[str],
        annotations: Mapping[int, Annotation],
        cache: Path,
    ) -> None:
        plain = {"augment": NO_AUGMENTATION, "augmentations": 1, "single_frame_share": 0, "frame_stride": 1}
        config = policy.config.model_copy(update={"stage2": policy.config.stage2.model_copy(update=plain)})
        run = Run(cache, config)
        distributed = DistributedContext()
        slots = None
        if policy.perception:
            # Forecasts are scored against annotations alone.
            slots = SlotCache(
                run, dataset, annotations, policy.perception, instructions, distributed, self_labelling=False
            )
        self.sampler = Sampler(run, dataset, policy.spec, policy.tokenizer(instructions), slots, distributed)
        self.dataset = dataset
        usable = self.sampler.timeline
        self.frames = usable[np.linspace(0, len(usable) - 1, min(MAX_ORIGINS, len(usable)), dtype=int)]
        self.episodes = self.sampler.episode_of[self.frames]
        self.episode_starts = self.sampler.bounds[self.episodes]
        if slots:
            self.valid = slots.queries.valid[self.episodes].to(policy.device)

    def __len__(self) -> int:
        return len(self.frames)

    def batch_rows(self) -> Iterator[np.ndarray]:
        """Yields positions in `self.frames`, one batch at a time."""
        return iter(np.array_split(np.arange(len(self)), -(-len(self) // BATCH_SIZE)))

    def batch(self, rows: np.ndarray, earlier: int = 0) -> PolicyBatch:
        """Returns the batch of `self.frames[rows]`, or of the frames `earlier` steps before them within the episode."""
        spec = self.sampler.spec
        first = self.episode_starts[rows]
        frame = np.maximum(self.frames[rows] - earlier, first)
        window = self.sampler.usual_windows(frame)
        draws = Augmentation.draw(NO_AUGMENTATION, np.random.default_rng(0), len(rows) * len(spec.views))
        draws = Augmentation(*(torch.unflatten(part, 0, (len(rows), -1)) for part in draws))
        window[window < first[:, None]] = -1
        zeros = np.zeros_like(frame)
        return self.sampler.batch(SampleIndices(frame, zeros, first, window, draws, zeros))
