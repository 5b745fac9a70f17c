"""Giving each phrase and gripper a box of its own, from what a detector offers."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou, nms

from objdream.annotate.prompts import Prompt
from objdream.core.config.schema import ROBOT_SLOTS
from objdream.core.data.dataset import Episode
from objdream.core.data.phrases import GRIPPER, gripper_phrases, split_side
from objdream.core.storage.annotation_status import Box

SAME_OBJECT_IOU = 0.5
LATER_LOOKS = 8  # frames, spread over the episode, in which what the first lacks is sought
TWO_ARM_WIDTH = 12  # an action with fewer dimensions has no second gripper to wait for

# (uint8 [H, W, 3], names) -> boxes [Q, 4] in pixels, and each name's score for them [len(names), Q]
Detect = Callable[[np.ndarray, Sequence[str]], tuple[Tensor, Tensor]]


def locate_objects(
    detect: Detect, episode: Episode, camera: str, phrases: Sequence[str], threshold: float
) -> list[Prompt]:
    """A prompt for each phrase, then one for each gripper, from the earliest frame tried in which it is found."""
    # A detector knows nothing of left and right: it is asked for the thing, and the side picks among its boxes.
    names = list(dict.fromkeys([*(split_side(phrase)[1] for phrase in phrases), GRIPPER]))
    objects, grippers = [Prompt(phrase=phrase, box=None) for phrase in phrases], list[Prompt]()
    expected = 2 if episode.actions.shape[1] >= TWO_ARM_WIDTH else 1
    for t in np.unique(np.linspace(0, len(episode), LATER_LOOKS + 1, endpoint=False, dtype=int)).tolist():
        boxes, scores = detect(episode.frame(camera, t), names)
        candidates = {}
        for name, score in zip(names, scores, strict=True):
            kept = nms(boxes, score, SAME_OBJECT_IOU)
            candidates[name] = torch.column_stack([boxes, score])[kept[score[kept] >= threshold]]
        # The detector may only have missed it until now, so nothing is claimed of the frames before.
        late = {"frame": t, "before": "unknown"} if t else {}
        found = [prompt.model_copy(update=late) for prompt in assign_boxes(phrases, candidates)]
        objects = [old if old.box or not new.box else new for old, new in zip(objects, found, strict=False)]
        if len(grippers) < expected:
            grippers = _with_newcomers(grippers, found[len(phrases) :])
        if len(grippers) >= expected and all(prompt.box for prompt in objects):
            break
    return objects + grippers


def _with_newcomers(known: list[Prompt], found: list[Prompt]) -> list[Prompt]:
    """Of more grippers than before, the nearest to the known one is the same, and keeps its earlier box."""
    if len(found) <= len(known):
        return known
    for old in known:
        same = int(np.argmin([np.abs(np.subtract(new.box or 0, old.box or 0)).sum() for new in found]))
        found[same] = old.model_copy(update={"phrase": found[same].phrase})
    return found


def assign_boxes(phrases: Sequence[str], candidates: dict[str, Tensor]) -> list[Prompt]:
    """From each name's boxes with their scores [K, 5], best first. A box that two phrases want goes to the surer."""
    claims = []
    for at, (side, name) in enumerate(parts := [split_side(phrase) for phrase in phrases]):
        boxes = candidates[name]
        if side:
            is_pair = ("left", name) in parts and ("right", name) in parts
            boxes = (
                _left_to_right(boxes[:2]) if len(boxes) >= 2 or not is_pair else boxes[:0]
            )  # a lone one may be either
            boxes = boxes[:1] if side == "left" else boxes[-1:]
        claims += [(box, at) for box in boxes]
    claims += [(box, len(phrases) + at) for at, box in enumerate(candidates[GRIPPER])]

    taken: dict[int, Tensor] = {}
    for box, at in sorted(claims, key=lambda claim: -float(claim[0][4])):
        if at not in taken and all(
            box_iou(box[None, :4], other[None, :4]) < SAME_OBJECT_IOU for other in taken.values()
        ):
            taken[at] = box
    prompts = [Prompt(phrase=text, box=_corners(taken[at]) if at in taken else None) for at, text in enumerate(phrases)]
    grippers = [box for at, box in taken.items() if at >= len(phrases)][:ROBOT_SLOTS]
    for text, box in zip(
        gripper_phrases(len(grippers)), sorted(grippers, key=lambda box: box[0] + box[2]), strict=True
    ):
        prompts.append(Prompt(phrase=text, role="robot", box=_corners(box)))
    return prompts


def _corners(box: Tensor) -> Box:
    x0, y0, x1, y1, _ = box.tolist()
    return x0, y0, x1, y1


def _left_to_right(boxes: Tensor) -> Tensor:
    return boxes[(boxes[:, 0] + boxes[:, 2]).argsort()]
