"""Assigns a detector's boxes to the phrases and the grippers, so that no two of them get the same box."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou, nms

from objdream.annotate.prompts import DOUBTFUL, Prompt
from objdream.core.config.schema import ROBOT_SLOTS
from objdream.core.data.dataset import Episode
from objdream.core.data.phrases import GRIPPER, gripper_count, gripper_phrases, split_side

SAME_OBJECT_IOU = 0.5  # Two boxes that overlap this much are treated as one object.
LATER_FRAMES = 8  # An object that is missing from the first frame is searched for in this many later frames.
SURE_MARGIN = 0.1  # A box is doubtful unless its score exceeds the threshold by this much.

# A detector takes a uint8 frame [H, W, 3] and a list of names. It returns boxes [Q, 4] in pixels, and the score of
# each name for each box [len(names), Q].
Detect = Callable[[np.ndarray, Sequence[str]], tuple[Tensor, Tensor]]


def locate_objects(
    detect: Detect, episode: Episode, camera: str, phrases: Sequence[str], threshold: float
) -> list[Prompt]:
    """Returns a prompt for each phrase, followed by a prompt for each gripper that was found.

    The search covers the first frame and up to `LATER_FRAMES` more, spread over the episode. Each box comes from the
    earliest of these frames in which its object was found. A phrase whose object is never found gets a prompt without a
    box. A box with a detector score below `threshold` is ignored.
    """
    # A detector does not understand left and right. It gets the name alone, and the side then selects a box.
    names = list(dict.fromkeys([*(split_side(phrase)[1] for phrase in phrases), GRIPPER]))
    objects = [Prompt(phrase=phrase, box=None) for phrase in phrases]
    grippers: list[Prompt] = []
    expected_grippers = gripper_count(episode.actions.shape[1])
    for t in np.unique(np.linspace(0, len(episode), LATER_FRAMES + 1, endpoint=False, dtype=int)).tolist():
        boxes, scores = detect(episode.frame(camera, t), names)
        candidates = {}
        for name, score in zip(names, scores, strict=True):
            kept = nms(boxes, score, SAME_OBJECT_IOU)
            candidates[name] = torch.column_stack([boxes, score])[kept[score[kept] >= threshold]]
        # The detector may simply have missed the object until now, so the earlier frames stay unlabelled.
        late = {"frame": t, "before": "unknown"} if t else {}
        found = [prompt.model_copy(update=late) for prompt in assign_boxes(phrases, candidates, threshold)]
        objects = [old if old.box or not new.box else new for old, new in zip(objects, found, strict=False)]
        if len(grippers) < expected_grippers:
            grippers = _merge_grippers(grippers, found[len(phrases) :])
        if len(grippers) >= expected_grippers and all(prompt.box for prompt in objects):
            break
    return objects + grippers


def _merge_grippers(known: list[Prompt], found: list[Prompt]) -> list[Prompt]:
    """Returns `known`, or the grippers in `found` if there are more of those.

    In `found`, which is changed in place, the gripper nearest to each known gripper gets that gripper's earlier box.
    """
    if len(found) <= len(known):
        return known
    for old in known:
        nearest = int(np.argmin([np.abs(np.subtract(new.box or 0, old.box or 0)).sum() for new in found]))
        found[nearest] = old.model_copy(update={"phrase": found[nearest].phrase})
    return found


def assign_boxes(phrases: Sequence[str], candidates: dict[str, Tensor], threshold: float = 0) -> list[Prompt]:
    """Returns a prompt for each phrase, followed by a prompt for each gripper from left to right.

    `candidates` maps each name to its boxes and scores [K, 5], with the highest score first. If two phrases match the
    same box, the phrase with the higher score gets that box. A phrase that is left with no box gets `box=None`.
    The nearer a score is to `threshold`, the more doubtful its box is.
    """
    # A claim pairs a box with the index of its phrase. The grippers' indices follow those of the phrases.
    claims = []
    sides_and_names = [split_side(phrase) for phrase in phrases]
    for index, (side, name) in enumerate(sides_and_names):
        boxes = candidates[name]
        if side:
            is_pair = ("left", name) in sides_and_names and ("right", name) in sides_and_names
            if is_pair and len(boxes) < 2:
                continue  # A single box could be either object of the pair.
            boxes = _left_to_right(boxes[:2])
            boxes = boxes[:1] if side == "left" else boxes[-1:]
        claims += [(box, index) for box in boxes]
    claims += [(box, index) for index, box in enumerate(candidates[GRIPPER], start=len(phrases))]

    taken: dict[int, Tensor] = {}
    for box, index in sorted(claims, key=lambda claim: -float(claim[0][4])):
        overlaps = (box_iou(box[None, :4], other[None, :4]) for other in taken.values())
        if index not in taken and all(overlap < SAME_OBJECT_IOU for overlap in overlaps):
            taken[index] = box
    prompts = [
        _detected(text, "object", taken[index], threshold) if index in taken else Prompt(phrase=text, box=None)
        for index, text in enumerate(phrases)
    ]
    grippers = [box for index, box in taken.items() if index >= len(phrases)][:ROBOT_SLOTS]
    grippers.sort(key=lambda box: box[0] + box[2])
    for text, box in zip(gripper_phrases(len(grippers)), grippers, strict=True):
        prompts.append(_detected(text, "robot", box, threshold))
    return prompts


def _detected(phrase: str, role: Literal["object", "robot"], box: Tensor, threshold: float) -> Prompt:
    x0, y0, x1, y1, score = box.tolist()
    sure = min(threshold + SURE_MARGIN, (threshold + 1) / 2)
    doubt = float(np.interp(score, [threshold, sure, 1], [1, DOUBTFUL, 0]))
    return Prompt(phrase=phrase, role=role, box=(x0, y0, x1, y1), origin="detector", doubt=doubt)


def _left_to_right(boxes: Tensor) -> Tensor:
    return boxes[(boxes[:, 0] + boxes[:, 2]).argsort()]
