"""Measures data loading: shuffled training samples a second, the time to open 5,000 episodes, and peak memory.

A sample is every camera's frame as a float tensor, with the state and a chunk of actions. To compare with LeRobot's
loader, install LeRobot in a separate environment:

\b
  python3.12 -m venv lerobot && lerobot/bin/pip install "lerobot[dataset]"
  python tools/bench_data.py --lerobot lerobot/bin/python
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from scipy import ndimage

from machine import hardware, json_option, run_with_peak_memory, show
from objdream.core import open_dataset
from objdream.core.data.motion import Motion
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.run import Run
from objdream.core.train.frame_cache import FrameStore
from objdream.sim.recorder import Demonstration, Robot, record

BATCH = 32
HORIZON = 8
SIZE = 256  # the side of a frame, in pixels
LENGTH = 100  # the number of frames in an episode
CAMERAS = ["observation.images.front", "observation.images.wrist"]
EPOCHS = 2  # far fewer than any training takes, so the cost of filling the cache weighs heavily


def write_dataset(folder: Path, episodes: int, size: int = SIZE) -> Path:
    """Writes a LeRobot dataset with random actions, whose cameras pan over a random texture."""
    rng = np.random.default_rng(0)
    texture = ndimage.zoom(rng.integers(256, size=(size // 4, size // 4, 3), dtype=np.uint8), (8, 8, 1), order=1)

    def demonstration(_: int) -> Demonstration:
        corners = np.linspace(*rng.integers(size, size=(2, len(CAMERAS), 2)), LENGTH, dtype=int)
        views = [[texture[y : y + size, x : x + size].copy() for y, x in step] for step in corners]
        images = [dict(zip(CAMERAS, frames, strict=True)) for frames in views]
        return Demonstration("move it", images, *rng.standard_normal((2, LENGTH, 7), np.float32))

    names = list("abcdefg")
    record(folder, Robot("bench", 20, CAMERAS, (size, size), names, names), map(demonstration, range(episodes)))
    return folder


def our_samples(data: Path, cache_gb: float) -> dict[str, float]:
    """Returns ObjDream's samples a second over `EPOCHS` epochs, with and without the time to fill the cache."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        dataset = open_dataset(data)
        rng = np.random.default_rng(0)
        run = Run.open(folder, {"data.cache_gb": cache_gb}, "small", create=True)
        store = FrameStore(
            run, "views", {episode: len(episode) for episode in dataset}, dataset.cameras, SIZE, DistributedContext()
        )
        table = Motion.measure(dataset).rows(dataset)
        actions = table.actions
        states = table.states
        cached = time.perf_counter()
        order = np.concatenate([rng.permutation(len(actions)) for _ in range(EPOCHS)])
        for rows in np.array_split(order, len(order) // BATCH):
            chunks = np.minimum(rows[:, None] + np.arange(HORIZON), len(actions) - 1)
            _ = store[rows] / 255, torch.from_numpy(states[rows]), torch.from_numpy(actions[chunks])
        ended = time.perf_counter()
    return {"samples_per_second": len(order) / (ended - started), "once_cached": len(order) / (ended - cached)}


def lerobot_samples(python: Path, data: Path) -> dict[str, Any]:
    """Returns LeRobot's samples a second for every video decoder that works, with and without worker processes."""
    program = Path(__file__).with_name("lerobot_loader.py")
    done = subprocess.run([python, program, data, str(BATCH), str(HORIZON)], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def opening_seconds(folder: Path, episodes: int) -> dict[str, float]:
    """Times opening a dataset in LeRobot v3.0, which has all rows in one file, and v2.1, with a file per episode."""
    v3 = write_dataset(folder / "v3", 1, 32)
    v2 = folder / "v2"
    [rows_file] = v3.glob("data/*/*.parquet")
    [metadata_file] = v3.glob("meta/episodes/*/*.parquet")
    rows = pq.read_table(rows_file)
    metadata = pq.read_table(metadata_file).to_pylist()[0]
    column = rows.schema.get_field_index("episode_index")
    tables = [rows.set_column(column, "episode_index", pa.array([n] * LENGTH)) for n in range(episodes)]
    pq.write_table(pa.concat_tables(tables), rows_file)
    # Episodes must not claim the same frames, so each gets its own name for the one video.
    indices = ["episode_index", *(key for key in metadata if key.startswith("videos/") and key.endswith("file_index"))]
    pq.write_table(pa.Table.from_pylist([metadata | dict.fromkeys(indices, n) for n in range(episodes)]), metadata_file)
    for first in list(v3.rglob("*.mp4")):
        for n in range(1, episodes):
            os.link(first, first.with_name(f"file-{n:03d}.mp4"))

    for name in ("meta", "data", *CAMERAS):
        (v2 / name).mkdir(parents=True)
    info = {"codebase_version": "v2.1", "video_path": "{video_key}/{episode_index}.mp4"}
    (v2 / "meta/info.json").write_text(json.dumps(json.loads((v3 / "meta/info.json").read_text()) | info))
    (v2 / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "move it"}))
    video = next(v3.rglob("*.mp4"))
    for n, table in enumerate(tables):
        pq.write_table(table, v2 / f"data/episode_{n:06d}.parquet")
        for camera in CAMERAS:
            os.link(video, v2 / camera / f"{n}.mp4")

    seconds = {}
    for name, path in {"v3.0": v3, "v2.1": v2}.items():
        started = time.perf_counter()
        assert len(open_dataset(path)) == episodes
        seconds[name] = time.perf_counter() - started
    return seconds


@click.command(help=__doc__)
@click.option(
    "--data", type=click.Path(exists=True, path_type=Path), help="A dataset to use instead of a generated one."
)
@click.option("--lerobot", type=click.Path(exists=True, path_type=Path), help="The Python of LeRobot's environment.")
@click.option("--alone", is_flag=True, hidden=True)
@json_option
def main(data: Path | None, lerobot: Path | None, alone: bool, as_json: bool) -> None:
    if alone:  # this is a child process, started so that its peak memory can be measured
        return show(our_samples(data, 50), as_json=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        result = {"hardware": hardware(torch.device("cpu"))}
        small = write_dataset(folder / "small", 20)
        result |= {"exact": our_samples(data or small, 50), "jpeg": our_samples(data or small, 0)}
        if lerobot:
            result["lerobot"] = lerobot_samples(lerobot, data or small)
            best = max(result["lerobot"]["samples_per_second"].values())
            result["speedup"] = result["exact"]["samples_per_second"] / best
            result["speedup_jpeg"] = result["jpeg"]["samples_per_second"] / best
        else:
            print("The speedup over LeRobot is measured only with --lerobot.", file=sys.stderr)
        if not data:
            result["seconds_to_open_5000_episodes"] = opening_seconds(folder, 5000)
            paths = {"2000_frames": small, "20000_frames": write_dataset(folder / "large", 200)}
            result["memory"] = {
                name: run_with_peak_memory(__file__, "--alone", "--data", path) for name, path in paths.items()
            }
    show(result, as_json)


if __name__ == "__main__":
    main()
