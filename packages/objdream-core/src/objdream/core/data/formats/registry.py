"""Chooses the format of a dataset, among the built-in formats and those of the entry-point group `objdream.formats`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from objdream.core.config.schema import DataConfig
from objdream.core.data.dataset import Dataset
from objdream.core.data.formats.lerobot import is_lerobot, read_lerobot
from objdream.core.errors import ErrorCode, ObjDreamError, first_line
from objdream.core.plugins import load_plugin, plugin_names
from objdream.core.utils.hub import LEROBOT_INFO

HDF5_PATTERNS = ("[!.]*.hdf5", "[!.]*.h5")
# RoboTwin's files are <task>/<config>/data/episode0.hdf5, or one folder deeper in its current layout.
HDF5_DEPTHS = (range(4), range(4, 6))


@dataclass(frozen=True)
class DatasetFormat:
    """A way of storing demonstrations. An entry point in the group `objdream.formats` names one of these."""

    matches: Callable[[Path], bool]
    """A quick test of whether a file or folder is in this format."""
    read: Callable[[Path, DataConfig], Dataset]
    """The function that reads the dataset at a path, given the `data` settings."""


def read_dataset(path: Path, config: DataConfig) -> Dataset:
    """Reads a file or folder with the first format that matches it."""
    for dataset_format in _formats():
        if dataset_format.matches(path):
            dataset = dataset_format.read(path, config)
            _check_episodes(dataset)
            return dataset
    message = f"{path} is not a dataset: it has neither LeRobot's {LEROBOT_INFO} nor HDF5 files"
    if names := plugin_names("formats"):
        message += f", and no format plug-in ({', '.join(names)}) recognises it"
    if inner := sorted(str(file.parents[1]) for file in path.glob(f"*/{LEROBOT_INFO}")):
        message += f": name the datasets inside it, such as {inner[0]}"
    raise ObjDreamError(message, ErrorCode.INVALID_DATASET)


def _formats() -> Iterator[DatasetFormat]:
    """Yields the formats in the order in which they are tried. A built-in format is found without loading plug-ins."""
    yield DatasetFormat(is_lerobot, read_lerobot)
    yield DatasetFormat(_is_known_hdf5, _read_hdf5)
    yield from map(_load_format, plugin_names("formats"))
    # The HDF5 reader also takes files that no format recognises, because it can say what is wrong with each of them.
    yield DatasetFormat(lambda path: bool(_hdf5_files(path)), _read_hdf5)


def _load_format(name: str) -> DatasetFormat:
    try:
        plugin = load_plugin("formats", name)
    except (ImportError, AttributeError) as error:
        raise ObjDreamError(
            f"the format plug-in {name!r} cannot be loaded ({first_line(error)}): repair or uninstall its package",
            ErrorCode.NOT_INSTALLED,
        ) from error
    if not isinstance(plugin, DatasetFormat):
        raise ObjDreamError(f"the entry point of the format plug-in {name!r} must name a DatasetFormat")
    return plugin


def _check_episodes(dataset: Dataset) -> None:
    """Raises an error unless the episodes' indices increase, and their actions and states are float32 [T, D]."""
    reader = f"the {dataset.format} reader of {dataset.path}"
    if any(first.index >= second.index for first, second in pairwise(dataset)):
        raise ObjDreamError(f"{reader} must return episodes in increasing order of index", ErrorCode.INVALID_DATASET)
    for episode in dataset:
        arrays = (episode.actions, episode.states)
        if any(array.ndim != 2 or array.dtype != np.float32 or len(array) != len(episode) for array in arrays):
            found = " and ".join(f"{array.dtype} {list(array.shape)}" for array in arrays)
            raise ObjDreamError(
                f"{reader} must return float32 actions [T, A] and states [T, S], but episode {episode.index} "
                f"has {found}",
                ErrorCode.INVALID_DATASET,
            )


def _hdf5_files(path: Path) -> list[Path]:
    """Returns `path` itself if it is a file, and otherwise the HDF5 files under it."""
    if path.is_file():
        return [path]
    for depths in HDF5_DEPTHS:
        patterns = ["*/" * depth + name for depth in depths for name in HDF5_PATTERNS]
        if files := sorted(file for pattern in patterns for file in path.glob(pattern)):
            return files
    return []


def _is_known_hdf5(path: Path) -> bool:
    """Returns whether the first HDF5 file at `path` has one of the built-in layouts."""
    from objdream.core.data.formats.hdf5 import has_known_layout  # Importing h5py is slow.

    files = _hdf5_files(path)
    return bool(files) and has_known_layout(files[0])


def _read_hdf5(path: Path, config: DataConfig) -> Dataset:
    from objdream.core.data.formats.hdf5 import read_hdf5  # Importing h5py is slow.

    return read_hdf5(path, _hdf5_files(path), config)
