"""Reads HDF5 files as one dataset, using the reader for their layout: LIBERO, RoboTwin, ALOHA or robomimic."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import h5py

from objdream.core.config.schema import DataConfig
from objdream.core.data.dataset import Dataset, camera_has_name
from objdream.core.data.faults import reading
from objdream.core.data.formats import aloha, libero, robomimic, robotwin
from objdream.core.data.formats.hdf5_parts import Recording
from objdream.core.data.formats.libero_orientation import orientation_doubt
from objdream.core.errors import ErrorCode, ObjDreamError

TASK_STRIDE = 1000  # Episode e of the n-th task gets the index n * TASK_STRIDE + e.
# LIBERO's layout is a special case of robomimic's, so it comes first.
LAYOUTS = {"LIBERO": libero, "RoboTwin": robotwin, "ALOHA": aloha, "robomimic": robomimic}
ONE_EPISODE_PER_FILE = ("RoboTwin", "ALOHA")
_READ_ERRORS = (KeyError, TypeError, RuntimeError)


def has_known_layout(path: Path) -> bool:
    """Returns whether a file is readable HDF5 in one of the `LAYOUTS`."""
    with suppress(OSError, ValueError, *_READ_ERRORS), h5py.File(path) as file:
        return any(reader.matches(file) for reader in LAYOUTS.values())
    return False


def read_hdf5(root: Path, files: Sequence[Path], config: DataConfig) -> Dataset:
    """Reads the `files` of the dataset at `root`. A file or episode that cannot be read is listed in `faults`."""
    recordings: dict[Path, Recording] = {}
    faults: dict[int | str, str] = {}
    layouts: set[str] = set()
    tasks: dict[Path, int] = {}
    for path in files:
        number = re.fullmatch(r"episode_?(\d+)", path.stem)
        base = TASK_STRIDE * tasks.setdefault(path.parent if number else path, len(tasks))
        index = base + int(number[1]) if number else base
        try:
            with reading(path, "cannot be read as HDF5", *_READ_ERRORS), h5py.File(path) as file:
                layout = _layout(file, path)
                layouts.add(layout)
                first_index = index if layout in ONE_EPISODE_PER_FILE else base
                recordings[path] = LAYOUTS[layout].read(file, path, first_index, config)
                faults |= recordings[path].faults
        except ObjDreamError as error:
            faults[index if number else str(path)] = str(error)
    if len(layouts) > 1:
        first, second, *_ = (layout for layout in LAYOUTS if layout in layouts)
        raise ObjDreamError(
            f"{root} holds both {first} and {second} files, whose robots differ: name a folder with only one kind",
            ErrorCode.INVALID_DATASET,
        )
    if (config.action or config.state) and layouts - {"robomimic"}:
        raise ObjDreamError(
            f"{root} is {min(layouts)} HDF5, whose columns cannot be chosen: leave data.action and data.state unset",
            ErrorCode.INVALID_SETTING,
        )
    recordings = {path: recording for path, recording in recordings.items() if recording.episodes}
    if not recordings:
        return Dataset(root, "HDF5", 1, [], faults=faults)  # With no episodes, this raises the first fault.
    dataset = _join_recordings(root, f"{min(layouts)} HDF5", recordings, faults, config)
    dataset = _with_needed_cameras(dataset, config)
    return aloha.with_grippers(dataset) if layouts == {"ALOHA"} else dataset


def _layout(file: h5py.File, path: Path) -> str:
    """Returns the name of an open file's layout."""
    for layout, reader in LAYOUTS.items():
        if reader.matches(file):
            return layout
    found = ", ".join(list(file)[:8]) or "nothing"
    raise ObjDreamError(
        f"{path} holds {found}, and is in none of the layouts of {', '.join(LAYOUTS)}: convert it to LeRobot, "
        "or install a plug-in for its format",
        ErrorCode.INVALID_DATASET,
    )


def _join_recordings(
    root: Path, name: str, recordings: dict[Path, Recording], faults: dict[int | str, str], config: DataConfig
) -> Dataset:
    """Joins the files' episodes into one dataset, after checking that they are of one robot at one rate."""
    (first_path, first), *others = recordings.items()
    for path, recording in others:
        if recording.fps != first.fps and not config.fps:
            raise ObjDreamError(
                f"{first_path} and {path} have different frame rates, {first.fps:g} and {recording.fps:g}: train "
                "a separate policy on each, or add --set data.fps=HZ if one is mislabelled",
                ErrorCode.INVALID_DATASET,
            )
        if (recording.action_names, recording.state_names) != (first.action_names, first.state_names):
            raise ObjDreamError(
                f"{first_path} and {path} have different actions or states: name the files of one kind",
                ErrorCode.INVALID_DATASET,
            )
        if recording.robot != first.robot and not config.robot:
            raise ObjDreamError(
                f"{first_path} and {path} are of different robots, {first.robot} and {recording.robot}: train a "
                "separate policy on each, or add --set data.robot=NAME if they are the same robot",
                ErrorCode.INVALID_DATASET,
            )
    doubts = _settle_orientations(recordings)
    episodes = [episode for recording in recordings.values() for episode in recording.episodes]
    if len({episode.index for episode in episodes}) < len(episodes):
        raise ObjDreamError(
            f"two episodes in {root} get the same index, as happens if a task has over {TASK_STRIDE} episodes or two "
            "files have the same number: name each task as a separate dataset, or renumber the files",
            ErrorCode.INVALID_DATASET,
        )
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
    """Gives each file of unknown orientation the one that the regenerated LIBERO files in its folder agree on.

    The recordings are changed in place. The result is empty, or is one message that asks for `data.orientation` if
    any file's orientation is still unknown.
    """
    doubts = []
    for path, recording in recordings.items():
        if recording.is_orientation_known:
            continue
        neighbours = [other for other_path, other in recordings.items() if other_path.parent == path.parent]
        # An original file does not show how a regenerated file beside it was turned.
        conventions = {
            other.episodes[0].conventions for other in neighbours if other.is_orientation_known and other.is_regenerated
        }
        if len(conventions) == 1:
            shared = conventions.pop()
            recording.episodes = [replace(episode, conventions=shared) for episode in recording.episodes]
        else:
            doubts.append(orientation_doubt(path, "upside_down"))
    return doubts[:1]


def _with_needed_cameras(dataset: Dataset, config: DataConfig) -> Dataset:
    """Leaves out the episodes that lack the external camera, a camera in `data.cameras`, or all cameras.

    Otherwise `join_datasets` would drop that camera from every episode.
    """
    cameras = {camera for episode in dataset for camera in episode.sources}
    names = [*config.cameras, config.camera or dataset.external]
    needed = {camera for camera in cameras if any(camera_has_name(camera, name) for name in names)}
    faults = {}
    for episode in dataset:
        lacking = (needed - episode.sources.keys()) if episode.sources else (needed or cameras)
        if lacking:
            faults[episode.index] = (
                f"episode {episode.index} of {dataset.path} lacks camera {min(lacking)}, which others have"
            )
    return dataset.with_faults(faults)
