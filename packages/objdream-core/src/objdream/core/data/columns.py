"""Which of a LeRobot dataset's columns are its action and state, and reading them as numbers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from objdream.core.data.faults import finite
from objdream.core.errors import ObjDreamError, suggest

USUAL_COLUMNS = {"action": ("action", "actions"), "state": ("observation.state", "state")}


class Feature(BaseModel):
    """An entry of `meta/info.json`."""

    dtype: str
    names: Any = None
    info: dict[str, Any] | None = None

    @property
    def is_numeric(self) -> bool:
        return self.dtype.startswith(("float", "int", "uint", "bool"))

    def flat_names(self) -> list[str]:
        """Writers give a list, a list in a list, or a list under a key such as "motors"."""
        names = list(self.names.values()) if isinstance(self.names, dict) else self.names or []
        return [str(name) for entry in names for name in (entry if isinstance(entry, list) else [entry])]


class Group(BaseModel):
    """A named slice in GR00T's `meta/modality.json`."""

    start: int
    end: int
    original_key: str | None = None


class Part(NamedTuple):
    column: str
    span: slice = slice(None)


def choose_parts(
    features: Mapping[str, Feature], groups: Mapping[str, Group], role: str, chosen: Sequence[str]
) -> list[Part]:
    """The `chosen` columns or groups, or else the usual column."""
    # Only numbers are ever read: other columns can hold pickles.
    known = {name: Part(name) for name, feature in features.items() if feature.is_numeric}
    usual = [name for name in USUAL_COLUMNS[role] if name in known][:1]
    for name, group in groups.items():
        if (column := group.original_key or USUAL_COLUMNS[role][0]) in known:
            known.setdefault(f"{role}.{name}", Part(column, slice(group.start, group.end)))
    for name in chosen:
        if name not in known:
            raise ObjDreamError(f"data.{role}: there is no numeric column {name!r}: {suggest(name, known)}")
    if not (chosen or usual):
        candidates = ", ".join([name for name in known if role in name] or known)
        raise ObjDreamError(f"no column is clearly the {role}: choose with --set data.{role}=A,B from {candidates}")
    return [known[name] for name in chosen or usual]


def matrix(rows: pa.Table, parts: Sequence[Part], path: Path, episode: int) -> np.ndarray:
    """float32 [T, D]: the parts side by side."""
    pieces = []
    for name, span in parts:
        values = rows[name].combine_chunks()
        while pa.types.is_nested(values.type) and hasattr(values, "value_lengths") and _is_even(values):
            values = values.flatten()
        if not (pa.types.is_primitive(values.type) and len(values)):
            raise ObjDreamError(f"{path}: the rows of {name} in episode {episode} are not numbers of one width")
        numbers = values.to_numpy(zero_copy_only=False).reshape(len(rows), -1)
        pieces.append(finite(numbers[:, span], path, name, episode))
    return np.concatenate(pieces, axis=1)


def _is_even(lists: Any) -> bool:
    if lists.null_count or pa.types.is_fixed_size_list(lists.type):
        return not lists.null_count
    lengths = np.diff(lists.offsets)
    return bool((lengths == lengths[:1]).all())
