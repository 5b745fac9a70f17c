"""Tracking with an original `.pt` checkpoint, through the `sam2` package's own video predictor."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from pickle import UnpicklingError

import numpy as np
import torch
from PIL import Image

from objdream.annotate.prompts import Prompt
from objdream.annotate.tracker import separate
from objdream.core.config.schema import Config
from objdream.core.errors import ObjDreamError, first_line
from objdream.core.runtime.device import autocast, pick_device

SIZES = {"tiny": "t", "small": "s", "base_plus": "b+", "large": "l"}


def is_original(source: str) -> bool:
    return source.endswith(".pt")


class OriginalTracker:
    """It works on whole frames at 1024 px, and holds the episode in memory at 13 MB a frame."""

    episodes_at_once = 1

    def __init__(self, config: Config) -> None:
        self.config, checkpoint = config, Path(config.annotate.tracker)
        if not (name := re.match(rf"(sam2(?:\.1)?)_hiera_({'|'.join(SIZES)})", checkpoint.name)):
            raise ObjDreamError(
                f"{checkpoint} does not say which SAM2 it is: name it as published, sam2.1_hiera_tiny.pt"
            )
        if not find_spec("sam2"):
            raise ObjDreamError(f"{checkpoint} needs the sam2 package: run `pip install sam2`")
        from sam2.build_sam import build_sam2_video_predictor

        layout = f"configs/{name[1]}/{name[1]}_hiera_{SIZES[name[2]]}.yaml"
        try:  # the package reads tensors alone, and runs nothing from the file
            self.predictor = build_sam2_video_predictor(layout, checkpoint, pick_device(config))
        except (RuntimeError, KeyError, UnpicklingError) as error:
            raise ObjDreamError(f"could not load {checkpoint} with sam2: {first_line(error)}") from error

    @torch.inference_mode()
    def track(self, frames: Iterable[np.ndarray], prompts: Sequence[Sequence[Prompt]]) -> Iterator[np.ndarray]:
        """As `Tracker.track`."""
        with tempfile.TemporaryDirectory() as folder, autocast(self.config):
            for t, frame in enumerate(frames):
                Image.fromarray(frame).save(Path(folder) / f"{t}.jpg", quality=98, subsampling=0)
            state = self.predictor.init_state(folder, offload_video_to_cpu=True, offload_state_to_cpu=True)
            for n, own in enumerate(prompts):
                for prompt in (each for each in own if each.box):
                    self.predictor.add_new_points_or_box(state, prompt.frame, n, box=prompt.box)
            for t, tracks, logits in self.predictor.propagate_in_video(state, start_frame_idx=0):
                masks = np.zeros((len(prompts), *frame.shape[:2]), bool)
                masks[tracks] = (logits[:, 0] > 0).cpu().numpy()
                masks[[t < own[0].frame for own in prompts]] = False
                separate(masks)
                yield masks
