"""Per-frame arrays that are computed once and kept in the run folder, named by what made them."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

from objdream.core.files import atomic, digest, remove, require_room
from objdream.core.nn.team import Team
from objdream.core.progress import progress
from objdream.core.run import Run


def cached(
    run: Run,
    team: Team,
    name: str,
    key: object,
    rows: Mapping[str, int],
    pieces: Callable[[], Iterable[Mapping[str, np.ndarray]]],
) -> dict[str, np.ndarray]:
    """Memory-mapped arrays of the given `rows`. If they are not on disk, `pieces()` yields them a few at a time."""
    folder = run.folder / "cache" / name / digest(key)
    if team.leads and not folder.exists():
        remove(folder.parent)  # what other settings made
        with atomic(folder) as partial, progress(f"Caching {name}", sum(rows.values())) as advance:
            partial.mkdir()
            arrays: dict[str, np.memmap] = {}
            filled = dict.fromkeys(rows, 0)
            for piece in pieces():
                arrays = arrays or _allocate(partial, piece, rows)
                for field, values in piece.items():
                    arrays[field][filled[field] : filled[field] + len(values)] = values
                    filled[field] += len(values)
                    advance(len(values))
            for array in arrays.values():
                array.flush()
    team.wait()
    return {field: np.load(folder / f"{field}.npy", mmap_mode="r") for field in rows}


def _allocate(folder: Path, piece: Mapping[str, np.ndarray], rows: Mapping[str, int]) -> dict[str, np.memmap]:
    shapes = {field: (rows[field], *values.shape[1:]) for field, values in piece.items()}
    needed = sum(math.prod(shapes[field]) * values.itemsize for field, values in piece.items())
    # A memory map that meets a full disk kills the process without a word.
    require_room(folder, needed)
    return {
        field: np.lib.format.open_memmap(folder / f"{field}.npy", "w+", values.dtype, shapes[field])
        for field, values in piece.items()
    }
