"""Comparing a live observation with what training saw, to catch a robot that is wired up wrongly."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np

from objdream.core.data.rows import typical_ranges
from objdream.core.errors import ObjDreamError
from objdream.vla.observations import Stored
from objdream.vla.spec import PolicySpec

CELLS, SAMPLES = 6, 4  # a picture is summed up as the mean colours of 6 x 6 cells, from 4 x 4 pixels each
NOISE = 4.0  # of 255: less is no difference
FAMILIAR = 1.5  # times the furthest that a training picture is from its nearest other
CLEARLY = 2.0  # a correction is named if it brings the pictures this many times nearer to training's
STATE_MARGIN = 2.0  # how far outside its training range a state may be, in widths of that range
SMALL_STATE = 0.1  # of the smallest training state's size
FLIPS = {"is BGR and not RGB": (3,), "is upside down": (1,), "is mirrored": (2,), "is turned by 180 degrees": (1, 2)}
UNITS = {180 / np.pi: "radians where training had degrees", 1000: "metres where training had millimetres"}


class Familiarity:
    def __init__(self, spec: PolicySpec, observations: Sequence[Stored]) -> None:
        """Without `observations`, only the state's range is checked."""
        self.cameras, self.low, self.high = spec.views, np.array(spec.states.minimum), np.array(spec.states.maximum)
        spans = self.high - self.low
        self.margin = STATE_MARGIN * np.where(spans.any(), typical_ranges(spans), np.inf)
        self.sizes = [float(np.linalg.norm(each.state)) for each in observations]
        self.known = np.array([self._summary(each.images) for each in observations])
        if len(observations) > 1:
            apart = np.sort([self._distances(each) for each in self.known], axis=1)[:, 1]
            self.usual, self.limit = np.median(apart, 0), FAMILIAR * apart.max(0) + NOISE

    def check_state(self, state: np.ndarray) -> list[str]:
        """Raises if it cannot be in training's units. Returns a doubt, if it may not be."""
        excess = np.maximum(self.low - state, state - self.high)
        at = int(np.argmax(excess / self.margin))
        where = f"state[{at}] is {state[at]:.4g}, and was {self.low[at]:.4g} to {self.high[at]:.4g} in training"
        if excess[at] > self.margin[at]:
            raise ObjDreamError(f"{where}: send the state in the dataset's units and order")
        size = np.linalg.norm(state)
        for factor, units in UNITS.items() if self.sizes and size < SMALL_STATE * min(self.sizes) else ():
            if min(self.sizes) / 2 < factor * size < 2 * max(self.sizes):
                if excess[at] > 0:
                    raise ObjDreamError(f"{where}: the state seems to be in other units, such as {units}")
                return [f"the state is far smaller than any in training, and may be in other units, such as {units}"]
        return []

    def check_pictures(self, images: Mapping[str, np.ndarray], refuse: bool) -> list[str]:
        """Raises if they are unfamiliar, and one correction makes them familiar. Returns any lesser doubts."""
        if len(self.known) < 2:
            return []
        summary = self._summary(images)
        if ((distance := self._distances(summary).min(0)) <= self.usual + NOISE).all():
            return []
        doubts = []
        for fault, views, corrected in self._corrections(summary):
            after = self._distances(corrected).min(0)[views]
            if CLEARLY * after.sum() + NOISE < distance[views].sum():
                if refuse and (after <= self.limit[views]).all() and (distance > self.limit)[views].any():
                    raise ObjDreamError(
                        f"{fault}, going by the training pictures: mend that, or serve with --trust-pictures"
                    )
                doubts.append(f"it may be that {fault}")
        strange = [camera for camera, far in zip(self.cameras, distance > self.limit, strict=True) if far]
        return doubts or [f"{camera} looks unlike the training pictures" for camera in strange]

    def _corrections(self, summary: np.ndarray) -> Iterator[tuple[str, list[int], np.ndarray]]:
        """Each fault that a robot might have, the views that it touches, and the summary with it put right."""
        for first, second in itertools.combinations(range(len(summary)), 2):
            swapped = summary.copy()
            swapped[[first, second]] = summary[[second, first]]
            yield f"cameras {self.cameras[first]} and {self.cameras[second]} are swapped", [first, second], swapped
        for (fault, axes), (view, camera) in itertools.product(FLIPS.items(), enumerate(self.cameras)):
            yield f"{camera} {fault}", [view], np.flip(summary, axes)

    def _distances(self, summary: np.ndarray) -> np.ndarray:
        """[observations, views], in levels of 255."""
        return np.abs(self.known - summary).mean((2, 3, 4))

    def _summary(self, images: Mapping[str, np.ndarray]) -> np.ndarray:
        """[views, CELLS, CELLS, 3]."""
        sampled = [images[camera][_grid(*images[camera].shape[:2])] for camera in self.cameras]
        return np.array(sampled, np.float32).reshape(-1, CELLS, SAMPLES, CELLS, SAMPLES, 3).sum(2).sum(3) / SAMPLES**2


@lru_cache(16)
def _grid(height: int, width: int) -> tuple[np.ndarray, ...]:
    shares = (np.arange(CELLS * SAMPLES) + 0.5) / (CELLS * SAMPLES)
    return np.ix_((shares * height).astype(int), (shares * width).astype(int))
