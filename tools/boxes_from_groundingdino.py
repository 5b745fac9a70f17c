"""Writes a boxes file for `objdream annotate --boxes` with an original Grounding DINO `.pth` checkpoint.

groundingdino-py needs transformers 4, so run this tool from a checkout, in a separate virtual environment:

\b
  python -m venv dino && dino/bin/pip install groundingdino-py "transformers<5" packages/objdream-core
  dino/bin/python tools/boxes_from_groundingdino.py my_dataset swint_ogc.pth boxes.json --phrases "cup, plate"
"""

import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

sys.path += map(str, Path(__file__).resolve().parents[1].glob("packages/*/src"))

import click
import numpy as np
import torch
import torchvision.transforms.functional as TF
from groundingdino.models import build_model
from groundingdino.util.slconfig import SLConfig
from groundingdino.util.utils import clean_state_dict

from objdream.annotate.detector import caption, read_detections
from objdream.annotate.locating import locate_objects
from objdream.annotate.prompts import BoxesFile
from objdream.core import ObjDreamError, open_dataset
from objdream.core.config.overrides import read_overrides
from objdream.core.data.phrases import canonical
from objdream.core.errors import ErrorCode
from objdream.core.models.images import imagenet_normalise
from objdream.core.utils.progress import progress

LAYOUTS = {"swint": "GroundingDINO_SwinT_OGC.py", "swinb": "GroundingDINO_SwinB_cfg.py"}


def new_model(layout: str) -> torch.nn.Module:
    """Builds a Grounding DINO model with random weights. `layout` is a key of `LAYOUTS`."""
    return build_model(SLConfig.fromfile(str(files("groundingdino.config") / LAYOUTS[layout]))).eval()


class OriginalDetector:
    """A detector that runs an original Grounding DINO checkpoint through the groundingdino-py package."""

    def __init__(self, checkpoint: Path, layout: str, side: int) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.side = side
        self.model = new_model(layout).to(self.device)
        weights = clean_state_dict(torch.load(checkpoint, "cpu", weights_only=True)["model"])
        # Published checkpoints hold a few tensors that only training used.
        if missing := self.model.load_state_dict(weights, strict=False).missing_keys:
            raise ObjDreamError(
                f"{checkpoint} is not a complete {layout} model, because it lacks {missing[0]}: check --layout",
                ErrorCode.DAMAGED_FILE,
            )

    @torch.inference_mode()
    def __call__(self, frame: np.ndarray, names: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor]:
        image = TF.resize(TF.to_tensor(frame), self.side, max_size=self.side * 5 // 3)[None].to(self.device)
        output = self.model(imagenet_normalise(image), captions=[" . ".join(names) + " ."])
        _, spans = caption(self.model.tokenizer, names)
        return read_detections(output["pred_logits"][0], output["pred_boxes"][0], spans, frame)


@click.command(help=__doc__)
@click.argument("dataset")
@click.argument("checkpoint", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("output", type=Path)
@click.option("--phrases", required=True, metavar="LIST", help="The objects of every episode, separated by commas.")
@click.option(
    "--layout", type=click.Choice(list(LAYOUTS)), default="swint", show_default=True, help="The checkpoint's backbone."
)
@click.option(
    "--threshold", type=click.FloatRange(0, 1), default=0.3, show_default=True, help="The lowest score of a box."
)
@click.option(
    "--side",
    type=click.IntRange(256),
    default=800,
    show_default=True,
    help="Frames are resized so that their shorter side has this many pixels.",
)
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="data.KEY=VALUE",
    help="A dataset setting, as in `objdream annotate`.",
)
def main(dataset, checkpoint, output, phrases, layout, threshold, side, assignments) -> None:
    if output.exists():
        raise click.ClickException(f"{output} already exists: name a new file")
    try:
        settings = read_overrides(None, assignments).get("data", {})
        episodes = open_dataset(dataset, **settings)
        detector = OriginalDetector(checkpoint, layout, side)
        camera = episodes.external_camera(settings.get("camera"))
        found = {}
        texts = [text for text in map(canonical, phrases.split(",")) if text]
        with progress("Finding objects", len(episodes)) as advance:
            for episode in episodes:
                found[episode.index] = locate_objects(detector, episode, camera, texts, threshold)
                advance()
    except ObjDreamError as error:
        raise click.ClickException(str(error)) from error
    output.write_text(BoxesFile(camera=camera, episodes=found).model_dump_json(indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
