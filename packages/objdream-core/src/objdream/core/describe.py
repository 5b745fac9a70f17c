"""What `objdream inspect` says of a dataset, a run or an artifact."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from objdream.core.annotations import Annotations
from objdream.core.artifacts import read_header
from objdream.core.config import DataConfig
from objdream.core.data.dataset import Dataset
from objdream.core.data.lerobot import open_dataset
from objdream.core.run import RUN_FILE, STAGE_KINDS, Run

MAX_INSTRUCTIONS = 20


def describe(path: Path, data: DataConfig) -> dict[str, Any]:
    if path.is_file():
        return _artifact(path)
    if (path / RUN_FILE).exists():
        return _run(Run.open(path))
    return _dataset(open_dataset(path, data.action, data.state))


def _dataset(dataset: Dataset) -> dict[str, Any]:
    dataset.check_videos()
    actions = np.concatenate([episode.actions for episode in dataset])
    return {
        "format": dataset.format,
        "episodes": len(dataset),
        "frames": len(actions),
        "fps": dataset.fps,
        "cameras": {camera: "{1} x {0}".format(*dataset.image_size(camera)) for camera in dataset.cameras},
        "state_width": dataset[0].states.shape[1],
        "action_width": actions.shape[1],
        "action_minimum": actions.min(0).tolist(),
        "action_maximum": actions.max(0).tolist(),
        "instructions": dict(Counter(episode.instruction for episode in dataset).most_common(MAX_INSTRUCTIONS)),
        "problems": list(dataset.problems),
    }


def _run(run: Run) -> dict[str, Any]:
    stages = dict.fromkeys((f"stage{number}" for number in STAGE_KINDS), "not trained")
    for number in (number for number in STAGE_KINDS if run.artifact(number).exists()):
        header = read_header(run.artifact(number))
        stages[f"stage{number}"] = "stale" if run.is_stale(header) else f"{header.info['training']['steps']} steps"
    return {
        "dataset": run.dataset_path,
        "preset": run.config.preset,
        "annotated_episodes": len(Annotations(run.folder)),
        **stages,
        "exports": sorted(folder.name for folder in run.folder.glob("export/[!.]*")),
    }


def _artifact(path: Path) -> dict[str, Any]:
    header = read_header(path)
    return header.model_dump(exclude={"config"}) | {"preset": header.config.preset}
