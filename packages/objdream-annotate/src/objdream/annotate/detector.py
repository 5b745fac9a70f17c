"""Phrase-grounded localisation with Grounding DINO."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert, box_iou, nms
from transformers import AutoProcessor, GroundingDinoForObjectDetection

from objdream.annotate.prompts import Prompt
from objdream.core.config import ROBOT_SLOTS, Config
from objdream.core.nn.device import autocast, pick_device
from objdream.core.nn.pretrained import load_described, load_model
from objdream.core.phrases import GRIPPER, gripper_phrases, split_side

SAME_OBJECT_IOU = 0.5


class Detector:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.processor = load_described(AutoProcessor, config.annotate.detector)
        self.model = load_model(GroundingDinoForObjectDetection, config.annotate.detector).to(pick_device(config))

    @torch.inference_mode()
    def __call__(self, frame: np.ndarray, phrases: Sequence[str]) -> list[Prompt]:
        """A prompt for each phrase, then one for each gripper found, in a uint8 [H, W, 3] frame."""
        # The detector knows nothing of left and right: it is asked for the thing, and the side picks among its boxes.
        names = list(dict.fromkeys([*(split_side(phrase)[1] for phrase in phrases), GRIPPER]))
        boxes, scores = self._detect(frame, names)
        candidates = {}
        for name, score in zip(names, scores, strict=True):
            kept = nms(boxes, score, SAME_OBJECT_IOU)
            candidates[name] = boxes[kept[score[kept] >= self.config.annotate.detector_threshold]]
        return assign_boxes(phrases, candidates)

    def _detect(self, frame: np.ndarray, names: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Boxes [Q, 4] in pixels, and each name's score for them [len(names), Q]."""
        tokenizer = self.processor.tokenizer
        words = [tokenizer.encode(name, add_special_tokens=False, split_special_tokens=True) for name in names]
        # "name. name." is the caption that the model was trained on.
        ids, spans = [tokenizer.cls_token_id], []
        for tokens in words:
            spans.append(slice(len(ids), len(ids) + len(tokens)))
            ids += [*tokens, tokenizer.convert_tokens_to_ids(".")]
        inputs = self.processor.image_processor(frame, input_data_format="channels_last", return_tensors="pt")
        inputs["input_ids"] = torch.tensor([[*ids, tokenizer.sep_token_id]])
        with autocast(self.config):
            output = self.model(**inputs.to(self.model.device))
        by_token = output.logits[0].float().sigmoid().cpu()
        boxes = box_convert(output.pred_boxes[0].float().cpu(), "cxcywh", "xyxy").clamp(0, 1)
        scores = torch.stack([by_token[:, span].amax(1) for span in spans])
        return boxes * torch.tensor(frame.shape[1::-1]).repeat(2), scores


def assign_boxes(phrases: Sequence[str], candidates: dict[str, Tensor]) -> list[Prompt]:
    """Give each phrase a box of its own, from each name's boxes [K, 4], best first."""
    taken = torch.zeros(0, 4)
    prompts = []
    for phrase in phrases:
        side, name = split_side(phrase)
        boxes = candidates[name]
        if side:
            boxes = _left_to_right(boxes[:2])
            boxes = boxes[:1] if side == "left" else boxes[-1:]
        boxes = boxes[(box_iou(boxes, taken) < SAME_OBJECT_IOU).all(1)][:1]
        taken = torch.cat([taken, boxes])
        prompts.append(Prompt(phrase=phrase, box=tuple(boxes[0].tolist()) if len(boxes) else None))
    boxes = candidates[GRIPPER]
    grippers = _left_to_right(boxes[(box_iou(boxes, taken) < SAME_OBJECT_IOU).all(1)][:ROBOT_SLOTS])
    texts = gripper_phrases(len(grippers))
    prompts += [Prompt(phrase=text, role="robot", box=box.tolist()) for text, box in zip(texts, grippers, strict=True)]
    return prompts


def _left_to_right(boxes: Tensor) -> Tensor:
    return boxes[boxes[:, ::2].sum(1).argsort()]
