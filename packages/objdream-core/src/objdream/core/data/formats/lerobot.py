"""Reads LeRobot datasets: v2.0, v2.1 and v3.0."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from objdream.core.config.schema import DataConfig
from objdream.core.data.dataset import Dataset, Episode, FrameSource, is_named, used_cameras
from objdream.core.data.formats.columns import (
    Part,
    choose_parts,
    column_names,
    matrix,
    numbers,
    parquet_files,
    read_parquet,
)
from objdream.core.data.formats.lerobot_meta import Metadata
from objdream.core.data.formats.lerobot_videos import CameraVideos
from objdream.core.data.formats.libero_conversions import as_libero
from objdream.core.data.pictures import ParquetPictures, PictureFiles
from objdream.core.errors import ObjDreamError

GROOT_TASK = "annotation.human.action.task_description"
_OPTIONAL_COLUMNS = ("episode_index", "frame_index", "timestamp", "task")


class _Rows(NamedTuple):
    """One episode's rows, and the file that holds them."""

    file: Path
    table: pa.Table


def read_lerobot(root: Path, config: DataConfig) -> Dataset:
    return as_libero(_Reader(root, config).read(), config)


class _Reader:
    def __init__(self, root: Path, config: DataConfig) -> None:
        self.root = root
        self.config = config
        self.meta = Metadata(root, config)
        features = self.meta.features
        self.action = choose_parts(features, self.meta.groups("action"), "action", config.action)
        self.state = choose_parts(features, self.meta.groups("state"), "state", config.state)
        # In GR00T's datasets, task_index may point at a note such as "valid".
        self.task = GROOT_TASK if GROOT_TASK in features and features[GROOT_TASK].is_numeric else "task_index"
        self.faults: dict[int | str, str] = {}
        self.problems = self.meta.problems
        self.columns = cache(lambda file: pq.read_schema(file).names)

    def read(self) -> Dataset:
        copies = defaultdict(list)
        for index, own in self._episode_rows():
            copies[index].append(own)
        if not (copies or self.faults):
            raise ObjDreamError(f"{self.root / 'data'} holds no episodes")
        if len(copies) < (listed := self.meta.info.total_episodes):
            self.problems.append(f"the metadata lists {listed} episodes and {len(copies)} are on disk")
        rows: dict[int, _Rows] = {}
        episodes = []
        for index in sorted(copies):
            try:
                rows[index] = self._current(index, copies[index])
                episodes.append(self._episode(index, *rows[index]))
            except ObjDreamError as error:
                self.faults[index] = str(error)
        episodes = self._with_cameras(episodes, rows) if episodes else []
        return Dataset(
            self.root,
            f"LeRobot {self.meta.version}",
            self.meta.fps,
            episodes,
            self.problems,
            self.faults,
            robot=self.meta.info.robot_type,
            action_names=self._names(self.action, "action", rows[episodes[0].index]) if episodes else (),
            state_names=self._names(self.state, "state", rows[episodes[0].index]) if episodes else (),
        )

    def _episode_rows(self) -> Iterator[tuple[int, _Rows]]:
        # Rows are found by their own episode_index: converters have written stale file numbers and row ranges.
        files = parquet_files(self.root / "data")
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            for file, found in zip(files, pool.map(self._read_file, files), strict=True):
                if found is None:
                    continue
                table, indices = found
                if (indices[1:] < indices[:-1]).any():
                    table = table.take(indices.argsort(kind="stable"))
                    indices = np.sort(indices)
                starts = [0, *(np.flatnonzero(indices[1:] != indices[:-1]) + 1)]
                for start, end in zip(starts, [*starts[1:], len(table)], strict=True):
                    yield int(indices[start]), _Rows(file, table.slice(start, end - start))

    def _read_file(self, file: Path) -> tuple[pa.Table, np.ndarray] | None:
        """Returns a file's rows, and the episode of each."""
        number = file.stem.removeprefix("episode_")
        needed = [part.column for part in (*self.action, *self.state)]
        if not number.isdecimal():
            needed.append("episode_index")
        try:
            table = read_parquet(file, needed, lambda name: name in (self.task, *_OPTIONAL_COLUMNS))
            if not len(table):
                return None
            if "episode_index" in table.schema.names:
                return table, _integers(table, "episode_index", file)
            return table, np.full(len(table), int(number))
        except ObjDreamError as error:
            self.faults[int(number) if number.isdecimal() else str(file)] = str(error)
            return None

    def _current(self, index: int, copies: Sequence[_Rows]) -> _Rows:
        """Chooses among an episode's rows in several files. The Hub keeps the files of earlier versions."""
        if all(copy.table.equals(copies[0].table) for copy in copies[1:]):
            return copies[0]
        entry = self.meta.entries.get(index, [{}])[0]
        fields = {key: entry.get(f"data/{key}") for key in ("chunk_index", "file_index")}
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            named = self.root / (self.meta.info.data_path or "").format(**fields)
            for copy in copies:
                if copy.file == named and len(copy.table) == entry.get("length"):
                    return copy
        raise ObjDreamError(f"episode {index} has rows in both {copies[0].file} and {copies[1].file}: remove one")

    def _episode(self, index: int, file: Path, table: pa.Table) -> Episode:
        if "frame_index" in table.schema.names and (np.diff(_integers(table, "frame_index", file)) != 1).any():
            raise ObjDreamError(f"{file}: episode {index} has rows missing or out of order, so its frames are unknown")
        instruction, *others = self._instructions(index, file, table)
        if others:
            raise ObjDreamError(f"{file}: the instruction changes within episode {index}: split it into one per task")
        actions = matrix(table, self.action, file, index)
        states = matrix(table, self.state, file, index)
        return Episode(index, instruction, actions, states, {})

    def _instructions(self, index: int, file: Path, table: pa.Table) -> set[str]:
        """Returns those that the rows point at or hold, or else the episodes table's, or else the only task."""
        tasks = self.meta.tasks
        numbered = set(_integers(table, self.task, file).tolist()) if self.task in table.schema.names else set()
        if numbered and numbered <= tasks.keys():
            return {tasks[number] for number in numbered}
        if "task" in table.schema.names and str(table["task"].type).endswith("string"):
            return {text or "" for text in table["task"].to_pylist()}
        listed = self.meta.entry(index, len(table)).get("tasks")
        texts = {text for text in (listed if isinstance(listed, list) else [listed]) if isinstance(text, str)}
        if texts and len(numbered) <= len(texts):
            return texts
        if numbered and (tasks or len(numbered) > 1):
            unknown = min(numbered - tasks.keys())
            raise ObjDreamError(f"{file}: episode {index} uses task {unknown}, which the tasks file lacks")
        return set(tasks.values()) if len(tasks) == 1 else {""}

    def _names(self, parts: Sequence[Part], role: str, rows: _Rows) -> list[str]:
        groups = self.meta.groups(role)
        names = []
        for column, span in parts:
            width = numbers(rows.table, column, rows.file, "").shape[1]
            names += column_names(column, width, self.meta.features[column], groups, role)[span]
        return [name or f"{role}_{position}" for position, name in enumerate(names)] if any(names) else []

    def _with_cameras(self, episodes: list[Episode], rows: dict[int, _Rows]) -> list[Episode]:
        found = {}
        absent = []
        for camera, feature in self.meta.features.items():
            if feature.dtype not in ("video", "image"):
                continue
            if feature.is_depth and not any(is_named(camera, name) for name in self.config.cameras):
                self.problems.append(f"camera {camera} is a depth map, and is left out")
                continue
            sources, faults, has_files = self._sources(camera, rows)
            if has_files:
                found[camera] = sources, faults
            else:
                absent.append(next(iter(faults.values())))
                self.problems.append(f"camera {camera} is declared but has no files, and is left out")
        if not found:
            raise ObjDreamError(self._no_camera(absent))
        used = used_cameras(list(found), self.config)
        for camera in used:
            for index, cause in found[camera][1].items():
                self.faults.setdefault(index, cause)
        episodes = [episode for episode in episodes if episode.index not in self.faults]
        cameras = {}
        for camera, (sources, faults) in found.items():
            if why := next((faults[episode.index] for episode in episodes if episode.index in faults), None):
                self.problems.append(f"camera {camera} is not used, and is left out since {why}")
            else:
                cameras[camera] = sources
        return [
            replace(episode, sources={camera: sources[episode.index] for camera, sources in cameras.items()})
            for episode in episodes
        ]

    def _sources(self, camera: str, rows: dict[int, _Rows]) -> tuple[dict[int, FrameSource], dict[int, str], bool]:
        """Returns a camera's source or its fault for each episode, and whether it has any files."""
        sources: dict[int, FrameSource] = {}
        if self.meta.features[camera].dtype == "image":
            faults = {}
            for index, (file, table) in rows.items():
                if camera in self.columns(file):
                    sources[index] = ParquetPictures(file, camera, index, len(table), self.root)
                else:
                    faults[index] = f"{file}'s column for it is missing"
            has_files = bool(sources)
        else:
            videos = CameraVideos(
                self.meta, camera, {index: self._times(*own) for index, own in rows.items()}, self.config
            )
            sources |= videos.clips
            faults = videos.faults
            has_files = videos.has_files
            self.problems += videos.problems
        for index in list(faults):
            if files := self._unencoded(camera, index, len(rows[index].table)):
                sources[index] = PictureFiles(files)
                has_files = True
                del faults[index]
        if has_files:
            others = f", though other episodes have camera {camera}"
            faults = {index: why + others * ("is missing" in why) for index, why in faults.items()}
        return sources, faults, has_files

    def _unencoded(self, camera: str, index: int, length: int) -> list[Path]:
        """Returns the pictures that a recorder was stopped before making into a video, if every row has its own."""
        for mark in "_-":
            folder = self.root / "images" / camera / f"episode{mark}{index:06d}"
            files = sorted(folder.glob("frame*.png"))
            if [file.stem for file in files] == [f"frame{mark}{row:06d}" for row in range(length)]:
                return files
        return []

    def _times(self, file: Path, table: pa.Table) -> np.ndarray:
        """Returns the rows' timestamps or, where those are absent or do not rise, the times that the rate implies."""
        with suppress(KeyError, TypeError, ValueError):
            times = numbers(table, "timestamp", file, "")[:, 0].astype(float)
            if np.isfinite(times).all() and (np.diff(times) > 0).all():
                return times
        return np.arange(len(table)) / self.meta.fps

    def _no_camera(self, absent: Sequence[str]) -> str:
        tried = f" ({absent[0]})" if absent else ""
        if video := next(self.root.rglob("*.mp4"), None):
            fix = f"correct video_path in meta/info.json or the episodes table, to name such files as {video}"
        else:
            fix = "download the dataset with its videos"
        return f"no camera of {self.root} has files{tried}: {fix}"


def _integers(table: pa.Table, name: str, file: Path) -> np.ndarray:
    """Returns int [T], from a column of numbers or of one-item lists."""
    with suppress(ValueError, TypeError):
        values = numbers(table, name, file, "")[:, 0]
        if np.isfinite(values).all():
            return values.astype(np.int64)
    raise ObjDreamError(f"{file}: {name} is not a number in every row")
