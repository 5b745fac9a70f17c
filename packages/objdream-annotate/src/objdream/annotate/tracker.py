"""Mask propagation. SAM2 looks at each object through a small window of its own, and the windows share batches."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

import numpy as np
import torch

from objdream.annotate.batching import Batcher
from objdream.annotate.prompts import Prompt
from objdream.annotate.sam2 import MaskPrediction, Sam2, TrackerMemory
from objdream.annotate.track import Proposal, Track, TrackerInput
from objdream.core.config.schema import Config
from objdream.core.runtime.compilation import CudaGraph, compile_parts, is_compiled
from objdream.core.runtime.device import pick_device, pick_dtype

GPU_BATCH, GPU_EPISODES = 32, 32
CPU_EPISODES = 4  # the most at once. Crops are too small for one episode to keep several cores busy
LOOKS = 3  # the most that one object gets in one frame
SAME_OBJECT_IOU = 0.7


class Tracker:
    """`track` may be called from `episodes_at_once` threads."""

    def __init__(self, config: Config) -> None:
        self.config, self.device = config.annotate, pick_device(config)
        self.model = Sam2(config.annotate, pick_dtype(config)).to(self.device)
        self.on_gpu = self.device.type == "cuda"
        if is_compiled(config):
            compile_parts(self.model, Sam2)
        self.step: Callable[..., MaskPrediction] = CudaGraph(self.model, self.device) if self.on_gpu else self.model
        # Rounding depends on a batch's size. So that no episode's masks depend on its company, a GPU's batches are
        # padded to one size, and a CPU, which gains little from large ones, gives each episode batches of its own.
        self.episodes_at_once = GPU_EPISODES if self.on_gpu else min(CPU_EPISODES, torch.get_num_threads())
        self.look: Callable[[Sequence[TrackerInput]], list[MaskPrediction]] = self._look
        if self.on_gpu:
            self.look = Batcher(self._look, GPU_BATCH)
        elif is_compiled(config):  # compiling is not safe from several threads
            self.episodes_at_once = 1

    def track(self, frames: Iterable[np.ndarray], prompts: Sequence[Sequence[Prompt]]) -> Iterator[np.ndarray]:
        """bool [N, H, W] for each frame. Each of an object's prompts starts its track afresh. Before, it is empty."""
        tracks: dict[int, Track] = {}
        for t, frame in enumerate(frames):
            boxes = {n: each.box for n, own in enumerate(prompts) for each in own if each.frame == t and each.box}
            started = {n: Track(self.config, box, frame) for n, box in boxes.items()}
            old = {n: track for n, track in tracks.items() if n not in started and track.sightings}
            still = {n: track.mask for n, track in old.items() if track.is_still(frame)}
            proposals = self._start(started, frame) | self._follow(old, still, frame)
            tracks |= started

            masks = np.zeros((len(prompts), *frame.shape[:2]), bool)
            for n, mask in still.items():
                masks[n] = mask
            for n, proposal in proposals.items():
                if proposal:
                    masks[n][proposal.window.slices] = proposal.logits > 0
            separate(masks)
            for n, proposal in proposals.items():
                tracks[n].settle(frame, proposal, masks[n].copy())
            yield masks

    @torch.inference_mode()
    def _start(self, tracks: dict[int, Track], frame: np.ndarray) -> dict[int, Proposal | None]:
        proposals = {}
        for n, track in tracks.items():
            window = track.window()
            box = (track.box - np.tile(window[:2], 2)) / np.tile(window.shape[::-1], 2)
            crops = [window.crop(frame, each.size) for each in (self.model.encoder, self.model.prompt_encoder)]
            inputs = *crops, torch.tensor(box, dtype=torch.float32)
            [sighting] = _rows(self.model.prompt(*(each[None].to(self.device) for each in inputs)))
            proposals[n] = track.propose(frame, window, sighting, [])
        return proposals

    def _follow(self, tracks: dict[int, Track], still: Container[int], frame: np.ndarray) -> dict[int, Proposal | None]:
        windows = {n: track.search_window() for n, track in tracks.items() if n not in still}
        proposals: dict[int, Proposal | None] = dict.fromkeys(windows)
        for _ in range(LOOKS):
            sightings = self.look([tracks[n].look(frame, window) for n, window in windows.items()])
            for (n, window), sighting in zip(list(windows.items()), sightings, strict=True):
                proposal = tracks[n].propose(frame, window, sighting, [tracks[m] for m in tracks if m != n])
                better = tracks[n].better_window(proposal) if proposal or not proposals[n] else None
                proposals[n] = proposal or proposals[n]
                if better in (None, window):
                    del windows[n]
                else:
                    windows[n] = better
        return proposals

    @torch.inference_mode()
    def _look(self, looks: Sequence[TrackerInput]) -> list[MaskPrediction]:
        if not looks:
            return []
        *inputs, memories = zip(*looks, *[looks[0]] * (GPU_BATCH - len(looks) if self.on_gpu else 0), strict=True)
        memory = TrackerMemory(*map(torch.stack, zip(*memories, strict=True)))
        return _rows(self.step(*map(torch.stack, inputs), memory))[: len(looks)]


def _rows(sighting: MaskPrediction) -> list[MaskPrediction]:
    """Each object's own, on the host but for its memory."""
    *answers, memory = sighting
    memories = itertools.starmap(TrackerMemory, zip(*(each.clone() for each in memory), strict=True))
    return list(itertools.starmap(MaskPrediction, zip(*(each.cpu() for each in answers), memories, strict=True)))


def separate(masks: np.ndarray) -> None:
    """Leave each pixel that two of bool [N, H, W] share to the smaller: a gripper's tends to take in what it holds.

    Two masks of one object are left whole, for the quality score to find.
    """
    areas = [np.count_nonzero(mask) for mask in masks]
    for small, large in itertools.combinations(np.argsort(areas), 2):
        shared = masks[small] & masks[large]
        if 0 < (count := np.count_nonzero(shared)) < SAME_OBJECT_IOU * (areas[small] + areas[large] - count):
            masks[large] ^= shared
