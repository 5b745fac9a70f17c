"""Describes a dataset, a run or an artifact for `objdream inspect`."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from objdream.core.config.schema import DataConfig
from objdream.core.data.checks import check_dataset
from objdream.core.data.dataset import Dataset
from objdream.core.data.motion import Motion
from objdream.core.data.motion_problems import motion_problems
from objdream.core.data.opening import open_dataset
from objdream.core.data.pauses import idle_frames
from objdream.core.data.space import Space
from objdream.core.errors import ObjDreamError
from objdream.core.storage.artifacts import read_header, verify
from objdream.core.storage.layout import RUN_FILE, results_folder
from objdream.core.storage.run import Run
from objdream.core.storage.summaries import compare_runs, summarise_run

MAX_INSTRUCTIONS = 20
SHEET_EPISODES = 4
SHEET_FRAMES = 5
TILE_HEIGHT = 200


def describe(paths: Sequence[Path], data: DataConfig, sheet: Path | None = None) -> dict[str, Any]:
    """Describes the artifact, runs or datasets at `paths`.

    For datasets, a contact sheet is also saved to `sheet`, or to a new temporary folder if `sheet` is None.
    """
    if len(paths) == 1 and paths[0].suffix == ".safetensors":
        return _describe_artifact(paths[0])
    is_run = [(results_folder(path) / RUN_FILE).exists() for path in paths]
    if any(is_run):
        if not all(is_run):
            raise ObjDreamError(f"{paths[is_run.index(False)]} is not a run folder: name only runs, or only datasets")
        runs = list(map(Run.open, paths))
        return summarise_run(runs[0]) if len(runs) == 1 else compare_runs(runs)
    if sheet and any(sheet.resolve().is_relative_to(path.resolve()) for path in paths):
        raise ObjDreamError(f"{sheet} is inside the dataset, and ObjDream never writes there: choose another --sheet")
    dataset = check_dataset(open_dataset(*paths, skip_faulty=True, **dict(data)))
    return _describe_dataset(dataset, data, sheet)


def _describe_dataset(dataset: Dataset, data: DataConfig, sheet: Path | None) -> dict[str, Any]:
    problems = [*dataset.faults.values(), *dataset.doubts, *dataset.problems]
    external = None
    try:
        external = dataset.external_camera(data.camera)
    except ObjDreamError as error:
        problems.append(str(error))
    sheet = sheet or Path(tempfile.mkdtemp(prefix="objdream-")) / "contact_sheet.jpg"
    contact_sheet(dataset, problems).save(sheet)
    motion = Motion.measure(dataset)
    rows = motion.rows(dataset)
    actions = rows.actions
    conventions = dataset.conventions
    return {
        "format": dataset.format,
        "robot": dataset.robot,
        "episodes": len(dataset),
        "episodes_left_out": len(dataset.faults),
        "frames": len(actions),
        "idle_frames": sum(int(is_idle.sum()) for is_idle in idle_frames(dataset, data.pause_s)),
        "fps": dataset.fps,
        "cameras": {camera: "{1} x {0}".format(*dataset[0].image_size(camera)) for camera in dataset.cameras},
        "external_camera": external,
        "stored_as": f"{conventions.orientation}, {'BGR' if conventions.bgr else 'RGB'}",
        "gripper": conventions.gripper.model_dump() if conventions.gripper else "unknown",
        "state_width": rows.states.shape[1],
        "action_width": actions.shape[1],
        "action_columns": list(data.action) or "the format's own",
        "action_minimum": actions.min(0).tolist(),
        "action_maximum": actions.max(0).tolist(),
        "absolute_action_dimensions": sorted(motion.joints),
        "action_kinds": motion.kinds,
        "action_dimensions": _dimensions(motion.actions),
        "state_dimensions": _dimensions(motion.states),
        "instructions": dict(Counter(episode.instruction for episode in dataset).most_common(MAX_INSTRUCTIONS)),
        "contact_sheet": sheet,
        "problems": [*problems, *motion_problems(dataset, data.pause_s)],
    }


def _dimensions(space: Space) -> list[str]:
    """Returns each dimension's index, name and unit, and its period if it is an angle that wraps."""
    wraps = {index: f", wraps after {period:.4g}" for index, period in space.angles}
    return [f"{space.label(index)}: {unit}{wraps.get(index, '')}" for index, unit in enumerate(space.units)]


def contact_sheet(dataset: Dataset, problems: list[str]) -> Image.Image:
    """Returns a grid of sample frames in upright RGB, with a labelled row for every camera of up to four episodes.

    If a frame cannot be read, its row is left out and the error message is appended to `problems`.
    """
    rows = []
    for position in np.unique(np.linspace(0, len(dataset) - 1, SHEET_EPISODES, dtype=int)):
        episode = dataset[position]
        for camera in dataset.cameras:
            try:
                frames = [episode.frame(camera, t) for t in np.linspace(0, len(episode) - 1, SHEET_FRAMES, dtype=int)]
            except ObjDreamError as error:
                problems.append(str(error))
                continue
            row = Image.fromarray(np.hstack(frames))
            row = row.resize((row.width * TILE_HEIGHT // row.height, TILE_HEIGHT))
            ImageDraw.Draw(row).text(
                (4, 2), f"{episode.index}  {camera}", stroke_width=2, stroke_fill="black", font_size=14
            )
            rows.append(row)
    sheet = Image.new("RGB", (max((row.width for row in rows), default=1), max(1, TILE_HEIGHT * len(rows))))
    for index, row in enumerate(rows):
        sheet.paste(row, (0, index * TILE_HEIGHT))
    return sheet


def _describe_artifact(path: Path) -> dict[str, Any]:
    header = read_header(path)
    verify(path)
    return header.model_dump(exclude={"config"}) | {"preset": header.config.preset}
