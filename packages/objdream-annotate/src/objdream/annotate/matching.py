"""Decides which of a frame's proposed regions is which object, and how doubtful each choice is.

A region's cost for an object is the negative of a log-likelihood. The objects of a frame are assigned together, so an
object that is easy to recognise takes its region away from a look-alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from objdream.annotate.locating import SAME_OBJECT_IOU
from objdream.annotate.prompts import DOUBTFUL
from objdream.annotate.regions import Regions

# The weights were fitted by logistic regression to simulated scenes. See `tools/bench_grounding.py`.
LOOK_WEIGHTS = {"features": 8.0, "close_ups": 8.0, "colours": 14.0}
SIZE_WEIGHT = 5.0
QUALITY_WEIGHT = 2.0
PLACE_WEIGHT = 3.0
PLACE_RADIUS = 0.08  # A region counts as being in an exemplar's place within about this fraction of the frame.
RIVAL_WEIGHT = 1.0
ABSENT_COST = 20.0
TWIN_MARGIN = 3.0  # Regions whose costs differ by less than this look alike.
FLAGGED_ERROR = 0.2  # A choice is flagged if it is more likely than this to be wrong.
BEAM = 200  # This many joint assignments are considered.


class Query(NamedTuple):
    """One object to find in a frame, with the regions that were proposed for it."""

    regions: Regions
    exemplars: Regions
    rivals: Regions | None
    """The exemplars of the other objects, if there are any."""
    side: str
    """The "left" or "right" in the object's phrase, if it has one."""
    name: str
    """The rest of the phrase."""


class Match(NamedTuple):
    """An object's region, or None if the object seems absent, and the doubt about that in 0..1."""

    region: Regions | None
    doubt: float


def look_costs(regions: Regions, exemplars: Regions) -> Tensor:
    """Returns how unlike each of K regions is to each of E exemplars, as [K, E]. Their places do not count."""
    costs = SIZE_WEIGHT * torch.cdist(_sides(regions).log(), _sides(exemplars).log(), p=1)
    for name, weight in LOOK_WEIGHTS.items():
        cosines = getattr(regions, name).float() @ getattr(exemplars, name).float().T
        costs += weight * (1 - cosines).clamp(min=0).sqrt()
    return costs


def _costs(query: Query) -> Tensor:
    """Returns the cost [K] of each of the query's regions."""
    regions = query.regions
    looks = look_costs(regions, query.exemplars).amin(1)
    distances = torch.cdist(_centres(regions), _centres(query.exemplars)).amin(1)
    costs = looks + QUALITY_WEIGHT * (1 - regions.quality)
    costs -= PLACE_WEIGHT * torch.exp(-0.5 * (distances / PLACE_RADIUS) ** 2)
    if query.rivals:
        costs += RIVAL_WEIGHT * (looks - look_costs(regions, query.rivals).amin(1) - TWIN_MARGIN).clamp(min=0)
    return costs


def match(queries: Sequence[Query], taken: Tensor) -> list[Match]:
    """Assigns a region, or none, to each object. `taken` [N, 4] holds the relative boxes of objects that are known."""
    # An object's last choice is to be absent. Its box is then NaN, which conflicts with no other box.
    boxes = [torch.cat([query.regions.boxes, torch.full((1, 4), torch.nan)]) for query in queries]
    choices = np.zeros((1, 0), int)
    totals = np.zeros(1)
    for n, query in enumerate(queries):
        costs = torch.cat([_costs(query), torch.tensor([ABSENT_COST])])
        costs[(box_iou(boxes[n], taken) > SAME_OBJECT_IOU).any(1)] = torch.inf
        extended = totals[:, None] + costs.numpy()
        for m in range(n):
            extended[_conflicts(queries[m], boxes[m], query, boxes[n]).numpy()[choices[:, m]]] = np.inf
        rows, columns = np.unravel_index(extended.argsort(None, kind="stable")[:BEAM], extended.shape)
        choices = np.column_stack([choices[rows], columns])
        totals = extended[rows, columns]
    chances = np.exp(totals[0] - totals)
    chances /= chances.sum()
    matches = []
    for query, own_boxes, chosen in zip(queries, boxes, choices.T, strict=True):
        best = int(chosen[0])
        agrees = (box_iou(own_boxes[best, None], own_boxes)[0] > SAME_OBJECT_IOU).numpy()[chosen] | (chosen == best)
        doubt = float(np.interp(chances[~agrees].sum(), [0, FLAGGED_ERROR, 1], [0, DOUBTFUL, 1]))
        matches.append(Match(query.regions.select([best]) if best < len(query.regions.boxes) else None, doubt))
    return matches


def _conflicts(first: Query, first_boxes: Tensor, second: Query, second_boxes: Tensor) -> Tensor:
    """Returns which pairs of boxes [K, L] two objects cannot have at once."""
    conflicts = box_iou(first_boxes, second_boxes) > SAME_OBJECT_IOU
    if first.name == second.name and {first.side, second.side} == {"left", "right"}:
        rightward = second_boxes[:, ::2].sum(1) - first_boxes[:, None, ::2].sum(2)
        conflicts |= rightward < 0 if first.side == "left" else rightward > 0
    return conflicts


def _sides(regions: Regions) -> Tensor:
    return regions.boxes[:, 2:] - regions.boxes[:, :2]


def _centres(regions: Regions) -> Tensor:
    return (regions.boxes[:, 2:] + regions.boxes[:, :2]) / 2
