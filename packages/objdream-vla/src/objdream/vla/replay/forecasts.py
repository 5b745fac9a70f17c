"""Appendix B: the dynamics module's forecasts, against persistence and under interventions on its action.

Axes: B origins, F future steps, N slots that are not the robot's, M a mask's side.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from objdream.core.config.schema import ROBOT_SLOTS
from objdream.core.data.masks import BOX, CENTRE
from objdream.core.data.phrases import canonical
from objdream.encoder.targets import Targets
from objdream.vla.model.dynamics import Dynamics, Future, split_targets
from objdream.vla.replay.episodes import ReplaySamples

DISPLACEMENT = 0.01  # of the diagonal
METRICS = ("centre_error", "box_iou", "mask_iou")


class Forecast(NamedTuple):
    geometry: Tensor  # [B, F, N, 7]
    masks: Tensor | None  # [B, F, N, M, M] in 0..1


class Example(NamedTuple):
    """One origin, to draw."""

    origin: int
    moved: float
    forecast: Forecast  # without B
    truth: Targets


def distance(first: Tensor, second: Tensor, size: tuple[int, int]) -> Tensor:
    """Between the centres of two geometries, as a share of the diagonal of a picture of `size`, height first."""
    sides = first.new_tensor(size[::-1])
    return ((first - second)[..., CENTRE] * sides).norm(dim=-1) / sides.norm()


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    def area(low: Tensor, high: Tensor) -> Tensor:
        return (high - low).clamp(min=0).prod(-1)

    (a0, a1), (b0, b1) = first.split(2, -1), second.split(2, -1)
    shared = area(a0.maximum(b0), a1.minimum(b1))
    return shared / (area(a0, a1) + area(b0, b1) - shared).clamp(min=1e-9)


def mask_iou(first: Tensor, second: Tensor) -> Tensor:
    """Of the shares of each cell that they cover: an object may be smaller than a cell."""
    return first.minimum(second).sum((-2, -1)) / first.maximum(second).sum((-2, -1)).clamp(min=1e-9)


def mismatched(tasks: np.ndarray) -> np.ndarray:
    """For each origin, another of the same task, where there is one."""
    others, rng = np.arange(len(tasks)), np.random.default_rng(0)
    for task in np.unique(tasks):
        rows = rng.permutation(np.flatnonzero(tasks == task))
        others[rows] = np.roll(rows, 1)
    return others


def score_forecasts(
    dynamics: Dynamics, future: Future, hidden: Tensor, origins: ReplaySamples
) -> tuple[dict[str, Any], list[Example]]:
    """By subset, then by forecast: each metric's mean, and its mean at each horizon."""
    spec, o = origins.sampler.spec, dynamics.final_norm(hidden)
    size, tasks = spec.cameras[spec.external_camera], [canonical(each.instruction) for each in origins.dataset]
    others = mismatched(np.array(tasks)[origins.episodes])
    sums: defaultdict[tuple[str, str, str], Any] = defaultdict(int)
    counts: defaultdict[str, Any] = defaultdict(int)
    examples = []

    def embedding(rows: np.ndarray) -> Tensor:
        return future.embed_actions(future.propose(o[rows], origins.valid[rows]))

    for rows in origins.parts():
        targets, before = origins.batch(rows).targets, origins.batch(rows, earlier=1).targets
        assert targets and before
        now, later = split_targets(targets, origins.valid[rows])
        now, before = (Targets(*(part[:, :1, :-ROBOT_SLOTS] for part in each)) for each in (now, before))
        e_a, present = embedding(rows), dynamics.d_cur(o[rows, :-ROBOT_SLOTS])
        predictions = {
            "native_action": future(o[rows], e_a),
            "no_action": future(o[rows], torch.zeros_like(e_a)),
            "mismatched_action": future(o[rows], embedding(others[rows])),
            "persistence": present,
        }
        forecasts = {name: Forecast(each.geometry, each.mask_logits.sigmoid()) for name, each in predictions.items()}
        forecasts["constant_velocity"] = Forecast(_extrapolated(before, now, origins.sampler.forecast_steps), None)

        unclamped = later.labelled & later.visible & now.labelled & now.visible
        moved = distance(later.geometry, now.geometry, size) * unclamped
        for subset, chosen in {"unclamped": unclamped, "displacement": moved > DISPLACEMENT}.items():
            counts[subset] += chosen.sum((0, 2))
            for name, (geometry, masks) in forecasts.items():
                values = [
                    distance(geometry, later.geometry, size),
                    box_iou(geometry[..., BOX], later.geometry[..., BOX]),
                ]
                values += [] if masks is None else [mask_iou(masks, later.masks)]
                for metric, value in zip(METRICS, values, strict=False):
                    sums[subset, name, metric] += (value * chosen).sum((0, 2))
        at, native = int(moved[:, -1].amax(1).argmax()), predictions["native_action"]
        forecast = Forecast(native.geometry[at], native.mask_logits[at].sigmoid())
        examples.append(Example(rows[at], float(moved[at, -1].max()), forecast, Targets(*(p[at] for p in later))))

    scores: dict[str, Any] = {subset: {"pairs": int(count.sum())} for subset, count in counts.items() if count.any()}
    for (subset, name, metric), total in sums.items():
        if subset in scores:
            own, count = scores[subset].setdefault(name, {}), counts[subset]
            own[metric] = float(total.sum() / count.sum())
            own[f"{metric}_by_horizon"] = [float(t / n) if n else None for t, n in zip(total, count, strict=True)]
    return scores, examples


def _extrapolated(before: Targets, now: Targets, steps: Sequence[int]) -> Tensor:
    """The annotated geometry, moving on as it last moved. The policy's own estimates would be a weaker baseline."""
    velocity = (now.geometry - before.geometry)[..., CENTRE] * (before.labelled & before.visible)[..., None]
    shift = velocity * velocity.new_tensor(steps)[:, None, None]
    return now.geometry + torch.cat([shift, shift, shift, shift[..., :1] * 0], dim=-1)
