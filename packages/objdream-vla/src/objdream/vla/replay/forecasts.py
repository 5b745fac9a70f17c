"""Scores the dynamics module's forecasts against baselines, and with its action input changed (Appendix B).

Axes: B origins (the frames from which the policy predicts), F future steps, N slots that are not the robot's,
M a mask's side.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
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

MIN_DISPLACEMENT = 0.01  # an object has moved if its centre shifts by more than this fraction of the image's diagonal
METRICS = ("centre_error", "box_iou", "mask_iou")


class Forecast(NamedTuple):
    """The predicted future geometry and masks of the slots. A baseline may predict no masks."""

    geometry: Tensor  # [B, F, N, 7]
    masks: Tensor | None  # [B, F, N, M, M] in 0..1


class Example(NamedTuple):
    """The forecast and the annotation at one origin, for drawing."""

    origin: int
    displacement: float  # of the object that moves most, as a fraction of the image's diagonal
    forecast: Forecast  # without the axis B
    truth: Targets


def centre_distance(first: Tensor, second: Tensor, size: tuple[int, int]) -> Tensor:
    """Returns the distance between two geometries' centres, as a fraction of the diagonal of `size` (H, W)."""
    sides = first.new_tensor(size[::-1])
    return ((first - second)[..., CENTRE] * sides).norm(dim=-1) / sides.norm()


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    """Returns the IoU of boxes [..., 4], which are given as (x0, y0, x1, y1)."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        return (high - low).clamp(min=0).prod(-1)

    a0, a1 = first.split(2, -1)
    b0, b1 = second.split(2, -1)
    shared = area(a0.maximum(b0), a1.minimum(b1))
    return shared / (area(a0, a1) + area(b0, b1) - shared).clamp(min=1e-9)


def mask_iou(first: Tensor, second: Tensor) -> Tensor:
    """Returns the soft IoU of masks that hold each cell's covered fraction. An object may be smaller than a cell."""
    return first.minimum(second).sum((-2, -1)) / first.maximum(second).sum((-2, -1)).clamp(min=1e-9)


def mismatched_origins(tasks: np.ndarray) -> np.ndarray:
    """Returns for each origin the index of another origin of the same task, or its own index if there is no other.

    An origin is a frame from which the policy predicts, and `tasks` has each origin's instruction.
    """
    others = np.arange(len(tasks))
    rng = np.random.default_rng(0)
    for task in np.unique(tasks):
        rows = rng.permutation(np.flatnonzero(tasks == task))
        others[rows] = np.roll(rows, 1)
    return others


def score_forecasts(
    dynamics: Dynamics, future: Future, hidden: Tensor, samples: ReplaySamples
) -> tuple[dict[str, Any], list[Example]]:
    """Returns the scores of the forecasts, and one example from each batch.

    The scores are nested by subset and then by forecast. They hold each metric's mean, and its mean at each horizon.
    They are empty if no object has an annotated mask both at an origin and later. `hidden` has the final hidden states
    of the object tokens at every origin.

    An origin is a frame from which the policy predicts. The subset "unclamped" has every object that is annotated and
    visible at both times, and "displacement" has those that also move by over `MIN_DISPLACEMENT`.
    """
    spec = samples.sampler.spec
    object_states = dynamics.final_norm(hidden)
    size = spec.cameras[spec.external_camera]
    tasks = [canonical(episode.instruction) for episode in samples.dataset]
    others = mismatched_origins(np.array(tasks)[samples.episodes])
    sums: defaultdict[tuple[str, str, str], Any] = defaultdict(int)
    counts: defaultdict[str, Any] = defaultdict(int)
    examples = []

    def embedding(rows: np.ndarray) -> Tensor:
        return future.embed_actions(future.propose(object_states[rows], samples.valid[rows]))

    for rows in samples.batch_rows():
        targets = samples.batch(rows).targets
        before = samples.batch(rows, earlier=1).targets
        assert targets and before
        now, later = split_targets(targets, samples.valid[rows])
        now = _present_objects(now)
        before = _present_objects(before)
        action_embedding = embedding(rows)
        present = dynamics.d_cur(object_states[rows, :-ROBOT_SLOTS])
        predictions = {
            "native_action": future(object_states[rows], action_embedding),
            "no_action": future(object_states[rows], torch.zeros_like(action_embedding)),
            "mismatched_action": future(object_states[rows], embedding(others[rows])),
            "persistence": present,
        }
        forecasts = {
            name: Forecast(output.geometry, output.mask_logits.sigmoid()) for name, output in predictions.items()
        }
        forecasts["constant_velocity"] = Forecast(_extrapolated(before, now, samples.sampler.forecast_steps), None)

        unclamped = later.labelled & later.visible & now.labelled & now.visible
        moved = centre_distance(later.geometry, now.geometry, size) * unclamped
        for subset, in_subset in {"unclamped": unclamped, "displacement": moved > MIN_DISPLACEMENT}.items():
            counts[subset] += in_subset.sum((0, 2))
            for name, (geometry, masks) in forecasts.items():
                values = [
                    centre_distance(geometry, later.geometry, size),
                    box_iou(geometry[..., BOX], later.geometry[..., BOX]),
                ]
                values += [] if masks is None else [mask_iou(masks, later.masks)]
                for metric, value in zip(METRICS, values, strict=False):
                    sums[subset, name, metric] += (value * in_subset).sum((0, 2))
        most_moved = int(moved[:, -1].amax(1).argmax())
        native = predictions["native_action"]
        forecast = Forecast(native.geometry[most_moved], native.mask_logits[most_moved].sigmoid())
        truth = Targets(*(part[most_moved] for part in later))
        examples.append(Example(rows[most_moved], float(moved[most_moved, -1].max()), forecast, truth))
    return _mean_scores(sums, counts), examples


def _present_objects(targets: Targets) -> Targets:
    """Returns the targets of the present step, without the robot's slots."""
    return Targets(*(part[:, :1, :-ROBOT_SLOTS] for part in targets))


def _mean_scores(sums: Mapping[tuple[str, str, str], Tensor], counts: Mapping[str, Tensor]) -> dict[str, Any]:
    """Divides the sums [F] of each (subset, forecast, metric) by the subset's counts [F]. Empty subsets are dropped."""
    scores: dict[str, Any] = {subset: {"pairs": int(count.sum())} for subset, count in counts.items() if count.any()}
    for (subset, name, metric), total in sums.items():
        if subset in scores:
            means = scores[subset].setdefault(name, {})
            count = counts[subset]
            means[metric] = float(total.sum() / count.sum())
            means[f"{metric}_by_horizon"] = [float(t / n) if n else None for t, n in zip(total, count, strict=True)]
    return scores


def _extrapolated(before: Targets, now: Targets, steps: Sequence[int]) -> Tensor:
    """Extrapolates the annotated geometry at constant velocity. The policy's estimates would be a weaker baseline.

    `before` is one frame earlier than `now`, and `steps` has the number of frames by which each forecast looks ahead.
    """
    velocity = (now.geometry - before.geometry)[..., CENTRE] * (before.labelled & before.visible)[..., None]
    shift = velocity * velocity.new_tensor(steps)[:, None, None]
    return now.geometry + torch.cat([shift, shift, shift, shift[..., :1] * 0], dim=-1)
