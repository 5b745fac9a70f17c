"""Decides which of a frame's proposed regions is which object, and how doubtful each choice is.

A region's cost for an object is the negative of a log-likelihood. The objects of a frame are assigned together, so an
object that is easy to recognise takes its region away from a look-alike.
"""

import itertools
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_area, box_iou

from objdream.annotate.locating import SAME_OBJECT_IOU
from objdream.annotate.prompts import DOUBTFUL
from objdream.annotate.regions import Regions
from objdream.core.data.phrases import GRIPPER

# The first three weights were fitted by logistic regression to simulated scenes, and rounded.
FEATURE_WEIGHT = 12.0
COLOUR_WEIGHT = 24.0
SIZE_WEIGHT = 7.0
QUALITY_WEIGHT = 10.0  # A whole object is preferred to a piece that happens to have the size of the exemplar.
PLACE_WEIGHT = 3.0
PLACE_RADIUS = 0.08  # A region counts as being in an exemplar's place within about this fraction of the frame.
TWIN_MARGIN = 3.0  # Two regions, or two exemplars, look alike if their costs differ by less than this.
TWIN_IOU = 0.2  # Regions whose boxes overlap less than this are different things.
SIDES = {"left": -1, "right": 1}
SIDE_WEIGHT = 8.0  # The cost of a "left" object's region if a twin lies to its left, and likewise for "right".
ABSENT_COST = 25.0  # An object is taken to be absent if no region costs less than this.
USUAL_COSTS = (7.0, 7.0, 7.0)  # These join the measured costs, so that a few episodes cannot set what is usual.
UNUSUAL_FACTOR = 1.7  # A cost is unusual at this multiple of the median cost, kept within the range below.
UNUSUAL_RANGE = (11.0, 20.0)
FLAGGED_ERROR = 0.15  # A choice is flagged if it is more likely than this to be wrong.
WHOLE_COVER = 0.8  # A region holds another if its box covers this fraction of the other's.
WHOLE_MARGIN = 6.0  # The whole of an object may cost this much more than a part of it.
WHOLE_QUALITY = 0.1  # Its mask's quality may be this much lower.
BEAM = 200  # This many joint assignments are considered.


class Query(NamedTuple):
    """One object to find in a frame, with the regions that were proposed for it."""

    regions: Regions
    exemplars: Regions
    places: Tensor
    """The boxes [N, 4] of the exemplars whose episodes have the same instruction, or else of all the exemplars."""
    rivals: Regions | None
    """The exemplars of the other objects, if there are any."""
    side: str
    """Where the object is in the picture among its look-alikes: "left", "right", or "" if that is not known."""
    kind: str
    """A name that the left and the right object of a pair have in common. It is `GRIPPER` for a gripper."""


class Match(NamedTuple):
    """The region that was chosen for an object."""

    box: Tensor  # [4]: corners as fractions of the frame's sides
    cost: float
    """How unlike the nearest exemplar the region looks."""
    error: float
    """The probability that another of the frame's regions, or none, is the object."""

    def doubt(self, unusual_cost: float) -> float:
        """Returns the doubt about the box in 0..1. It is over `DOUBTFUL` if the box should be looked at."""
        ambiguity = np.interp(self.error, [0, FLAGGED_ERROR, 1], [0, DOUBTFUL, 1])
        strangeness = np.interp(self.cost / unusual_cost, [0.5, 1, 2], [0, DOUBTFUL, 1])
        return round(float(max(ambiguity, strangeness)), 3)


def unusual_costs(matches: Mapping[str, Sequence[Match]]) -> dict[str, float]:
    """Returns the cost above which a match is doubtful even without a rival, for each object that `matches` lists.

    How much looks vary depends on the scene, so the matches of all its objects are the measure. An object's own matches
    would not do, because a poor exemplar makes many of them wrong. They only keep most of them from being flagged.
    """

    def median(found: Iterable[Match]) -> float:
        return statistics.median([*USUAL_COSTS, *(own.cost for own in found)])

    common = UNUSUAL_FACTOR * median(itertools.chain(*matches.values()))
    return {name: float(np.clip(max(common, median(own)), *UNUSUAL_RANGE)) for name, own in matches.items()}


def look_costs(regions: Regions, exemplars: Regions) -> Tensor:
    """Returns how unlike each of K regions is to the nearest exemplar, as [K]. Their places do not count."""

    def distances(first: Tensor, second: Tensor) -> Tensor:
        return (1 - first.float() @ second.float().T).clamp(min=0).sqrt()

    costs = SIZE_WEIGHT * torch.cdist(_sides(regions).log(), _sides(exemplars).log(), p=1)
    costs += FEATURE_WEIGHT * distances(regions.features, exemplars.features)
    costs += COLOUR_WEIGHT * distances(regions.colours, exemplars.colours)
    return costs.amin(1)


def _context_costs(query: Query, looks: Tensor) -> Tensor:
    """Returns what each region's mask, place, twins and rivals add to its cost. `looks` [K] holds its `look_costs`."""
    regions = query.regions
    centres = _centres(regions.boxes)
    distances = torch.cdist(centres, _centres(query.places)).amin(1)
    costs = QUALITY_WEIGHT * (regions.quality.max() - regions.quality)
    costs -= PLACE_WEIGHT * torch.exp(-0.5 * (distances / PLACE_RADIUS) ** 2)
    if query.rivals:
        costs += (looks - look_costs(regions, query.rivals) - TWIN_MARGIN).clamp(min=0)
    if query.side:
        is_twin = (looks < looks[:, None] + TWIN_MARGIN) & (box_iou(regions.boxes, regions.boxes) < TWIN_IOU)
        is_beyond = SIDES[query.side] * (centres[:, 0] - centres[:, :1]) > 0
        costs += SIDE_WEIGHT * (is_twin & is_beyond).any(1)
    return costs


def match(queries: Sequence[Query], taken: Tensor) -> list[Match | None]:
    """Returns each object's match, or None if it seems absent. `taken` [N, 4] holds known objects' relative boxes."""
    # An object's last choice is to be absent. Its box is then NaN, which conflicts with no other box.
    boxes = [torch.cat([query.regions.boxes, torch.full((1, 4), torch.nan)]) for query in queries]
    looks = [look_costs(query.regions, query.exemplars) for query in queries]
    choices = np.zeros((1, 0), int)  # [assignments, objects], with the least total cost first
    totals = np.zeros(1)
    for n, query in enumerate(queries):
        costs = torch.cat([looks[n] + _context_costs(query, looks[n]), torch.tensor([ABSENT_COST])])
        costs[(box_iou(boxes[n], taken) > SAME_OBJECT_IOU).any(1)] = torch.inf
        extended = totals[:, None] + costs.numpy()
        for m in range(n):
            extended[_conflicts(queries[m], boxes[m], query, boxes[n]).numpy()[choices[:, m]]] = np.inf
        rows, columns = np.unravel_index(extended.argsort(None, kind="stable")[:BEAM], extended.shape)
        choices = np.column_stack([choices[rows], columns])
        totals = extended[rows, columns]
    chances = np.exp(totals[0] - totals)
    chances /= chances.sum()
    matches: list[Match | None] = []
    for query, own_looks, own_boxes, chosen in zip(queries, looks, boxes, choices.T, strict=True):
        best = int(chosen[0])
        if best == len(own_looks):
            matches.append(None)
            continue
        # The whole of a gripper would include its wrist.
        box = own_boxes[best if query.kind == GRIPPER else _whole(query.regions, own_looks, best)]
        agrees = (box_iou(box[None], own_boxes)[0] > SAME_OBJECT_IOU).numpy()[chosen]
        matches.append(Match(box, float(own_looks[best]), chances[~agrees].sum()))
    return matches


def _whole(regions: Regions, looks: Tensor, part: int) -> int:
    """Returns the index of the largest region that holds the region `part`, and has about as good a look and mask.

    An exemplar may show only some of its object, as at the frame's edge. The same piece of it then costs least.
    """
    boxes = regions.boxes
    holds = (_cover(boxes[part, None], boxes) > WHOLE_COVER) & (box_iou(boxes[part, None], boxes) > SAME_OBJECT_IOU)
    is_good = (looks < looks[part] + WHOLE_MARGIN) & (regions.quality > regions.quality[part] - WHOLE_QUALITY)
    return int((box_area(boxes) * (holds[0] & is_good)).argmax())


def _conflicts(first: Query, first_boxes: Tensor, second: Query, second_boxes: Tensor) -> Tensor:
    """Returns which pairs of boxes [K, L] two objects cannot have at once."""
    conflicts = box_iou(first_boxes, second_boxes) > SAME_OBJECT_IOU
    if first.kind == second.kind and {first.side, second.side} == SIDES.keys():
        rightward = second_boxes[:, ::2].sum(1) - first_boxes[:, None, ::2].sum(2)
        conflicts |= SIDES[second.side] * rightward < 0
        # One object may lie on another, but a part of one of a pair must not pass for the other.
        conflicts |= _cover(first_boxes, second_boxes).maximum(_cover(second_boxes, first_boxes).T) > WHOLE_COVER
    return conflicts


def _sides(regions: Regions) -> Tensor:
    return regions.boxes[:, 2:] - regions.boxes[:, :2]


def _centres(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] + boxes[:, :2]) / 2


def _cover(first: Tensor, second: Tensor) -> Tensor:
    """Returns the fraction [K, L] of each of the `first` boxes that each of the `second` covers."""
    sides = first[:, None, 2:].minimum(second[:, 2:]) - first[:, None, :2].maximum(second[:, :2])
    return sides.clamp(min=0).prod(2) / box_area(first)[:, None]
