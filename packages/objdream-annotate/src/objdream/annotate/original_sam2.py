"""Tracks masks with an original SAM2 `.pt` checkpoint, through the video predictor of the `sam2` package."""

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
from objdream.annotate.tracker import resolve_overlaps
from objdream.core.config.schema import Config
from objdream.core.errors import ErrorCode, ObjDreamError, first_line
from objdream.core.runtime.device import autocast, pick_device

SIZES = {"tiny": "t", "small": "s", "base_plus": "b+", "large": "l"}


def is_original(source: str) -> bool:
    """Returns whether a value of `annotate.tracker` names an original `.pt` checkpoint."""
    return source.endswith(".pt")


class OriginalTracker:
    """A tracker that runs the `sam2` package on whole frames at 1024 px.

    It holds the whole episode in memory, at 13 MB for each frame.
    """

    episodes_at_once = 1

    def __init__(self, config: Config) -> None:
        self.config = config
        checkpoint = Path(config.annotate.tracker)
        match = re.match(rf"(sam2(?:\.1)?)_hiera_({'|'.join(SIZES)})", checkpoint.name)
        if not match:
            raise ObjDreamError(
                f"the name of {checkpoint} does not show the SAM2 version and size: "
                "give the file its published name, such as sam2.1_hiera_tiny.pt",
                ErrorCode.INVALID_SETTING,
            )
        if not find_spec("sam2"):
            raise ObjDreamError(f"{checkpoint} needs the sam2 package: run `pip install sam2`", ErrorCode.NOT_INSTALLED)
        from sam2.build_sam import build_sam2_video_predictor

        version, size = match.groups()
        model_config = f"configs/{version}/{version}_hiera_{SIZES[size]}.yaml"
        try:  # The package reads only tensors from the file, and runs no code from it.
            self.predictor = build_sam2_video_predictor(model_config, checkpoint, pick_device(config))
        except (RuntimeError, KeyError, UnpicklingError) as error:
            raise ObjDreamError(
                f"could not load {checkpoint} with sam2: {first_line(error)}", ErrorCode.DAMAGED_FILE
            ) from error
        # The package stores its memory in bfloat16, which only autocast would convert for the float32 weights.
        self.predictor.memory_attention.register_forward_pre_hook(
            lambda _, args, inputs: (args, inputs | {"memory": inputs["memory"].float()}), with_kwargs=True
        )

    @torch.inference_mode()
    def track(self, frames: Iterable[np.ndarray], prompts: Sequence[Sequence[Prompt]]) -> Iterator[np.ndarray]:
        """Yields the masks of each frame as bool [N, H, W]. `prompts` holds the prompts of each of the N objects."""
        with tempfile.TemporaryDirectory() as folder, autocast(self.config):
            for t, frame in enumerate(frames):
                Image.fromarray(frame).save(Path(folder) / f"{t}.jpg", quality=98, subsampling=0)
            state = self.predictor.init_state(folder, offload_video_to_cpu=True, offload_state_to_cpu=True)
            for n, object_prompts in enumerate(prompts):
                for prompt in object_prompts:
                    if prompt.box:
                        self.predictor.add_new_points_or_box(state, prompt.frame, n, box=prompt.box)
            for t, tracks, logits in self.predictor.propagate_in_video(state, start_frame_idx=0):
                masks = np.zeros((len(prompts), *frame.shape[:2]), bool)
                masks[tracks] = (logits[:, 0] > 0).cpu().numpy()
                masks[[t < object_prompts[0].frame for object_prompts in prompts]] = False
                resolve_overlaps(masks)
                yield masks
