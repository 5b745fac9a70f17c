"""Joins several datasets of one robot into one dataset."""

from collections.abc import Sequence
from dataclasses import replace

from objdream.core.data.dataset import Dataset
from objdream.core.data.matching import check_sessions, match_columns
from objdream.core.errors import ErrorCode, ObjDreamError

DATASET_STRIDE = 1_000_000  # Episode e of the n-th dataset gets the index n * DATASET_STRIDE + e.
RATE_TOLERANCE = 0.01  # Frame rates that differ by at most this fraction count as equal.


def join_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Returns one dataset with the episodes of all `datasets`, and only the cameras that every episode has.

    Episode e of dataset n gets the index `n * DATASET_STRIDE + e`, and named columns are put in the first dataset's
    order. Raises an error if the datasets differ in robot, frame rate, action or state width, units or gripper
    convention, or if no camera is in every episode.
    """
    first = datasets[0]
    for dataset in datasets:
        _check_alike(first, dataset)
        check_sessions(dataset)
    datasets = [first, *(match_columns(first, dataset) for dataset in datasets[1:])]
    # A camera that only some episodes have cannot be a view of the policy.
    camera_sets = [episode.sources.keys() for dataset in datasets for episode in dataset]
    common_cameras = [camera for camera in first.cameras if all(camera in cameras for cameras in camera_sets)]
    if not common_cameras:
        listed = "; ".join(f"{dataset.path} has {', '.join(dataset.cameras) or 'none'}" for dataset in datasets)
        raise ObjDreamError(f"no camera is in every episode: {listed}", ErrorCode.INVALID_DATASET)
    partial_cameras = sorted({camera for cameras in camera_sets for camera in cameras} - {*common_cameras})
    if len(datasets) == 1 and not partial_cameras:
        return first
    episodes = []
    faults: dict[int | str, str] = {}
    problems = [f"camera {camera} is not in every episode, and is left out" for camera in partial_cameras]
    for number, dataset in enumerate(datasets):
        offset = number * DATASET_STRIDE
        if dataset[-1].index >= DATASET_STRIDE and dataset is not datasets[-1]:
            raise ObjDreamError(f"{dataset.path} numbers its episodes past {DATASET_STRIDE}: name that dataset last")
        for episode in dataset:
            sources = {camera: episode.sources[camera] for camera in common_cameras}
            episodes.append(replace(episode, index=offset + episode.index, sources=sources))
        faults |= {offset + key if isinstance(key, int) else key: reason for key, reason in dataset.faults.items()}
        problems += [f"{dataset.path}: {problem}" for problem in dataset.problems]
    formats = ", ".join(dict.fromkeys(dataset.format for dataset in datasets))
    doubts = [doubt for dataset in datasets for doubt in dataset.doubts]
    return replace(first, format=formats, episodes=episodes, problems=problems, faults=faults, doubts=doubts)


def _check_alike(first: Dataset, other: Dataset) -> None:
    """Raises an error unless both datasets have the same robot, rate, action and state widths and gripper values."""
    widths = {(episode.actions.shape[1], episode.states.shape[1]) for episode in (first[0], *other)}
    where = f"the episodes of {first.path}" if other is first else f"{first.path} and {other.path}"
    if len(widths) > 1:
        raise ObjDreamError(
            f"{where} differ in action and state widths, {sorted(widths)}: train one robot at a time",
            ErrorCode.INVALID_DATASET,
        )
    if abs(other.fps / first.fps - 1) > RATE_TOLERANCE:
        raise ObjDreamError(
            f"{where} have different frame rates, {first.fps:g} and {other.fps:g}: train a separate policy on each, "
            "or add --set data.fps=HZ if one is mislabelled",
            ErrorCode.INVALID_DATASET,
        )
    if first.robot and other.robot and first.robot.casefold() != other.robot.casefold():
        raise ObjDreamError(
            f"{where} are of different robots, {first.robot} and {other.robot}: train a separate policy on each, "
            "or add --set data.robot=NAME if they are the same robot",
            ErrorCode.INVALID_DATASET,
        )
    if first.conventions.gripper != other.conventions.gripper:
        raise ObjDreamError(
            f"{where} open and close the gripper with different values: train a separate policy on each",
            ErrorCode.INVALID_DATASET,
        )
