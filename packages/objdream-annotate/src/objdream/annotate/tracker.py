"""Propagates masks through a video. SAM2 sees each object through a small moving window, and windows are batched."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

import numpy as np
import torch

from objdream.annotate.batching import Batcher
from objdream.annotate.prompts import Prompt
from objdream.annotate.sam2 import MaskPrediction, Sam2, TrackerMemory
from objdream.annotate.track import Proposal, Track, TrackerInput
from objdream.core.config.schema import Config
from objdream.core.runtime.compilation import CudaGraph, compile_submodules, is_compiled
from objdream.core.runtime.device import pick_device, pick_dtype

GPU_BATCH = 32  # The number of windows in one batch on a GPU.
GPU_EPISODES = 32  # The number of episodes that a GPU tracks at once.
CPU_EPISODES = 4  # A CPU tracks up to this many at once, because one episode's small crops cannot fill several cores.
MAX_ATTEMPTS = 3  # SAM2 runs at most this many times for one object in one frame.
SAME_OBJECT_IOU = 0.7  # Two masks that overlap this much are treated as one object.


class Tracker:
    """A SAM2 video tracker that follows each object in a separate window.

    Up to `episodes_at_once` threads may call `track` at the same time.
    """

    def __init__(self, config: Config) -> None:
        self.config = config.annotate
        self.device = pick_device(config)
        self.model = Sam2(config.annotate, pick_dtype(config)).to(self.device)
        self.on_gpu = self.device.type == "cuda"
        if is_compiled(config):
            compile_submodules(self.model, Sam2)
        self.step: Callable[..., MaskPrediction] = CudaGraph(self.model, self.device) if self.on_gpu else self.model
        # Rounding depends on the batch size, but an episode's masks must not depend on which other episodes run with
        # it. So a GPU pads every batch to one size. A CPU gains little from large batches, and never mixes episodes.
        self.episodes_at_once = GPU_EPISODES if self.on_gpu else min(CPU_EPISODES, torch.get_num_threads())
        self.predict: Callable[[Sequence[TrackerInput]], list[MaskPrediction]] = self._run_batch
        if self.on_gpu:
            self.predict = Batcher(self._run_batch, GPU_BATCH)
        elif is_compiled(config):  # Compilation is not thread-safe.
            self.episodes_at_once = 1

    def track(self, frames: Iterable[np.ndarray], prompts: Sequence[Sequence[Prompt]]) -> Iterator[np.ndarray]:
        """Yields the masks of each frame as bool [N, H, W]. `prompts` holds the prompts of each of the N objects.

        Every prompt with a box restarts its object's track. Before an object's first box, its mask is empty.
        """
        tracks: dict[int, Track] = {}
        for t, frame in enumerate(frames):
            started = {
                n: Track(self.config, prompt, frame)
                for n, object_prompts in enumerate(prompts)
                for prompt in object_prompts
                if prompt.frame == t and prompt.box
            }
            running = {n: track for n, track in tracks.items() if n not in started and track.frames_seen}
            still = {n: track.mask for n, track in running.items() if track.reuse_mask(frame)}
            proposals = self._start(started, frame) | self._follow(running, still, frame)
            tracks |= started

            masks = np.zeros((len(prompts), *frame.shape[:2]), bool)
            for n, mask in still.items():
                masks[n] = mask
            for n, proposal in proposals.items():
                if proposal:
                    masks[n][proposal.window.slices] = proposal.logits > 0
            resolve_overlaps(masks)
            for n, proposal in proposals.items():
                tracks[n].update(frame, proposal, masks[n].copy())
            yield masks

    @torch.inference_mode()
    def _start(self, tracks: dict[int, Track], frame: np.ndarray) -> dict[int, Proposal | None]:
        """Proposes the first mask of each new track from its box."""
        proposals = {}
        for n, track in tracks.items():
            window = track.window()
            box = (track.box - np.tile(window[:2], 2)) / np.tile(window.shape[::-1], 2)
            inputs = (
                window.crop(frame, self.model.encoder.size),
                window.crop(frame, self.model.prompt_encoder.size),
                torch.tensor(box, dtype=torch.float32),
            )
            [prediction] = _unbatch(self.model.prompt(*(tensor[None].to(self.device) for tensor in inputs)))
            proposals[n] = track.propose(frame, window, prediction, [])
        return proposals

    def _follow(self, tracks: dict[int, Track], still: Container[int], frame: np.ndarray) -> dict[int, Proposal | None]:
        """Proposes a mask for each track that is not in `still`, and tries again in a better window where needed.

        `still` holds the indices of the tracks that reuse their last mask in this frame.
        """
        windows = {n: track.search_window() for n, track in tracks.items() if n not in still}
        proposals: dict[int, Proposal | None] = dict.fromkeys(windows)
        for _ in range(MAX_ATTEMPTS):
            predictions = self.predict([tracks[n].model_input(frame, window) for n, window in windows.items()])
            for (n, window), prediction in zip(list(windows.items()), predictions, strict=True):
                proposal = tracks[n].propose(frame, window, prediction, [tracks[m] for m in tracks if m != n])
                better = tracks[n].better_window(proposal) if proposal or not proposals[n] else None
                proposals[n] = proposal or proposals[n]
                if better in (None, window):
                    del windows[n]
                else:
                    windows[n] = better
        return proposals

    @torch.inference_mode()
    def _run_batch(self, inputs: Sequence[TrackerInput]) -> list[MaskPrediction]:
        """Runs SAM2 once on all the inputs, and returns a prediction for each input."""
        if not inputs:
            return []
        padding = [inputs[0]] * (GPU_BATCH - len(inputs)) if self.on_gpu else []
        *fields, memories = zip(*inputs, *padding, strict=True)
        memory = TrackerMemory(*map(torch.stack, zip(*memories, strict=True)))
        return _unbatch(self.step(*map(torch.stack, fields), memory))[: len(inputs)]


def _unbatch(prediction: MaskPrediction) -> list[MaskPrediction]:
    """Splits a batch into one prediction for each object. Everything except the memory moves to the CPU."""
    *outputs, memory = prediction
    memory_copy = [tensor.clone() for tensor in memory]
    outputs_on_cpu = [tensor.cpu() for tensor in outputs]
    memories = itertools.starmap(TrackerMemory, zip(*memory_copy, strict=True))
    return list(itertools.starmap(MaskPrediction, zip(*outputs_on_cpu, memories, strict=True)))


def resolve_overlaps(masks: np.ndarray) -> None:
    """Gives each pixel that lies in two of the masks, bool [N, H, W], to the smaller mask. This works in place.

    The smaller mask wins because a gripper's mask tends to include the object that it holds. Two masks whose IoU is at
    least `SAME_OBJECT_IOU` are left unchanged, so that the quality score can flag them.
    """
    areas = [np.count_nonzero(mask) for mask in masks]
    for small, large in itertools.combinations(np.argsort(areas), 2):
        overlap = masks[small] & masks[large]
        count = np.count_nonzero(overlap)
        if 0 < count < SAME_OBJECT_IOU * (areas[small] + areas[large] - count):
            masks[large] ^= overlap
