"""Reads a folder of HDF5 files as one dataset, with the reader of their format."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import h5py

from objdream.core.config.schema import DataConfig
from objdream.core.data.dataset import Dataset, is_named
from objdream.core.data.faults import reading
from objdream.core.data.formats import aloha, libero, robomimic, robotwin
from objdream.core.data.formats.hdf5_parts import Recording
from objdream.core.data.formats.libero_orientation import orientation_doubt
from objdream.core.errors import ObjDreamError

TASK_STRIDE = 1000  # episode e of the n-th task has the index n * TASK_STRIDE + e
# LIBERO's layout is a special case of robomimic's, so it comes first.
FORMATS = {"LIBERO": libero, "RoboTwin": robotwin, "ALOHA": aloha, "robomimic": robomimic}
ONE_EPISODE_A_FILE = ("RoboTwin", "ALOHA")


def read_hdf5(root: Path, files: Sequence[Path], config: DataConfig) -> Dataset:
    recordings: dict[Path, Recording] = {}
    faults: dict[int | str, str] = {}
    kinds: set[str] = set()
    tasks: dict[Path, int] = {}
    for path in files:
        number = re.fullmatch(r"episode_?(\d+)", path.stem)
        base = TASK_STRIDE * tasks.setdefault(path.parent if number else path, len(tasks))
        index = base + int(number[1]) if number else base
        try:
            with reading(path, "cannot be read as HDF5", KeyError, TypeError, RuntimeError), h5py.File(path) as file:
                kind = _format(file, path)
                kinds.add(kind)
                recordings[path] = FORMATS[kind].read(file, path, index if kind in ONE_EPISODE_A_FILE else base, config)
                faults |= recordings[path].faults
        except ObjDreamError as error:
            faults[index if number else str(path)] = str(error)
    if len(kinds) > 1:
        first, second, *_ = (kind for kind in FORMATS if kind in kinds)
        raise ObjDreamError(
            f"{root} holds both {first} and {second} files, whose robots differ: name the folder of one"
        )
    if (config.action or config.state) and kinds - {"robomimic"}:
        raise ObjDreamError(
            f"{root} is {min(kinds)} HDF5, which fixes its columns: leave data.action and data.state unset"
        )
    recordings = {path: recording for path, recording in recordings.items() if recording.episodes}
    if not recordings:
        return Dataset(root, "HDF5", 1, [], faults=faults)  # it raises the first fault
    dataset = _joined(root, f"{min(kinds)} HDF5", recordings, faults, config)
    dataset = _with_needed_cameras(dataset, config)
    return aloha.with_grippers(dataset) if kinds == {"ALOHA"} else dataset


def _format(file: h5py.File, path: Path) -> str:
    for kind, reader in FORMATS.items():
        if reader.matches(file):
            return kind
    found = ", ".join(list(file)[:8]) or "nothing"
    raise ObjDreamError(
        f"{path} holds {found}, and is in none of the layouts of {', '.join(FORMATS)}: convert it to LeRobot"
    )


def _joined(
    root: Path, name: str, recordings: dict[Path, Recording], faults: dict[int | str, str], config: DataConfig
) -> Dataset:
    (first_path, first), *others = recordings.items()
    for path, recording in others:
        if recording.fps != first.fps and not config.fps:
            raise ObjDreamError(
                f"{first_path} and {path} have different frame rates, {first.fps:g} and {recording.fps:g}: train "
                "them apart, or --set data.fps if one is mislabelled"
            )
        if (recording.action_names, recording.state_names) != (first.action_names, first.state_names):
            raise ObjDreamError(f"{first_path} and {path} have different actions or states: name the files of one kind")
        if recording.robot != first.robot and not config.robot:
            raise ObjDreamError(
                f"{first_path} and {path} are of different robots, {first.robot} and {recording.robot}: train them "
                "apart, or --set data.robot=NAME if they are one"
            )
    doubts = _settle_orientations(recordings)
    episodes = [episode for recording in recordings.values() for episode in recording.episodes]
    if len({episode.index for episode in episodes}) < len(episodes):
        raise ObjDreamError(f"a task in {root} has over {TASK_STRIDE} episodes: name each task as a dataset of its own")
    return Dataset(
        root,
        name,
        first.fps,
        sorted(episodes, key=lambda episode: episode.index),
        list(dict.fromkeys(problem for recording in recordings.values() for problem in recording.problems)),
        faults,
        doubts,
        robot=first.robot,
        action_names=first.action_names,
        state_names=first.state_names,
        external=next((recording.external for recording in recordings.values() if recording.external), None),
    )


def _settle_orientations(recordings: dict[Path, Recording]) -> list[str]:
    """Gives a file whose pictures tell nothing the orientation of all others in its folder. Returns the doubts."""
    doubts = []
    for path, recording in recordings.items():
        if recording.is_orientation_known:
            continue
        known = [own for other, own in recordings.items() if own.is_orientation_known and other.parent == path.parent]
        # An original says nothing of how a regenerated file beside it was turned.
        conventions = {own.episodes[0].conventions for own in known if own.is_regenerated}
        if len(conventions) == 1:
            shared = conventions.pop()
            recording.episodes = [replace(episode, conventions=shared) for episode in recording.episodes]
        else:
            doubts.append(orientation_doubt(path, "upside_down"))
    return doubts[:1]


def _with_needed_cameras(dataset: Dataset, config: DataConfig) -> Dataset:
    """Leaves out the episodes that lack a camera which is asked for, rather than that camera."""
    cameras = {camera for episode in dataset for camera in episode.sources}
    names = [*config.cameras, config.camera or dataset.external]
    needed = {camera for camera in cameras if any(is_named(camera, name) for name in names)}
    faults = {
        episode.index: f"episode {episode.index} of {dataset.path} lacks camera {min(lacking)}, which others have"
        for episode in dataset
        if (lacking := needed - episode.sources.keys() or (set() if episode.sources else cameras))
    }
    return dataset.with_faults(faults)
