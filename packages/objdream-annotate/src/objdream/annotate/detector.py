"""Finds the boxes of named objects with Grounding DINO."""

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
    """An open-vocabulary object detector: Grounding DINO, loaded through transformers."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.processor = load_model_config(AutoProcessor, config.annotate.detector)
        self.model = load_model(GroundingDinoForObjectDetection, config.annotate.detector).to(pick_device(config))

    @torch.inference_mode()
    def __call__(self, frame: np.ndarray, names: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Finds the named objects in a uint8 frame [H, W, 3].

        Returns boxes [Q, 4] in pixels, and the score of each name for each box [len(names), Q].
        """
        ids, spans = caption(self.processor.tokenizer, names)
        inputs = self.processor.image_processor(frame, input_data_format="channels_last", return_tensors="pt")
        inputs["input_ids"] = torch.tensor([ids])
        with autocast(self.config):
            output = self.model(**inputs.to(self.model.device))
        return read_detections(output.logits[0], output.pred_boxes[0], spans, frame)


def caption(tokenizer: Any, names: Sequence[str]) -> tuple[list[int], list[slice]]:
    """Returns the token ids of a caption that lists the names, and the span of each name among those ids.

    The caption has the form "name. name.", on which the model was trained.
    """
    ids = [tokenizer.cls_token_id]
    spans = []
    for name in names:
        tokens = tokenizer.encode(name, add_special_tokens=False, split_special_tokens=True) or [tokenizer.unk_token_id]
        spans.append(slice(len(ids), len(ids) + len(tokens)))
        ids += [*tokens, tokenizer.convert_tokens_to_ids(".")]
    return [*ids, tokenizer.sep_token_id], spans


def read_detections(
    logits: Tensor, relative_boxes: Tensor, spans: Sequence[slice], frame: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Converts Grounding DINO's output to boxes [Q, 4] in pixels and each name's scores for them [len(spans), Q].

    `logits` is [Q, tokens]. `relative_boxes` [Q, 4] holds centres and sizes as fractions of the frame. Boxes that are
    at most one pixel wide or high are dropped. `spans` holds the token positions of each name, from `caption`.
    """
    corners = box_convert(relative_boxes.float().cpu(), "cxcywh", "xyxy").clamp(0, 1)
    boxes = corners * torch.tensor(frame.shape[1::-1]).repeat(2)
    scores = torch.stack([logits[:, span].float().amax(1).sigmoid().cpu() for span in spans])
    is_box = (boxes[:, 2:] - boxes[:, :2] > 1).all(1)
    return boxes[is_box], scores[:, is_box]
