"""Reads LeRobot datasets: v2.0, v2.1 and v3.0."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, PositiveFloat, PositiveInt, RootModel

from objdream.core.config import DataConfig, Gripper
from objdream.core.data.columns import Feature, Group, choose_parts, matrix
from objdream.core.data.conventions import LIBERO_GRIPPER, Conventions
from objdream.core.data.dataset import Dataset, Episode, FrameSource
from objdream.core.data.faults import read_json, reading
from objdream.core.data.pictures import ParquetPictures
from objdream.core.data.video import VideoClip
from objdream.core.errors import ObjDreamError
from objdream.core.settings import validate

INFO_FILE = "meta/info.json"
VERSIONS = ("v2.0", "v2.1", "v3.0")
GROOT_TASK = "annotation.human.action.task_description"
LIBERO_CAMERAS = ({"image", "wrist_image"}, {"image", "image2"})


class _Info(BaseModel):
    codebase_version: str
    fps: PositiveFloat
    features: dict[str, Feature]
    robot_type: str | None = None
    video_path: str | None = None
    chunks_size: PositiveInt = 1000
    total_episodes: int = 0


class _Modality(BaseModel):
    action: dict[str, Group] = {}
    state: dict[str, Group] = {}


class _Task(BaseModel):
    task_index: int
    task: str | None = None


def read_lerobot(root: Path, config: DataConfig) -> Dataset:
    return _as_libero(_Reader(root, config).read(), config)


class _Reader:
    def __init__(self, root: Path, config: DataConfig) -> None:
        self.root, modality_file = root, root / "meta" / "modality.json"
        self.info = info = validate(_Info, read_json(root / INFO_FILE), str(root / INFO_FILE))
        if info.codebase_version not in VERSIONS:
            found = info.codebase_version
            raise ObjDreamError(f"{root / INFO_FILE} is LeRobot {found}; ObjDream reads {', '.join(VERSIONS)}")
        modality = validate(_Modality, read_json(modality_file) if modality_file.exists() else {}, str(modality_file))
        self.action = choose_parts(info.features, modality.action, "action", config.action)
        self.state = choose_parts(info.features, modality.state, "state", config.state)
        # In GR00T's datasets, task_index may point at a note such as "valid".
        self.task = GROOT_TASK if GROOT_TASK in info.features and info.features[GROOT_TASK].is_numeric else "task_index"
        self.is_v3 = info.codebase_version == "v3.0"
        self.tasks = self._tasks()
        self.placements = self._placements() if self.is_v3 else {}
        self.faults: dict[int | str, str] = {}
        self.problems: list[str] = []
        self.columns = cache(lambda file: pq.read_schema(file).names)

    def read(self) -> Dataset:
        files: dict[int, Path] = {}
        episodes = []
        for index, file, rows in self._episode_rows():
            if files.setdefault(index, file) != file:
                raise ObjDreamError(f"episode {index} has rows in both {files[index]} and {file}: remove one")
            try:
                episodes.append(self._episode(index, file, rows))
            except ObjDreamError as error:
                self.faults[index] = str(error)
        if not (files or self.faults):
            raise ObjDreamError(f"{self.root / 'data'} holds no episodes")
        if len(files) < self.info.total_episodes:
            self.problems.append(f"the metadata lists {self.info.total_episodes} episodes and {len(files)} are on disk")
        episodes = self._with_cameras(sorted(episodes, key=lambda each: each.index), files) if episodes else []
        names = [name for column, span in self.action for name in self.info.features[column].flat_names()[span]]
        return Dataset(
            self.root,
            f"LeRobot {self.info.codebase_version}",
            self.info.fps,
            episodes,
            self.problems,
            self.faults,
            robot=self.info.robot_type,
            action_names=names if episodes and len(names) == episodes[0].actions.shape[1] else (),
        )

    def _episode_rows(self) -> Iterator[tuple[int, Path, pa.Table]]:
        # Rows are found by their own episode_index: converters have written stale file numbers and row ranges.
        needed = ["episode_index", self.task, *(part.column for part in (*self.action, *self.state))]

        def read(file: Path) -> pa.Table | None:
            try:
                return _parquet(file, needed, lambda name: name == "frame_index")
            except ObjDreamError as error:
                number = file.stem.removeprefix("episode_")
                self.faults[int(number) if number.isdecimal() else str(file)] = str(error)
                return None

        files = _parquet_files(self.root / "data")
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            for file, table in zip(files, pool.map(read, files), strict=True):
                if table is None or not len(table):
                    continue
                indices = _integers(table, "episode_index")
                if (indices[1:] < indices[:-1]).any():
                    table, indices = table.take(indices.argsort(kind="stable")), np.sort(indices)
                starts = [0, *(np.flatnonzero(indices[1:] != indices[:-1]) + 1)]
                for start, end in zip(starts, [*starts[1:], len(table)], strict=True):
                    yield int(indices[start]), file, table.slice(start, end - start)

    def _episode(self, index: int, file: Path, rows: pa.Table) -> Episode:
        if "frame_index" in rows.schema.names:
            numbers = _integers(rows, "frame_index")
            if (numbers[1:] - numbers[:-1] != 1).any():
                raise ObjDreamError(
                    f"{file}: episode {index} has rows missing or out of order, so its frames are unknown"
                )
        tasks = dict.fromkeys(_integers(rows, self.task).tolist())
        if unknown := [task for task in tasks if task not in self.tasks]:
            raise ObjDreamError(f"{file}: episode {index} uses task {unknown[0]}, which the tasks file lacks")
        instruction, *others = {self.tasks[task] for task in tasks}
        if others:
            raise ObjDreamError(f"{file}: the instruction changes within episode {index}: split it into one per task")
        actions, states = (matrix(rows, parts, file, index) for parts in (self.action, self.state))
        return Episode(index, instruction, actions, states, {})

    def _tasks(self) -> dict[int, str]:
        file = self.root / "meta" / ("tasks.parquet" if self.is_v3 else "tasks.jsonl")
        if self.is_v3:
            # The text is the pandas index, which may have no name.
            rows = [
                {"task": row.get("__index_level_0__")} | row for row in _parquet(file, ["task_index"], bool).to_pylist()
            ]
        else:
            rows = read_json(file, lines=True)
        return {row.task_index: row.task or "" for row in validate(RootModel[list[_Task]], rows, str(file)).root}

    def _placements(self) -> dict[int, dict[str, Any]]:
        """Where each episode lies in v3.0's shared video files."""
        return {
            row["episode_index"]: row
            for file in _parquet_files(self.root / "meta" / "episodes")
            for row in _parquet(file, ["episode_index"], lambda name: name.startswith("videos/")).to_pylist()
        }

    def _with_cameras(self, episodes: list[Episode], files: dict[int, Path]) -> list[Episode]:
        cameras: dict[str, dict[int, FrameSource]] = {}
        for camera, feature in self.info.features.items():
            if feature.dtype not in ("video", "image"):
                continue
            if any(value for key, value in (feature.info or {}).items() if key.endswith("is_depth_map")):
                self.problems.append(f"camera {camera} is a depth map, and is left out")
                continue
            sources = {each.index: self._source(camera, each, files[each.index]) for each in episodes}
            if present := {index: source for index, source in sources.items() if source and source.path.is_file()}:
                cameras[camera] = present
                for index in sources.keys() - present.keys():
                    lacking = source.path if (source := sources[index]) else f"episode {index}'s entry for it"
                    self.faults[index] = f"{lacking} is missing, though other episodes have camera {camera}"
            else:
                self.problems.append(f"camera {camera} is declared but has no files, and is left out")
        if not cameras:
            raise ObjDreamError(f"no camera of {self.root} has files: download the dataset with its videos")
        return [
            replace(each, sources={camera: sources[each.index] for camera, sources in cameras.items()})
            for each in episodes
            if each.index not in self.faults
        ]

    def _source(self, camera: str, episode: Episode, file: Path) -> FrameSource | None:
        if self.info.features[camera].dtype == "image":
            return ParquetPictures(file, camera, episode.index) if camera in self.columns(file) else None
        fields: dict[str, Any] = {
            "episode_index": episode.index,
            "episode_chunk": episode.index // self.info.chunks_size,
        }
        start_s, end_s = 0.0, np.inf
        if self.is_v3:
            place = self.placements.get(episode.index, {})
            fields = {key: place.get(f"videos/{camera}/{key}") for key in ("chunk_index", "file_index")}
            if place.get(f"videos/{camera}/from_timestamp") is None or None in fields.values():
                return None
            start_s = place[f"videos/{camera}/from_timestamp"]
            end_s = place.get(f"videos/{camera}/to_timestamp") or start_s + len(episode) / self.info.fps
        try:
            name = (self.info.video_path or "").format(video_key=camera, **fields)
        except (LookupError, ValueError, AttributeError) as error:
            raise ObjDreamError(f"{self.root / INFO_FILE}: video_path cannot be filled in ({error!r})") from None
        return VideoClip(self.root / name, len(episode), self.info.fps, start_s, end_s)


def _as_libero(dataset: Dataset, config: DataConfig) -> Dataset:
    """Conversions of LIBERO share their cameras' names and their widths, and differ in what the files do not say."""
    cameras = {camera.rpartition(".")[2] for camera in dataset.cameras}
    if cameras not in LIBERO_CAMERAS or (dataset[0].actions.shape[1], dataset[0].states.shape[1]) != (7, 8):
        return dataset
    signed = min(episode.actions[:, -1].min() for episode in dataset) < -0.5
    conventions = Conventions(gripper=LIBERO_GRIPPER if signed else Gripper(open=1, closed=0))
    doubt = (
        f"{dataset.path} looks like a conversion of LIBERO, and the popular ones are mirrored: see whether the labels "
        "read backwards in `objdream inspect`, then --set data.orientation=mirrored or data.orientation=upright"
    )
    episodes = [replace(episode, conventions=conventions) for episode in dataset]
    return replace(dataset, episodes=episodes, external="image", doubts=[] if config.orientation else [doubt])


def _integers(table: pa.Table, name: str) -> np.ndarray:
    """[T], from a column of numbers or of one-item lists."""
    values = table[name].combine_chunks()
    return (values.flatten() if pa.types.is_nested(values.type) else values).to_numpy(zero_copy_only=False)


def _parquet_files(folder: Path) -> list[Path]:
    return sorted(folder.rglob("[!.]*.parquet"), key=str)


def _parquet(path: Path, needed: Sequence[str], is_wanted: Callable[[str], bool]) -> pa.Table:
    """The `needed` columns, and the wanted ones that the file has."""
    with reading(path, "cannot be read as parquet", pa.ArrowException), pq.ParquetFile(path, pre_buffer=False) as file:
        names = file.schema_arrow.names
        if missing := [name for name in needed if name not in names]:
            raise ObjDreamError(f"{path} has no column {missing[0]!r}")
        return file.read([name for name in names if name in needed or is_wanted(name)], use_threads=False)
