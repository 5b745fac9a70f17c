"""Reads LeRobot datasets: v2.0, v2.1 and v3.0."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel, PositiveFloat, PositiveInt

from objdream.core.data.dataset import Dataset, Episode, FrameSource
from objdream.core.data.video import ParquetImages, VideoClip
from objdream.core.errors import ObjDreamError, first_line, suggest
from objdream.core.settings import validate

VERSIONS = ("v2.0", "v2.1", "v3.0")
USUAL_COLUMNS = {"action": ("action", "actions"), "state": ("observation.state", "state")}


class _Feature(BaseModel):
    dtype: str


class _Info(BaseModel):
    codebase_version: str
    fps: PositiveFloat
    features: dict[str, _Feature]
    video_path: str | None = None
    chunks_size: PositiveInt = 1000
    total_episodes: int = 0


def open_dataset(path: str | Path, action: Sequence[str] = (), state: Sequence[str] = ()) -> Dataset:
    """The episodes on disk in a LeRobot folder. `action` and `state` name columns, where the usual ones are absent."""
    root = Path(path).expanduser()
    info_file = root / "meta" / "info.json"
    if not info_file.is_file():
        raise ObjDreamError(f"{root} is not a LeRobot dataset: there is no {info_file}")
    info = validate(_Info, _json(info_file.read_bytes(), info_file), str(info_file))
    if info.codebase_version not in VERSIONS:
        raise ObjDreamError(f"{info_file} is LeRobot {info.codebase_version}; ObjDream reads {', '.join(VERSIONS)}")
    return _Reader(root, info, _columns(info, "action", action), _columns(info, "state", state)).read()


class _Reader:
    def __init__(self, root: Path, info: _Info, action: list[str], state: list[str]) -> None:
        self.root, self.info, self.action, self.state = root, info, action, state
        self.is_v3 = info.codebase_version == "v3.0"
        self.tasks = self._tasks()
        self.placements = self._placements() if self.is_v3 else {}

    def read(self) -> Dataset:
        found: dict[int, tuple[Path, pa.Table]] = {}
        for index, file, rows in self._episode_rows():
            if index in found:
                raise ObjDreamError(f"episode {index} has rows in both {found[index][0]} and {file}: remove one")
            found[index] = file, rows
        if not found:
            raise ObjDreamError(f"{self.root / 'data'} holds no episodes")
        found = dict(sorted(found.items()))

        problems = []
        if len(found) < self.info.total_episodes:
            problems.append(f"the metadata lists {self.info.total_episodes} episodes and {len(found)} are on disk")
        cameras: dict[str, dict[int, FrameSource]] = {}
        for camera in (name for name, feature in self.info.features.items() if feature.dtype in ("video", "image")):
            sources = {index: self._source(camera, index, file, len(rows)) for index, (file, rows) in found.items()}
            missing = [source.path for source in sources.values() if not source.path.is_file()]
            if len(missing) == len(sources):
                problems.append(f"camera {camera} is declared but has no files, and is left out")
            elif missing:
                raise ObjDreamError(f"{missing[0]} is missing, though other episodes have camera {camera}")
            else:
                cameras[camera] = sources
        if not cameras:
            raise ObjDreamError(f"no camera of {self.root} has files: download the dataset with its videos")

        episodes = [
            Episode(
                index,
                self._instruction(rows, index, file),
                _matrix(rows, self.action, index, file),
                _matrix(rows, self.state, index, file),
                {camera: sources[index] for camera, sources in cameras.items()},
            )
            for index, (file, rows) in found.items()
        ]
        if len({(episode.actions.shape[1], episode.states.shape[1]) for episode in episodes}) > 1:
            raise ObjDreamError(f"the episodes of {self.root} differ in action or state width: split it by robot")
        return Dataset(self.root, f"LeRobot {self.info.codebase_version}", self.info.fps, episodes, problems)

    def _episode_rows(self) -> Iterator[tuple[int, Path, pa.Table]]:
        # Rows are found by their own episode_index: converters have written stale file numbers and row ranges.
        columns = list(dict.fromkeys(["episode_index", "task_index", *self.action, *self.state]))
        for file in _parquet_files(self.root / "data"):
            table = _parquet(file, columns).sort_by("episode_index")
            indices, starts, lengths = np.unique(table["episode_index"], return_index=True, return_counts=True)
            for index, start, length in zip(indices, starts, lengths, strict=True):
                yield int(index), file, table.slice(start, length)

    def _tasks(self) -> dict[int, str]:
        file = self.root / "meta" / ("tasks.parquet" if self.is_v3 else "tasks.jsonl")
        if not file.is_file():
            raise ObjDreamError(f"{file} is missing, and with it the instructions")
        if self.is_v3:
            rows = _parquet(file).to_pylist()
        else:
            rows = [_json(line, file) for line in file.read_bytes().splitlines() if line.strip()]
        # In v3.0 the text is the pandas index, which may have no name.
        return {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in rows}

    def _placements(self) -> dict[int, dict[str, Any]]:
        """Where each episode lies in v3.0's shared video files."""
        return {
            row["episode_index"]: row
            for file in _parquet_files(self.root / "meta" / "episodes")
            for row in _parquet(file, prefixes=("episode_index", "videos/")).to_pylist()
        }

    def _instruction(self, rows: pa.Table, index: int, file: Path) -> str:
        tasks = pc.unique(rows["task_index"]).to_pylist()
        if unknown := [task for task in tasks if not isinstance(self.tasks.get(task), str)]:
            raise ObjDreamError(f"{file}: episode {index} uses task {unknown[0]}, which the tasks file lacks")
        if len({self.tasks[task] for task in tasks}) > 1:
            raise ObjDreamError(f"{file}: the instruction changes within episode {index}: split it into one per task")
        return self.tasks[tasks[0]]

    def _source(self, camera: str, index: int, file: Path, length: int) -> FrameSource:
        if self.info.features[camera].dtype == "image":
            return ParquetImages(file, camera, index)
        fields = {"video_key": camera, "episode_index": index, "episode_chunk": index // self.info.chunks_size}
        start_s = 0.0
        if self.is_v3:
            if index not in self.placements:
                raise ObjDreamError(f"{self.root / 'meta' / 'episodes'} does not say where episode {index}'s video is")
            place = self.placements[index]
            fields |= {key: place.get(f"videos/{camera}/{key}") or 0 for key in ("chunk_index", "file_index")}
            start_s = place.get(f"videos/{camera}/from_timestamp") or 0.0
        return VideoClip(self.root / (self.info.video_path or "").format(**fields), start_s, length, self.info.fps)


def _columns(info: _Info, role: str, chosen: Sequence[str]) -> list[str]:
    # Only numbers are ever read: other columns can hold pickles.
    numeric = [name for name, each in info.features.items() if each.dtype.startswith(("float", "int", "uint", "bool"))]
    for name in chosen:
        if name not in numeric:
            raise ObjDreamError(f"data.{role}: there is no numeric column {name!r}: {suggest(name, numeric)}")
    columns = list(chosen) or [name for name in USUAL_COLUMNS[role] if name in numeric][:1]
    if not columns:
        candidates = ", ".join([name for name in numeric if role in name] or numeric)
        raise ObjDreamError(f"no column is clearly the {role}: choose with --set data.{role}=A,B from {candidates}")
    return columns


def _matrix(rows: pa.Table, columns: list[str], index: int, file: Path) -> np.ndarray:
    """float32 [T, D]: the columns side by side."""
    parts = []
    for name in columns:
        try:
            values = np.stack(list(rows[name].to_numpy())).astype(np.float32).reshape(len(rows), -1)
        except (TypeError, ValueError):
            raise ObjDreamError(f"{file}: the rows of {name} in episode {index} are not numbers of one width") from None
        if len(bad := np.flatnonzero(~np.isfinite(values).all(1))):
            raise ObjDreamError(f"{file}: {name} is NaN or infinite in episode {index}, row {bad[0]}")
        parts.append(values)
    return np.concatenate(parts, axis=1)


def _parquet_files(folder: Path) -> list[Path]:
    return sorted(folder.rglob("[!.]*.parquet"))


def _parquet(path: Path, columns: list[str] | None = None, prefixes: tuple[str, ...] = ("",)) -> pa.Table:
    """The named columns, or else those that start with one of `prefixes`."""
    try:
        with pq.ParquetFile(path) as file:
            names = file.schema_arrow.names
            if missing := [name for name in columns or () if name not in names]:
                raise ObjDreamError(f"{path} has no column {missing[0]!r}")
            return file.read(columns or [name for name in names if name.startswith(prefixes)])
    except (pa.ArrowException, OSError) as error:
        raise ObjDreamError(f"{path} cannot be read as parquet ({first_line(error)}): copy it again") from error


def _json(text: bytes, file: Path) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ObjDreamError(f"{file} is not valid JSON: {error}") from None
