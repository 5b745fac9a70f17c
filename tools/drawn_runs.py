"""Annotated runs of drawn scenes, of any size, which need neither a simulator nor a tracker."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from objdream.core.config.schema import Config
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.phrases import GRIPPER, Phrase
from objdream.core.storage.annotations import Annotation, annotation_path
from objdream.core.storage.run import Run
from objdream.core.train.decisions import TrainRequest
from objdream.core.train.session import TrainingSession
from objdream.encoder.training import EncoderStage
from objdream.vla.train.stages import ExpertStage, JointStage
from random_models import INSTRUCTION, PHRASES

STAGES = {1: EncoderStage, 2: JointStage, 3: ExpertStage}
SIDE = 256
LENGTH = 25
CAMERAS = ("front", "wrist")
BOXES = [(20, 30, 80, 90), (100, 40, 170, 100), (40, 150, 110, 220), (150, 140, 230, 230)]
OBJECTS = [*(Phrase(text=text) for text in PHRASES), Phrase(text=GRIPPER, role="robot")]


@dataclass(frozen=True)
class Pictures:
    """A source of drawn frames, in which boxes slide over a background whose brightness keeps changing."""

    length: int
    path: Path = Path(__file__)

    def check(self) -> None:
        """Does nothing, since a drawn frame cannot be missing."""

    def fingerprint(self) -> object:
        return "drawn"

    def pick(self, rows: Sequence[int]) -> Iterator[np.ndarray]:
        for t in rows:
            frame = np.full((SIDE, SIDE, 3), 40 + 37 * t % 180, np.uint8)
            for n, mask in enumerate(masks_at(t)):
                frame[mask] = np.roll([250, 60 * n, 0], n)
            yield frame


def masks_at(t: int) -> np.ndarray:
    masks = np.zeros((len(BOXES), SIDE, SIDE), bool)
    for mask, (x0, y0, x1, y1) in zip(masks, BOXES, strict=True):
        mask[y0:y1, x0 + t % 16 : x1 + t % 16] = True
    return masks


def drawn_dataset(episodes: int, length: int = LENGTH) -> Dataset:
    rng = np.random.default_rng(0)
    sources = dict.fromkeys(CAMERAS, Pictures(length))
    rows = [[rng.uniform(-1, 1, (length, width)).astype(np.float32) for width in (7, 8)] for _ in range(episodes)]
    return Dataset(Path("drawn"), "drawn", 8, [Episode(n, INSTRUCTION, *each, sources) for n, each in enumerate(rows)])


def in_memory(folder: Path, config: Config, dataset: Dataset) -> Run:
    class DrawnRun(Run):
        def open_dataset(self) -> Dataset:
            return dataset

    return DrawnRun(folder, config)


def annotated_run(folder: Path, config: Config, episodes: int) -> Run:
    """Returns an annotated run. Its dataset is video on disk if PyAV is installed, and is otherwise in memory."""
    dataset = drawn_dataset(episodes)
    run = in_memory(folder / "run", config, dataset)
    if find_spec("av"):
        from objdream.sim.recorder import Demonstration, Robot, record

        images = [dict.fromkeys(CAMERAS, frame) for frame in Pictures(LENGTH).pick(range(LENGTH))]
        robot = Robot("drawn", 8, CAMERAS, (SIDE, SIDE), list("abcdefgh"), list("abcdefg"))
        record(
            folder / "data", robot, (Demonstration(INSTRUCTION, images, each.states, each.actions) for each in dataset)
        )
        run = Run(folder / "run", config).with_datasets([folder / "data"])
    return annotate_boxes(run)


def annotate_boxes(run: Run) -> Run:
    """Annotates the run with the sliding boxes as masks. All its episodes must have the same length."""
    dataset = run.open_dataset()
    length = len(dataset[0])
    camera = dataset.cameras[0]
    masks = [masks_at(t)[: len(OBJECTS)] for t in range(length)]
    labelled = np.ones((length, len(OBJECTS)), bool)
    annotation = Annotation.from_masks(OBJECTS, camera, (SIDE, SIDE), labelled, masks)
    for episode in dataset:
        annotation.save(
            annotation_path(run.folder, episode.index), run.config, {"episode": episode.fingerprint(camera)}
        )
    return run


def train_briefly(run: Run, *numbers: int, steps: int = 1) -> None:
    for number in numbers:
        length = {"steps": steps, "frame_stride": 1} if number < 3 else {"steps": steps}
        run = run.with_settings({f"stage{number}": length})
        TrainingSession(run, TrainRequest([number])).train()
