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
from objdream.core.data.dataset import Dataset, Episode, FrameSource, camera_has_name, used_cameras
from objdream.core.data.formats.columns import (
    ColumnSlice,
    choose_parts,
    column_names,
    parquet_files,
    read_column,
    read_matrix,
    read_parquet,
)
from objdream.core.data.formats.lerobot_meta import Metadata
from objdream.core.data.formats.lerobot_videos import CameraVideos
from objdream.core.data.formats.libero_conversions import with_libero_conventions
from objdream.core.data.pictures import ParquetPictures, PictureFiles
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.utils.hub import LEROBOT_INFO

GROOT_TASK = "annotation.human.action.task_description"
MAX_THREADS = 8
_OPTIONAL_COLUMNS = ("episode_index", "frame_index", "timestamp", "task")


class _EpisodeRows(NamedTuple):
    """One episode's rows, and the file that holds them."""

    file: Path
    table: pa.Table


def is_lerobot(path: Path) -> bool:
    return (path / LEROBOT_INFO).is_file()


def read_lerobot(root: Path, config: DataConfig) -> Dataset:
    """Reads the LeRobot dataset in the folder `root`. An episode that cannot be read is listed in `faults`."""
    return with_libero_conventions(_LeRobotReader(root, config).read(), config)


class _LeRobotReader:
    """A reader of one LeRobot dataset, which collects faults and warnings as it goes."""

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
        for index, episode_rows in self._episode_rows():
            copies[index].append(episode_rows)
        if not (copies or self.faults):
            raise ObjDreamError(
                f"{self.root / 'data'} holds no episodes: "
                "copy or download the dataset's parquet files into that folder",
                ErrorCode.INVALID_DATASET,
            )
        if len(copies) < (listed := self.meta.info.total_episodes):
            self.problems.append(f"the metadata lists {listed} episodes and {len(copies)} are on disk")
        rows: dict[int, _EpisodeRows] = {}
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

    def _episode_rows(self) -> Iterator[tuple[int, _EpisodeRows]]:
        """Yields each episode's index and rows. An episode that is in several files is yielded once for each."""
        # Rows are found by their own episode_index: converters have written stale file numbers and row ranges.
        files = parquet_files(self.root / "data")
        with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as pool:
            for file, found in zip(files, pool.map(self._read_file, files), strict=True):
                if found is None:
                    continue
                table, indices = found
                if (indices[1:] < indices[:-1]).any():
                    table = table.take(indices.argsort(kind="stable"))
                    indices = np.sort(indices)
                starts = [0, *(np.flatnonzero(indices[1:] != indices[:-1]) + 1)]
                for start, end in zip(starts, [*starts[1:], len(table)], strict=True):
                    yield int(indices[start]), _EpisodeRows(file, table.slice(start, end - start))

    def _read_file(self, file: Path) -> tuple[pa.Table, np.ndarray] | None:
        """Returns a file's rows and each row's episode index, or None if the file is empty or unreadable.

        An unreadable file is also recorded in `faults`.
        """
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

    def _current(self, index: int, copies: Sequence[_EpisodeRows]) -> _EpisodeRows:
        """Chooses the current copy of an episode that is in several files. The Hub keeps files of earlier versions.

        If the copies differ, the episodes table must name the file and length of one, or else an error is raised.
        """
        if all(copy.table.equals(copies[0].table) for copy in copies[1:]):
            return copies[0]
        entry = self.meta.entries.get(index, [{}])[0]
        fields = {key: entry.get(f"data/{key}") for key in ("chunk_index", "file_index")}
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            named = self.root / (self.meta.info.data_path or "").format(**fields)
            for copy in copies:
                if copy.file == named and len(copy.table) == entry.get("length"):
                    return copy
        raise ObjDreamError(
            f"episode {index} has rows in both {copies[0].file} and {copies[1].file}: remove the outdated rows",
            ErrorCode.INVALID_DATASET,
        )

    def _episode(self, index: int, file: Path, table: pa.Table) -> Episode:
        if "frame_index" in table.schema.names and (np.diff(_integers(table, "frame_index", file)) != 1).any():
            raise ObjDreamError(
                f"{file}: episode {index} has rows missing or out of order, so its frames are unknown: "
                "restore the rows, so that frame_index rises by 1 in each row",
                ErrorCode.INVALID_DATASET,
            )
        instruction, *others = self._instructions(index, file, table)
        if others:
            raise ObjDreamError(
                f"{file}: the instruction changes within episode {index}: split it into one episode for each task",
                ErrorCode.INVALID_DATASET,
            )
        actions = read_matrix(table, self.action, file, index)
        states = read_matrix(table, self.state, file, index)
        return Episode(index, instruction, actions, states, {})

    def _instructions(self, index: int, file: Path, table: pa.Table) -> set[str]:
        """Returns the distinct instructions of an episode.

        They come from the rows' task numbers or task column, or else the episodes table, or else the only task.
        If none of these gives an instruction, the result holds only the empty string.
        """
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
            raise ObjDreamError(
                f"{file}: episode {index} uses task {unknown}, which the tasks file lacks: add that task there",
                ErrorCode.INVALID_DATASET,
            )
        return set(tasks.values()) if len(tasks) == 1 else {""}

    def _names(self, parts: Sequence[ColumnSlice], role: str, rows: _EpisodeRows) -> list[str]:
        """Returns the names of the action's or the state's dimensions, or an empty list if none has a name."""
        groups = self.meta.groups(role)
        names = []
        for column, span in parts:
            width = read_column(rows.table, column, rows.file, "").shape[1]
            names += column_names(column, width, self.meta.features[column], groups, role)[span]
        return [name or f"{role}_{position}" for position, name in enumerate(names)] if any(names) else []

    def _with_cameras(self, episodes: list[Episode], rows: dict[int, _EpisodeRows]) -> list[Episode]:
        """Attaches frame sources to the episodes.

        A fault in a camera that is used leaves out the episode. A fault in any other camera leaves out that camera.
        """
        found = {}
        absent = []
        for camera, feature in self.meta.features.items():
            if feature.dtype not in ("video", "image"):
                continue
            if feature.is_depth and not any(camera_has_name(camera, name) for name in self.config.cameras):
                self.problems.append(f"camera {camera} is a depth map, and is left out")
                continue
            sources, faults, has_files = self._sources(camera, rows)
            if has_files:
                found[camera] = sources, faults
            else:
                absent.append(next(iter(faults.values())))
                self.problems.append(f"camera {camera} is declared but has no files, and is left out")
        if not found:
            raise ObjDreamError(self._no_camera(absent), ErrorCode.INVALID_DATASET)
        used = used_cameras(list(found), self.config)
        for camera in used:
            for index, cause in found[camera][1].items():
                self.faults.setdefault(index, cause)
        episodes = [episode for episode in episodes if episode.index not in self.faults]
        cameras = {}
        for camera, (sources, faults) in found.items():
            if reason := next((faults[episode.index] for episode in episodes if episode.index in faults), None):
                self.problems.append(f"camera {camera} is not used, and is left out since {reason}")
            else:
                cameras[camera] = sources
        return [
            replace(episode, sources={camera: sources[episode.index] for camera, sources in cameras.items()})
            for episode in episodes
        ]

    def _sources(
        self, camera: str, rows: dict[int, _EpisodeRows]
    ) -> tuple[dict[int, FrameSource], dict[int, str], bool]:
        """Returns a camera's frame sources by episode, its faults by episode, and whether it has any files."""
        sources: dict[int, FrameSource] = {}
        if self.meta.features[camera].dtype == "image":
            faults = {}
            for index, (file, _) in rows.items():
                if camera in self.columns(file):
                    sources[index] = ParquetPictures(file, camera, index, self.root)
                else:
                    faults[index] = f"the column {camera} is missing from {file}"
            missing = set(faults)
            has_files = bool(sources)
        else:
            row_times = {index: self._times(file, table) for index, (file, table) in rows.items()}
            videos = CameraVideos(self.meta, camera, row_times, self.config)
            sources |= videos.clips
            faults = videos.faults
            missing = videos.missing
            has_files = videos.has_files
            self.problems += videos.problems
        for index in list(faults):
            if files := self._unencoded(camera, index, len(rows[index].table)):
                sources[index] = PictureFiles(files)
                has_files = True
                del faults[index]
        if has_files:
            for index in missing & faults.keys():
                faults[index] += f", though other episodes have camera {camera}"
        return sources, faults, has_files

    def _unencoded(self, camera: str, index: int, length: int) -> list[Path]:
        """Returns the PNG files that a stopped recorder left unencoded, provided that every row has one."""
        for separator in "_-":
            folder = self.root / "images" / camera / f"episode{separator}{index:06d}"
            files = sorted(folder.glob("frame*.png"))
            if [file.stem for file in files] == [f"frame{separator}{row:06d}" for row in range(length)]:
                return files
        return []

    def _times(self, file: Path, table: pa.Table) -> np.ndarray:
        """Returns the rows' timestamps. If they are absent or do not increase, returns times from the frame rate."""
        with suppress(KeyError, TypeError, ValueError):
            times = read_column(table, "timestamp", file, "")[:, 0].astype(float)
            if np.isfinite(times).all() and (np.diff(times) > 0).all():
                return times
        return np.arange(len(table)) / self.meta.fps

    def _no_camera(self, absent: Sequence[str]) -> str:
        """Returns the error message for a dataset in which no camera has files."""
        tried = f" ({absent[0]})" if absent else ""
        if video := next(self.root.rglob("*.mp4"), None):
            fix = f"correct video_path in meta/info.json or the episodes table, to name such files as {video}"
        else:
            fix = "download the dataset with its videos"
        return f"no camera of {self.root} has files{tried}: {fix}"


def _integers(table: pa.Table, name: str, file: Path) -> np.ndarray:
    """Returns a column of numbers, or of one-item lists, as int [T]."""
    with suppress(ValueError, TypeError):
        values = read_column(table, name, file, "")[:, 0]
        if np.isfinite(values).all():
            return values.astype(np.int64)
    raise ObjDreamError(f"{file}: {name} is not a number in every row", ErrorCode.INVALID_DATASET)
