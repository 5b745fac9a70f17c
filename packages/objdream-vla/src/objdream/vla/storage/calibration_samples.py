"""A few training observations, kept beside a policy. Exports and quantisation are checked on them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from objdream.core.data.dataset import Dataset
from objdream.core.storage.artifacts import Header, read_header, read_tensors, save_artifact
from objdream.core.storage.layout import OBSERVATIONS_FILE
from objdream.core.storage.run import Run
from objdream.vla.spec.policy_spec import PolicySpec
from objdream.vla.storage.loading import read_spec

COUNT, MAX_SIDE = 16, 384


class CalibrationSample(NamedTuple):
    instruction: str
    images: dict[str, np.ndarray]
    state: np.ndarray


def draw_calibration_samples(dataset: Dataset, spec: PolicySpec) -> list[CalibrationSample]:
    """From episodes all through the dataset, and from the starts of some to the ends of others."""
    drawn = []
    for n, at in enumerate(np.linspace(0, len(dataset) - 1, COUNT, dtype=int)):
        episode = dataset[at]
        row, images = len(episode) * (5 * n % COUNT) // COUNT, {}
        for camera, (height, width) in spec.cameras.items():
            scale = min(1, MAX_SIDE / max(height, width))
            picture = Image.fromarray(episode.frame(camera, row))
            images[camera] = np.asarray(picture.resize((round(scale * width), round(scale * height))))
        drawn.append(CalibrationSample(episode.instruction, images, episode.states[row]))
    return drawn


def ensure_calibration_samples(run: Run, dataset: Dataset) -> None:
    path = run.results / OBSERVATIONS_FILE
    if path.exists() and not run.is_stale(read_header(path)):
        return
    spec = read_spec(policy := read_header(run.artifact(2)))
    instructions, images, states = zip(*draw_calibration_samples(dataset, spec), strict=True)
    tensors = {f"images.{camera}": np.stack([each[camera] for each in images]) for camera in spec.cameras}
    parents = {"policy": policy.hash}
    header = Header(kind="observations", config=policy.config, parents=parents, info={"instructions": instructions})
    save_artifact(path, header, tensors | {"states": np.stack(states)})


def load_calibration_samples(run: Run, spec: PolicySpec) -> list[CalibrationSample]:
    """From the run's file, or else from its dataset. A policy that was copied without either has none."""
    path = run.results / OBSERVATIONS_FILE
    if not path.exists() or run.is_stale(header := read_header(path, "observations")):
        reachable = run.datasets and all(map(Path.exists, run.datasets))
        return draw_calibration_samples(run.open_dataset(), spec) if reachable else []
    tensors = read_tensors(path)
    return [
        CalibrationSample(
            instruction, {camera: tensors[f"images.{camera}"][n] for camera in spec.cameras}, tensors["states"][n]
        )
        for n, instruction in enumerate(header.info["instructions"])
    ]


def synthetic_sample(spec: PolicySpec) -> CalibrationSample:
    """For warming up, and for tracing."""
    rng = np.random.default_rng(0)
    images = {camera: rng.integers(256, size=(*size, 3), dtype=np.uint8) for camera, size in spec.cameras.items()}
    return CalibrationSample(next(iter(spec.phrases.entries)), images, np.array(spec.states.centre))
