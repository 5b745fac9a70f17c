"""What the readers of the HDF5 formats share."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from objdream.core.data.dataset import Episode
from objdream.core.data.faults import finite
from objdream.core.errors import ObjDreamError


@dataclass
class Recording:
    """What one HDF5 file holds. Its fields are those of a `Dataset`."""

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
    """Whether its orientation had to be told from its pictures."""

    def add_demos(self, data: Any, path: Path, base: int, read: Callable[[Any, int], Episode]) -> None:
        """Reads each `demo_<n>` group for itself, so that an unfinished one costs no other."""
        for number, demo in demos(data).items():
            try:
                self.episodes.append(read(demo, base + number))
            except ObjDreamError as error:
                self.faults[base + number] = str(error)
            except (OSError, KeyError, ValueError) as error:
                self.faults[base + number] = f"{path}: {demo.name} is damaged ({error}): copy the file again"


def demos(data: Any) -> dict[int, Any]:
    """Returns the `demo_<n>` groups by their number, in its order."""
    names = [name for name in data if re.fullmatch(r"demo_\d+", name)] if isinstance(data, h5py.Group) else []
    found = {int(name.removeprefix("demo_")): data[name] for name in names}
    return {number: found[number] for number in sorted(found) if isinstance(found[number], h5py.Group)}


def side_by_side(group: Any, keys: Sequence[str], path: Path, index: int) -> np.ndarray:
    """Returns float32 [T, D] from arrays of numbers that have one row for each step."""
    pieces = []
    for key in keys:
        array = group.get(key)
        name = f"{group.name}/{key}".lstrip("/")
        if not isinstance(array, h5py.Dataset):
            raise ObjDreamError(f"{path} lacks {name}, so episode {index} was not recorded to its end")
        if array.dtype.kind not in "fiub" or array.ndim not in (1, 2) or not array.size:
            raise ObjDreamError(f"{path}: {name} is {array.dtype} {list(array.shape)}, and not rows of numbers")
        pieces.append(finite(array[()].reshape(len(array), -1), path, name, index))
        if len(pieces[-1]) != len(pieces[0]):
            raise ObjDreamError(f"{path}: {name} has {len(pieces[-1])} rows, and {keys[0]} has {len(pieces[0])}")
    return np.hstack(pieces)


def require_pairs(actions: np.ndarray, states: np.ndarray, path: Path, index: int) -> None:
    if len(actions) != len(states) or len(actions) < 2:
        raise ObjDreamError(f"{path}: episode {index} has {len(actions)} actions and {len(states)} states")


def text(group: Any, key: str) -> str:
    """Returns the string in the attribute or array `key`, the first if there are several, or else an empty one."""
    value = group.attrs.get(key)
    if value is None and isinstance(array := group.get(key), h5py.Dataset) and array.dtype.kind in "OS":
        value = array[()]
    if isinstance(value, np.ndarray):
        value = value.flat[0] if value.size else None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value) if isinstance(value, str) else ""


def arm_names(side: str, joints: int) -> list[str]:
    return [*(f"{side}joint_{number}" for number in range(joints)), f"{side}gripper"]
