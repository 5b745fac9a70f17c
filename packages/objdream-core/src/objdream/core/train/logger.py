"""Logging a stage's losses and previews, as JSON lines and to TensorBoard or Weights & Biases."""

import json
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor

from objdream.core.config.schema import Config
from objdream.core.data.masks import SLOT_COLOURS
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.storage.run import Run
from objdream.core.utils.files import digest, write_text

PICTURE_SAMPLES = 4


def require_loggers(config: Config) -> None:
    """Checks that the package of each logger in `training.loggers` is installed."""
    for name in config.training.loggers:
        if not find_spec(name):
            raise ObjDreamError(
                f"training.loggers names {name}, which is not installed: run `pip install {name}`",
                ErrorCode.NOT_INSTALLED,
            )


class TrainingLogger:
    """The logs of one stage. Only the main process has a logger."""

    def __init__(self, accelerator: Accelerator, run: Run, number: int, step: int, begun: float) -> None:
        """Opens the logs at `step`, and drops any later entries of an interrupted training.

        `begun` is the training's start time, which identifies it to Weights & Biases.
        """
        name = f"stage{number}"
        self.accelerator = accelerator
        self.path = run.folder / f"logs/{name}.jsonl"
        lines = self.path.read_text().splitlines(keepends=True) if self.path.exists() else []
        kept = [line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= step]
        write_text(self.path, "".join(kept))
        wandb = {"name": f"{run.folder.resolve().name} {name}", "dir": self.path.parent}
        wandb |= {"id": digest(name, begun), "resume": "allow", "config": run.config.model_dump(mode="json")}
        accelerator.init_trackers("objdream", init_kwargs={"tensorboard": {"purge_step": step + 1}, "wandb": wandb})

    def log(self, step: int, values: dict[str, float]) -> None:
        with self.path.open("a") as file:
            print(json.dumps({"step": step, **values}), file=file)
        self.accelerator.log(values, step)

    def log_image(self, step: int, picture: np.ndarray) -> None:
        for tracker in self.accelerator.trackers:
            options: dict[str, Any] = {"dataformats": "NHWC"} if tracker.name == "tensorboard" else {}
            tracker.log_images({"predictions": picture[None]}, step=step, **options)

    def close(self) -> None:
        for tracker in self.accelerator.trackers:
            tracker.finish()


def mask_sheet(images: Tensor, columns: list[Tensor]) -> np.ndarray:
    """Draws masks over the first few `images` [B, 3, S, S], as one uint8 [H, W, 3] picture.

    Each image gets a row, and each entry of `columns`, which is masks [B, N, M, M], gets a column.
    """
    images = images[:PICTURE_SAMPLES].float().cpu()
    tiles = []
    for masks in columns:
        masks = F.interpolate(masks[:PICTURE_SAMPLES].float().cpu(), images.shape[2:], mode="bilinear")
        cover, slot = masks.max(1)
        colours = torch.tensor(SLOT_COLOURS)[slot % len(SLOT_COLOURS)].movedim(-1, 1) / 255
        tiles.append(torch.lerp(images, colours, 0.7 * cover[:, None]))
    return (255 * torch.cat(tiles, dim=3).movedim(1, -1).flatten(0, 1)).to(torch.uint8).numpy()
