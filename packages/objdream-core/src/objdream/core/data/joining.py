"""Joining the datasets of one robot."""

from collections.abc import Sequence
from dataclasses import replace

from objdream.core.data.dataset import Dataset
from objdream.core.data.matching import check_sessions, in_columns_of
from objdream.core.errors import ObjDreamError

DATASET_STRIDE = 1_000_000  # episode e of the n-th dataset has the index n * DATASET_STRIDE + e


def joined(datasets: Sequence[Dataset]) -> Dataset:
    first = datasets[0]
    for dataset in datasets:
        _check_alike(first, dataset)
        check_sessions(dataset)
    datasets = [first, *(in_columns_of(first, dataset) for dataset in datasets[1:])]
    # A camera that only some episodes have cannot be a view of the policy.
    everywhere = [camera for camera in first.cameras if all(camera in each.sources for d in datasets for each in d)]
    if not everywhere:
        listed = "; ".join(f"{dataset.path} has {', '.join(dataset.cameras) or 'none'}" for dataset in datasets)
        raise ObjDreamError(f"no camera is in every episode: {listed}")
    partial = sorted({camera for dataset in datasets for each in dataset for camera in each.sources} - {*everywhere})
    if len(datasets) == 1 and not partial:
        return first
    episodes, faults = [], dict[int | str, str]()
    problems = [f"camera {camera} is not in every episode, and is left out" for camera in partial]
    for number, dataset in enumerate(datasets):
        offset = number * DATASET_STRIDE
        if dataset[-1].index >= DATASET_STRIDE and dataset is not datasets[-1]:
            raise ObjDreamError(f"{dataset.path} numbers its episodes past {DATASET_STRIDE}: name it last")
        for each in dataset:
            sources = {camera: each.sources[camera] for camera in everywhere}
            episodes.append(replace(each, index=offset + each.index, sources=sources))
        faults |= {offset + key if isinstance(key, int) else key: why for key, why in dataset.faults.items()}
        problems += [f"{dataset.path}: {problem}" for problem in dataset.problems]
    formats = ", ".join(dict.fromkeys(dataset.format for dataset in datasets))
    doubts = [doubt for dataset in datasets for doubt in dataset.doubts]
    return replace(first, format=formats, episodes=episodes, problems=problems, faults=faults, doubts=doubts)


def _check_alike(first: Dataset, other: Dataset) -> None:
    """One policy drives one robot at one rate."""
    widths = {(each.actions.shape[1], each.states.shape[1]) for each in (first[0], *other)}
    where = f"the episodes of {first.path}" if other is first else f"{first.path} and {other.path}"
    if len(widths) > 1:
        raise ObjDreamError(f"{where} differ in action and state widths, {sorted(widths)}: train one robot at a time")
    if abs(other.fps / first.fps - 1) > 0.01:
        raise ObjDreamError(
            f"{where} have different frame rates, {first.fps:g} and {other.fps:g}: train them apart, or "
            "--set data.fps if one is mislabelled"
        )
    if first.robot and other.robot and first.robot.casefold() != other.robot.casefold():
        raise ObjDreamError(
            f"{where} are of different robots, {first.robot} and {other.robot}: train them apart, or "
            "--set data.robot=NAME if they are one"
        )
    if first.conventions.gripper != other.conventions.gripper:
        raise ObjDreamError(f"{where} open and close the gripper with different values: train them apart")
