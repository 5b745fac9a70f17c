"""Writes demonstrations as a LeRobot v3.0 dataset."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from objdream.core.data.video import video_writer

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_FIRST_FILE = {"chunk_index": 0, "file_index": 0}
# LeRobot finds a task's text in the table's pandas index.
_TASK_COLUMN = {
    "name": "task",
    "field_name": "task",
    "pandas_type": "unicode",
    "numpy_type": "object",
    "metadata": None,
}
_TASK_INDEX = {"index_columns": ["task"], "column_indexes": [], "columns": [_TASK_COLUMN]}


@dataclass(frozen=True)
class Demonstration:
    """One recorded episode of T steps."""

    instruction: str
    images: Sequence[Mapping[str, np.ndarray]]  # for each step, uint8 [H, W, 3] by camera
    states: np.ndarray  # float32 [T, S]
    actions: np.ndarray  # float32 [T, A]


@dataclass(frozen=True)
class Robot:
    """The description of a recorded robot. All its cameras have the `image_size` (height, width)."""

    name: str
    fps: int
    cameras: Sequence[str]
    image_size: tuple[int, int]
    state_names: Sequence[str]
    action_names: Sequence[str]


def record(folder: Path, robot: Robot, demonstrations: Iterable[Demonstration]) -> int:
    """Writes the demonstrations as a dataset in `folder`, and returns the number of frames written."""
    tasks: dict[str, int] = {}
    parts = []
    episodes = []
    start = 0
    colours: dict[str, list[np.ndarray]] = {camera: [] for camera in robot.cameras}
    with ExitStack() as stack:
        videos = {camera: folder / VIDEO_PATH.format(video_key=camera, **_FIRST_FILE) for camera in robot.cameras}
        writers = {key: stack.enter_context(video_writer(videos[key], robot.fps, robot.image_size)) for key in videos}
        for index, demonstration in enumerate(demonstrations):
            for camera, write in writers.items():
                for images in demonstration.images:
                    write(images[camera])
                colours[camera].append(demonstration.images[0][camera][::8, ::8].reshape(-1, 3, 1, 1) / 255)
            steps = np.arange(len(demonstration.actions))
            parts.append(
                {
                    "observation.state": demonstration.states,
                    "action": demonstration.actions,
                    "timestamp": (steps / robot.fps).astype(np.float32),
                    "frame_index": steps,
                    "episode_index": np.full_like(steps, index),
                    "index": start + steps,
                    "task_index": np.full_like(steps, tasks.setdefault(demonstration.instruction, len(tasks))),
                }
            )
            episodes.append(_episode_row(robot, index, demonstration.instruction, start, start + len(steps)))
            start += len(steps)

    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    _write_table(
        folder / DATA_PATH.format(**_FIRST_FILE), pa.table({name: list(column) for name, column in columns.items()})
    )
    _write_table(folder / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(episodes))
    task_table = pa.table({"task_index": list(tasks.values()), "task": list(tasks)})
    _write_table(folder / "meta/tasks.parquet", task_table.replace_schema_metadata({"pandas": json.dumps(_TASK_INDEX)}))
    samples = {name: column.reshape(start, -1) for name, column in columns.items()}
    samples |= {camera: np.concatenate(pixels) for camera, pixels in colours.items()}
    for name, content in {"info": _info(robot, columns, len(episodes), len(tasks)), "stats": _stats(samples)}.items():
        (folder / f"meta/{name}.json").write_text(json.dumps(content, indent=2))
    return start


def _episode_row(robot: Robot, index: int, instruction: str, start: int, end: int) -> dict[str, Any]:
    row = {"episode_index": index, "tasks": [instruction], "length": end - start}
    row |= {"dataset_from_index": start, "dataset_to_index": end}
    for place in ("data", "meta/episodes", *(f"videos/{camera}" for camera in robot.cameras)):
        row |= {f"{place}/{key}": value for key, value in _FIRST_FILE.items()}
    for camera in robot.cameras:
        row |= {f"videos/{camera}/from_timestamp": start / robot.fps, f"videos/{camera}/to_timestamp": end / robot.fps}
    return row


def _info(robot: Robot, columns: Mapping[str, np.ndarray], episodes: int, tasks: int) -> dict[str, Any]:
    names = {"observation.state": robot.state_names, "action": robot.action_names}
    features = {
        name: {"dtype": str(values.dtype), "shape": values.shape[1:] or [1], "names": names.get(name)}
        for name, values in columns.items()
    }
    video = {"dtype": "video", "shape": [*robot.image_size, 3], "names": ["height", "width", "channels"]}
    return {
        "codebase_version": "v3.0",
        "robot_type": robot.name,
        "fps": robot.fps,
        "total_episodes": episodes,
        "total_frames": len(columns["index"]),
        "total_tasks": tasks,
        "chunks_size": 1000,
        "data_files_size_in_mb": 100,
        "video_files_size_in_mb": 200,
        "splits": {"train": f"0:{episodes}"},
        "data_path": DATA_PATH,
        "video_path": VIDEO_PATH,
        "features": features | dict.fromkeys(robot.cameras, video),
    }


def _stats(samples: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {
        name: {kind: getattr(values, kind)(0).tolist() for kind in ("min", "max", "mean", "std")}
        | {"count": [len(values)]}
        for name, values in samples.items()
    }


def _write_table(path: Path, table: pa.Table) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)
