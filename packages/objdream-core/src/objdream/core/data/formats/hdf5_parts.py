"""Classes and helpers that the readers of the HDF5 layouts have in common."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from objdream.core.data.dataset import Episode
from objdream.core.data.faults import finite_float32
from objdream.core.errors import ErrorCode, ObjDreamError


@dataclass
class Recording:
    """The contents of one HDF5 file. Fields that `Dataset` also has mean the same here."""

    fps: float
    robot: str | None = None
    external: str | None = None
    action_names: Sequence[str] = ()
    state_names: Sequence[str] = ()
    episodes: list[Episode] = field(default_factory=list)
    faults: dict[int | str, str] = field(default_factory=dict)
    problems: Sequence[str] = ()
    is_orientation_known: bool = True
    is_regenerated: bool = False
    """Whether this is a regenerated LIBERO file, whose orientation must be inferred from its images."""

    def add_demos(self, data: Any, path: Path, base: int, read: Callable[[Any, int], Episode]) -> None:
        """Reads each `demo_<n>` group as episode `base + n`. A group that cannot be read is listed in `faults`.

        `data` is the HDF5 group that holds them. `read` takes one demonstration's group and its episode index.
        """
        for number, demo in demo_groups(data).items():
            try:
                self.episodes.append(read(demo, base + number))
            except ObjDreamError as error:
                self.faults[base + number] = str(error)
            except (OSError, KeyError, ValueError) as error:
                self.faults[base + number] = f"{path}: {demo.name} is damaged ({error}): copy the file again"


def demo_groups(data: Any) -> dict[int, Any]:
    """Returns the `demo_<n>` groups by their number, in increasing order."""
    names = [name for name in data if re.fullmatch(r"demo_\d+", name)] if isinstance(data, h5py.Group) else []
    found = {int(name.removeprefix("demo_")): data[name] for name in names}
    return {number: found[number] for number in sorted(found) if isinstance(found[number], h5py.Group)}


def read_arrays(group: Any, keys: Sequence[str], path: Path, index: int) -> np.ndarray:
    """Reads the numeric arrays named by `keys`, which have T rows each, and concatenates them to float32 [T, D].

    The file's `path` and the episode's `index` are used only in error messages.
    """
    pieces = []
    for key in keys:
        array = group.get(key)
        name = f"{group.name}/{key}".lstrip("/")
        if not isinstance(array, h5py.Dataset):
            raise ObjDreamError(
                f"{path} lacks {name} for episode {index}: the recording was perhaps cut short, or uses other names: "
                "record the episode again, or store the array under that name",
                ErrorCode.DAMAGED_FILE,
            )
        if array.dtype.kind not in "fiub" or array.ndim not in (1, 2) or not array.size:
            raise ObjDreamError(
                f"{path}: {name} is {array.dtype} {list(array.shape)}, and not rows of numbers: "
                "store it as a numeric array with one row for each step",
                ErrorCode.INVALID_DATASET,
            )
        pieces.append(finite_float32(array[()].reshape(len(array), -1), path, name, index))
        if len(pieces[-1]) != len(pieces[0]):
            raise ObjDreamError(
                f"{path}: {name} has {len(pieces[-1])} rows, and {keys[0]} has {len(pieces[0])}: "
                "give both arrays one row for each step",
                ErrorCode.INVALID_DATASET,
            )
    return np.hstack(pieces)


def check_lengths(actions: np.ndarray, states: np.ndarray, path: Path, index: int) -> None:
    """Raises an error unless an episode has as many actions as states, and at least two of each."""
    if len(actions) != len(states) or len(actions) < 2:
        raise ObjDreamError(
            f"{path}: episode {index} has {len(actions)} actions and {len(states)} states: "
            "record one action and one state for each step, and at least two steps",
            ErrorCode.INVALID_DATASET,
        )


def read_string(group: Any, key: str) -> str:
    """Returns the string in the attribute or array `key`, the first if there are several, or "" if there is none."""
    value = group.attrs.get(key)
    if value is None and isinstance(array := group.get(key), h5py.Dataset) and array.dtype.kind in "OS":
        value = array[()]
    if isinstance(value, np.ndarray):
        value = value.flat[0] if value.size else None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value) if isinstance(value, str) else ""


def arm_names(side: str, joints: int) -> list[str]:
    """Returns the names of one arm's joints and gripper, each starting with `side`."""
    return [*(f"{side}joint_{number}" for number in range(joints)), f"{side}gripper"]
