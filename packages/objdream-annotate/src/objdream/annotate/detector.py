"""Phrase-grounded localisation with Grounding DINO."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert
from transformers import AutoProcessor, GroundingDinoForObjectDetection

from objdream.core.config.schema import Config
from objdream.core.models.pretrained import load_model, load_model_config
from objdream.core.runtime.device import autocast, pick_device


class Detector:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.processor = load_model_config(AutoProcessor, config.annotate.detector)
        self.model = load_model(GroundingDinoForObjectDetection, config.annotate.detector).to(pick_device(config))

    @torch.inference_mode()
    def __call__(self, frame: np.ndarray, names: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Boxes [Q, 4] in the pixels of a uint8 [H, W, 3] frame, and each name's score for them [len(names), Q]."""
        ids, spans = caption(self.processor.tokenizer, names)
        inputs = self.processor.image_processor(frame, input_data_format="channels_last", return_tensors="pt")
        inputs["input_ids"] = torch.tensor([ids])
        with autocast(self.config):
            output = self.model(**inputs.to(self.model.device))
        return read_detections(output.logits[0], output.pred_boxes[0], spans, frame)


def caption(tokenizer: Any, names: Sequence[str]) -> tuple[list[int], list[slice]]:
    """The tokens of "name. name.", the form that the model was trained on, and where each name lies among them."""
    ids, spans = [tokenizer.cls_token_id], []
    for name in names:
        tokens = tokenizer.encode(name, add_special_tokens=False, split_special_tokens=True) or [tokenizer.unk_token_id]
        spans.append(slice(len(ids), len(ids) + len(tokens)))
        ids += [*tokens, tokenizer.convert_tokens_to_ids(".")]
    return [*ids, tokenizer.sep_token_id], spans


def read_detections(
    logits: Tensor, centres: Tensor, spans: Sequence[slice], frame: np.ndarray
) -> tuple[Tensor, Tensor]:
    """What `Detect` gives, from Grounding DINO's logits [Q, tokens] and boxes [Q, 4] as shares of the frame."""
    boxes = box_convert(centres.float().cpu(), "cxcywh", "xyxy").clamp(0, 1) * torch.tensor(frame.shape[1::-1]).repeat(
        2
    )
    scores = torch.stack([logits[:, span].float().amax(1).sigmoid().cpu() for span in spans])
    is_box = (boxes[:, 2:] - boxes[:, :2] > 1).all(1)
    return boxes[is_box], scores[:, is_box]
