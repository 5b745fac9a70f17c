"""Chooses the columns of a LeRobot dataset that form its action and state, names their dimensions and reads them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from objdream.core.data.faults import finite_float32, reading
from objdream.core.errors import ErrorCode, ObjDreamError, suggest

USUAL_COLUMNS = {"action": ("action", "actions"), "state": ("observation.state", "state")}


class Feature(BaseModel):
    """The description of one column or camera, from the `features` of `meta/info.json`."""

    dtype: str = ""
    names: Any = None
    info: Any = None
    video_info: Any = None

    @property
    def is_numeric(self) -> bool:
        return self.dtype.startswith(("float", "int", "uint", "bool", "double"))

    @property
    def is_depth(self) -> bool:
        return any(str(value).lower() in ("true", "1") for value in self.details("is_depth_map"))

    def details(self, name: str) -> list[Any]:
        """Returns every value of a camera property such as `fps` in `info` and `video_info`. Tools use either."""
        tables = [table for table in (self.info, self.video_info) if isinstance(table, dict)]
        return [value for table in tables for key, value in table.items() if key.rpartition(".")[2] == name]

    def flat_names(self) -> list[str]:
        """Returns the names of the dimensions as a flat list.

        Tools store them as a list, a nested list, a list under a key such as "motors", or a map from name to position.
        """
        names = self.names or []
        if isinstance(names, dict):
            is_numbered = all(isinstance(value, int) for value in names.values())
            names = sorted(names, key=names.__getitem__) if is_numbered else list(names.values())
        entries = names if isinstance(names, list) else [names]
        return [str(name) for entry in entries for name in (entry if isinstance(entry, list) else [entry])]


class ModalityGroup(BaseModel):
    """A named slice in GR00T's `meta/modality.json`."""

    start: int
    end: int
    original_key: str | None = None
    absolute: bool = True
    rotation_type: str | None = None


class ColumnSlice(NamedTuple):
    """A column, or a slice of its dimensions, that forms part of the action or the state."""

    column: str
    span: slice = slice(None)


def choose_parts(
    features: Mapping[str, Feature], groups: Mapping[str, ModalityGroup], role: str, chosen: Sequence[str]
) -> list[ColumnSlice]:
    """Returns the `chosen` columns or groups for the `role` ("action" or "state"), or else the usual column."""
    # Only numeric columns are ever read, because other columns can hold pickles.
    known = {name: ColumnSlice(name) for name, feature in features.items() if feature.is_numeric}
    usual = [name for name in USUAL_COLUMNS[role] if name in known][:1]
    for name, group in groups.items():
        if (column := group.original_key or USUAL_COLUMNS[role][0]) in known:
            known.setdefault(f"{role}.{name}", ColumnSlice(column, slice(group.start, group.end)))
    for name in chosen:
        if name not in known:
            raise ObjDreamError(
                f"data.{role}: there is no numeric column {name!r}: {suggest(name, known)}", ErrorCode.INVALID_SETTING
            )
    if not (chosen or usual):
        candidates = ", ".join([name for name in known if role in name] or known)
        raise ObjDreamError(
            f"no column is clearly the {role}: choose with --set data.{role}=A,B from {candidates}",
            ErrorCode.INVALID_DATASET,
        )
    return [known[name] for name in chosen or usual]


def column_names(
    column: str, width: int, feature: Feature, groups: Mapping[str, ModalityGroup], role: str
) -> list[str]:
    """Returns a name for each dimension of a column. A dimension that has no name gets an empty string.

    `width` is the column's number of dimensions, and `role` is "action" or "state". The names come from `feature`, or
    from the `groups` of GR00T's `modality.json` where `feature` has only placeholders.
    """
    declared = feature.flat_names()
    if len(declared) != width:
        declared = [""] * width
    # GR00T's tools name dimensions "motor_0" and so on, and give their meaning only in the groups.
    names = list(declared)
    for title, group in groups.items():
        if (group.original_key or USUAL_COLUMNS[role][0]) != column:
            continue
        dimensions = range(width)[group.start : group.end]
        is_quaternion = group.rotation_type == "quaternion" and len(dimensions) == 4
        title = title if group.absolute or "delta" in title else f"delta_{title}"
        for position, dimension in enumerate(dimensions):
            if declared[dimension].rstrip("0123456789_") in ("", "motor", role):
                names[dimension] = f"{title}_{('qw', 'qx', 'qy', 'qz')[position] if is_quaternion else position}"
    if column in USUAL_COLUMNS[role]:
        return names
    title = column.removeprefix("observation.").removeprefix(f"{role}s.").removeprefix(f"{role}.")
    for position, name in enumerate(names):
        if title not in name:
            names[position] = f"{title}_{name or position}" if width > 1 else title
    return names


def read_matrix(rows: pa.Table, parts: Sequence[ColumnSlice], path: Path, episode: int) -> np.ndarray:
    """Reads `parts` from an episode's rows and concatenates them to float32 [T, D]."""
    pieces = [
        finite_float32(read_column(rows, name, path, episode)[:, span], path, name, episode) for name, span in parts
    ]
    return np.concatenate(pieces, axis=1)


def read_column(rows: pa.Table, name: str, path: Path, episode: int | str) -> np.ndarray:
    """Reads a column of numbers, or of lists of numbers, as an array [T, D]. `path` and `episode` are for errors."""
    values = rows[name].combine_chunks()
    while pa.types.is_nested(values.type) and hasattr(values, "value_lengths") and _is_even(values):
        values = values.flatten()
    if not (pa.types.is_primitive(values.type) and len(values)):
        raise ObjDreamError(
            f"{path}: the rows of {name} in episode {episode} are not numbers of one width: "
            "give every row the same count of numbers",
            ErrorCode.INVALID_DATASET,
        )
    return values.to_numpy(zero_copy_only=False).reshape(len(rows), -1)


def _is_even(lists: Any) -> bool:
    """Returns whether all lists in an Arrow array are present and have the same length."""
    if lists.null_count or pa.types.is_fixed_size_list(lists.type):
        return not lists.null_count
    lengths = np.diff(lists.offsets)
    return bool((lengths == lengths[:1]).all())


def parquet_files(folder: Path) -> list[Path]:
    return sorted(folder.rglob("[!.]*.parquet"), key=str)


def read_parquet(path: Path, needed: Sequence[str], is_wanted: Callable[[str], bool]) -> pa.Table:
    """Reads the `needed` columns, which must exist, and any others for which `is_wanted` returns true."""
    with reading(path, "cannot be read as parquet", pa.ArrowException), pq.ParquetFile(path, pre_buffer=False) as file:
        names = file.schema_arrow.names
        if missing := [name for name in needed if name not in names]:
            raise ObjDreamError(
                f"{path} has no column {missing[0]!r}: add that column to the file", ErrorCode.INVALID_DATASET
            )
        return file.read([name for name in names if name in needed or is_wanted(name)], use_threads=False)
