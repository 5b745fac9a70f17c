"""A few training observations that are stored beside a policy. Exported and quantised policies are checked on them."""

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

SAMPLE_COUNT = 16
MAX_IMAGE_SIDE = 384  # pixels


class CalibrationSample(NamedTuple):
    """The inputs of one policy call: an instruction, a uint8 image [H, W, 3] for each camera, and the robot's state."""

    instruction: str
    images: dict[str, np.ndarray]
    state: np.ndarray


def draw_calibration_samples(dataset: Dataset, spec: PolicySpec) -> list[CalibrationSample]:
    """Picks `SAMPLE_COUNT` samples from evenly spaced episodes, each at a different fraction of its episode.

    Images are shrunk to at most `MAX_IMAGE_SIDE` pixels a side.
    """
    samples = []
    for number, position in enumerate(np.linspace(0, len(dataset) - 1, SAMPLE_COUNT, dtype=int)):
        episode = dataset[position]
        row = len(episode) * (5 * number % SAMPLE_COUNT) // SAMPLE_COUNT  # 5 shuffles the fractions
        images = {}
        for camera, (height, width) in spec.cameras.items():
            scale = min(1, MAX_IMAGE_SIDE / max(height, width))
            picture = Image.fromarray(episode.frame(camera, row))
            images[camera] = np.asarray(picture.resize((round(scale * width), round(scale * height))))
        samples.append(CalibrationSample(episode.instruction, images, episode.states[row]))
    return samples


def ensure_calibration_samples(run: Run, dataset: Dataset) -> None:
    """Writes the run's file of calibration samples, unless it exists and belongs to the current policy."""
    path = run.results / OBSERVATIONS_FILE
    if path.exists() and not run.is_stale(read_header(path)):
        return
    policy = read_header(run.artifact(2))
    spec = read_spec(policy)
    instructions, images, states = zip(*draw_calibration_samples(dataset, spec), strict=True)
    tensors = {f"images.{camera}": np.stack([views[camera] for views in images]) for camera in spec.cameras}
    parents = {"policy": policy.hash}
    header = Header(kind="observations", config=policy.config, parents=parents, info={"instructions": instructions})
    save_artifact(path, header, tensors | {"states": np.stack(states)})


def load_calibration_samples(run: Run, spec: PolicySpec) -> list[CalibrationSample]:
    """Reads the samples from the run's file. If that is missing or out of date, picks them from the run's dataset.

    Returns an empty list if the dataset is missing too.
    """
    path = run.results / OBSERVATIONS_FILE
    if not path.exists() or run.is_stale(header := read_header(path, "observations")):
        reachable = run.datasets and all(map(Path.exists, run.datasets))
        return draw_calibration_samples(run.open_dataset(), spec) if reachable else []
    tensors = read_tensors(path)
    samples = []
    for index, instruction in enumerate(header.info["instructions"]):
        images = {camera: tensors[f"images.{camera}"][index] for camera in spec.cameras}
        samples.append(CalibrationSample(instruction, images, tensors["states"][index]))
    return samples


def synthetic_sample(spec: PolicySpec) -> CalibrationSample:
    """Returns a sample with random images of the right sizes, for warming up a policy or tracing it for export."""
    rng = np.random.default_rng(0)
    images = {camera: rng.integers(256, size=(*size, 3), dtype=np.uint8) for camera, size in spec.cameras.items()}
    return CalibrationSample(next(iter(spec.phrases.entries)), images, np.array(spec.states.centre))
