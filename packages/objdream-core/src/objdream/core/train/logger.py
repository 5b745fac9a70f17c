"""What a stage shows of itself while it runs: JSON lines, and TensorBoard or Weights & Biases."""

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
from objdream.core.errors import ObjDreamError
from objdream.core.storage.run import Run
from objdream.core.utils.files import digest, write_text

PICTURE_SAMPLES = 4


def require_loggers(config: Config) -> None:
    for name in config.training.loggers:
        if not find_spec(name):
            raise ObjDreamError(f"training.loggers names {name}, which is not installed: run `pip install {name}`")


class TrainingLogger:
    """For the leading process alone. What an interrupted run logged after its checkpoint at `step` is dropped."""

    def __init__(self, accelerator: Accelerator, run: Run, number: int, step: int, begun: float) -> None:
        """`begun` tells this attempt at the stage from earlier ones."""
        name, self.accelerator, self.path = f"stage{number}", accelerator, run.folder / f"logs/stage{number}.jsonl"
        lines = self.path.read_text().splitlines(keepends=True) if self.path.exists() else []
        write_text(
            self.path, "".join(each for each in lines if each.endswith("\n") and json.loads(each)["step"] <= step)
        )
        wandb = {"name": f"{run.folder.resolve().name} {name}", "dir": self.path.parent}
        wandb |= {"id": digest(name, begun), "resume": "allow", "config": run.config.model_dump(mode="json")}
        accelerator.init_trackers("objdream", init_kwargs={"tensorboard": {"purge_step": step + 1}, "wandb": wandb})

    def log(self, step: int, values: dict[str, float]) -> None:
        with self.path.open("a") as file:
            print(json.dumps({"step": step, **values}), file=file)
        self.accelerator.log(values, step)

    def show(self, step: int, picture: np.ndarray) -> None:
        for tracker in self.accelerator.trackers:
            options: dict[str, Any] = {"dataformats": "NHWC"} if tracker.name == "tensorboard" else {}
            tracker.log_images({"predictions": picture[None]}, step=step, **options)

    def close(self) -> None:
        for tracker in self.accelerator.trackers:
            tracker.finish()


def mask_sheet(images: Tensor, columns: list[Tensor]) -> np.ndarray:
    """uint8 [H, W, 3]: a row for each of the first images [B, 3, S, S], under each column's masks [B, N, M, M]."""
    images, tiles = images[:PICTURE_SAMPLES].float().cpu(), []
    for masks in columns:
        masks = F.interpolate(masks[:PICTURE_SAMPLES].float().cpu(), images.shape[2:], mode="bilinear")
        cover, slot = masks.max(1)
        colours = torch.tensor(SLOT_COLOURS)[slot % len(SLOT_COLOURS)].movedim(-1, 1) / 255
        tiles.append(torch.lerp(images, colours, 0.7 * cover[:, None]))
    return (255 * torch.cat(tiles, dim=3).movedim(1, -1).flatten(0, 1)).to(torch.uint8).numpy()
