"""What tests of several packages share."""

import asyncio
import io
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from PIL import Image

from objdream.core.cli import main
from objdream.core.data.masks import BOX, mask_geometry

FAST = [
    f"--set={each}"
    for each in (
        "device=cpu",
        "precision=float32",
        "annotate.tracked_episodes=1",
        "encoder.backbone_stages=2",
        "encoder.reference_size=56",
        "policy.horizon=4",
        "stage1.batch_size=4",
        "stage1.reuse=4",
        "stage2.batch_size=6",
        "stage3.batch_size=6",
    )
]
# For tests that compare actions on made-up input, which the interlocks would rightly answer with holds.
UNGUARDED = dict.fromkeys(("cameras", "wiring", "state", "objects"), False)
PROGRAM = str(Path(sys.executable).with_name("objdream"))
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
    "-m",
    "--",
]


def _invoke(words):
    return CliRunner().invoke(main, [*map(str, words), "--json"], catch_exceptions=False)


def objdream(*words):
    """The JSON result of a command that must succeed."""
    result = _invoke(words)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refusal(*words):
    """The one-line message of a command that must fail."""
    result = _invoke(words)
    assert result.exit_code != 0 and result.stdout == ""
    message = result.stderr.splitlines()[-1]
    assert message.startswith("Error: ")
    return message


@contextmanager
def served(policy, port=0, api_key=None, **options):
    """A server in a thread, on a free port of loopback."""
    from objdream.deploy.serve.server import Server
    from objdream.deploy.serve.sessions import Service

    server = Server(port=port, api_key=api_key)
    loop = asyncio.new_event_loop()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(loop.run_until_complete, server.run(lambda: Service(policy, **options)))
        while not (server.url or running.done()):
            time.sleep(0.01)
        try:
            yield server
        finally:
            loop.call_soon_threadsafe(server.stopping.set)
            running.result()
            loop.run_until_complete(asyncio.sleep(0.05))  # for handshakes that were cut off to end
    assert not server.counts["failed"]


def install_plugin(folder, monkeypatch, group, name, target):
    """Does what pip would for a package whose one entry point, `module:object`, is in `examples`."""
    (metadata := folder / "outside-1.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
    for path in folder, Path(__file__).parents[1] / "examples":
        monkeypatch.syspath_prepend(path)
        monkeypatch.setenv("PYTHONPATH", str(path), prepend=os.pathsep)


def peer(name):
    """The environment in which a real outside package runs, with its own versions of ours."""
    if not (folder := Path(sys.prefix) / name).is_dir():
        pytest.skip(f"{name} is not installed: `make .venv/peers` does that")
    return os.environ | {"PYTHONPATH": str(folder), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


def numbered_frame(number):
    """Eight black or white bars that spell `number` in binary, over a red stripe."""
    frame = np.zeros((48, 64, 3), np.uint8)
    frame[:32] = np.repeat(255 * ((number >> np.arange(8)) & 1), 8)[:, None]
    frame[32:, :, 0] = 255
    return frame


def frame_number(frame):
    assert frame[40, 32, 0] > 200 and frame[40, 32, 2] < 50, "the frame is not upright RGB"
    return int(((frame[16, 4::8, 1] > 127) << np.arange(8)).sum())


def write_video(path, numbers, first_pts=0, codec="libx264", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=10, width=64, height=48, options={"g": "4"})
        for at, number in enumerate(numbers):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number))
            frame.pts = first_pts + at
            frame.time_base = Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    if codec == "libsvtav1" and sys.platform == "linux":  # as root, it leaves this thread at real-time priority
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def write_lerobot(root, version, lengths, images=False, first_pts=0):
    """A dataset in which a row's action, state and frame all hold its number. `lengths` is by episode index."""
    v3 = version == "v3.0"
    camera = "observation.images.top"
    start = 0
    tables = {}
    places = []
    for index, length in lengths.items():
        numbers = list(range(start, start + length))
        columns = {
            "action": [[n, -n] for n in map(float, numbers)],
            "observation.state": list(map(float, numbers)),
            "episode_index": [index] * length,
            "task_index": [index % 2] * length,
        }
        if images:
            columns[camera] = [{"bytes": _png(numbered_frame(n)), "path": None} for n in numbers]
        elif not v3:
            write_video(root / f"videos/chunk-000/{camera}/episode_{index:06d}.mp4", numbers, first_pts)
        tables[f"data/chunk-000/episode_{index:06d}.parquet"] = pa.table(columns)
        place = {"chunk_index": 0, "file_index": 0, "from_timestamp": start / 10}
        places.append(
            {"episode_index": index, "data/file_index": 7} | {f"videos/{camera}/{k}": v for k, v in place.items()}
        )
        start += length

    (root / "meta").mkdir(parents=True)
    tasks = ["lift the cup", "push the box"]
    template = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    if v3:
        template = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        tables = {
            "data/chunk-000/file-000.parquet": pa.concat_tables(tables.values()),
            "meta/episodes/chunk-000/file-000.parquet": pa.Table.from_pylist(places),
            "meta/tasks.parquet": pa.table({"task_index": [0, 1], "__index_level_0__": tasks}),
        }
        if not images:
            write_video(root / f"videos/{camera}/chunk-000/file-000.mp4", range(start), first_pts)
    else:
        lines = (json.dumps({"task_index": n, "task": task}) for n, task in enumerate(tasks))
        (root / "meta/tasks.jsonl").write_text("\n".join(lines))
    for name, table in tables.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, root / name)
    features = {"action": "float32", "observation.state": "float32", camera: "image" if images else "video"}
    features = {name: {"dtype": dtype} for name, dtype in features.items()}
    info = {"codebase_version": version, "fps": 10, "video_path": None if images else template, "features": features}
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def _png(frame):
    Image.fromarray(frame).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def drawn_scene(length, paths):
    """Frames [T, 96, 128, 3] and true masks of squares. `paths` has (colour, t -> corner or None) for each."""
    rng = np.random.default_rng(0)
    frames = np.tile(rng.integers(105, 125, (96, 128, 1), np.uint8), (length, 1, 1, 3))
    truth = np.zeros((length, len(paths), 96, 128), bool)
    for t in range(length):
        for n, (colour, path) in enumerate(paths):
            if corner := path(t):
                place = np.s_[corner[1] : corner[1] + 18, corner[0] : corner[0] + 18]
                frames[t][place] = colour
                truth[t][:, *place] = False
                truth[t, n][place] = True
    return frames, truth


def record_scenes(folder, scenes, instruction="put the red block on the blue block"):
    """A dataset of `drawn_scene`s, with `boxes.json` beside it from the masks of the first two squares."""
    from objdream.sim.recorder import Demonstration, Robot, record

    demonstrations = []
    boxes = {}
    for index, (frames, truth) in enumerate(scenes):
        rows = np.arange(len(frames), dtype=np.float32)[:, None]
        demonstrations.append(Demonstration(instruction, [{"front": each} for each in frames], rows, rows + 1))
        corners = mask_geometry(truth[0, :2])[:, BOX] * [128, 96, 128, 96]
        boxes[index] = [
            {"phrase": f"{c} block", "box": b.round().tolist()} for c, b in zip(("red", "blue"), corners, strict=True)
        ]
    record(folder / "data", Robot("drawn", 10, ["front"], (96, 128), ["x"], ["x"]), demonstrations)
    (folder / "boxes.json").write_text(json.dumps({"episodes": boxes}))
    return ["annotate", folder / "data", "--boxes", folder / "boxes.json", "--preset=tiny", "--set=device=cpu"]


RED = (220, 30, 30)
BLUE = (30, 30, 220)
GREEN = (30, 200, 30)


def iou(first, second):
    return (first & second).sum((-2, -1)) / np.maximum((first | second).sum((-2, -1)), 1)
