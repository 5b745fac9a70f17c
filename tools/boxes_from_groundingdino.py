"""Writes a boxes file for `objdream annotate --boxes` with an original Grounding DINO `.pth` checkpoint.

groundingdino-py needs transformers 4, so run this from a checkout in an environment of its own:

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
from objdream.core.models.images import imagenet_normalise
from objdream.core.utils.progress import progress

LAYOUTS = {"swint": "GroundingDINO_SwinT_OGC.py", "swinb": "GroundingDINO_SwinB_cfg.py"}


def new_model(layout: str) -> torch.nn.Module:
    return build_model(SLConfig.fromfile(str(files("groundingdino.config") / LAYOUTS[layout]))).eval()


class OriginalDetector:
    def __init__(self, checkpoint: Path, layout: str, side: int) -> None:
        self.device, self.side = "cuda" if torch.cuda.is_available() else "cpu", side
        self.model = new_model(layout).to(self.device)
        weights = clean_state_dict(torch.load(checkpoint, "cpu", weights_only=True)["model"])
        # Published checkpoints hold a few tensors that only training used.
        if missing := self.model.load_state_dict(weights, strict=False).missing_keys:
            raise ObjDreamError(f"{checkpoint} is no complete {layout} model: it lacks {missing[0]}")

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
@click.option("--phrases", required=True, metavar="LIST", help="Comma-separated objects of every episode.")
@click.option("--layout", type=click.Choice(list(LAYOUTS)), default="swint", show_default=True)
@click.option("--threshold", type=click.FloatRange(0, 1), default=0.3, show_default=True)
@click.option("--side", type=click.IntRange(256), default=800, show_default=True, help="The picture's shorter side.")
@click.option("--set", "assignments", multiple=True, metavar="data.KEY=VALUE", help="As for `objdream annotate`.")
def main(dataset, checkpoint, output, phrases, layout, threshold, side, assignments) -> None:
    if output.exists():
        raise click.ClickException(f"{output} already exists: name a new file")
    try:
        settings = read_overrides(None, assignments).get("data", {})
        episodes, detector = open_dataset(dataset, **settings), OriginalDetector(checkpoint, layout, side)
        camera, found = episodes.external_camera(settings.get("camera")), {}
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
