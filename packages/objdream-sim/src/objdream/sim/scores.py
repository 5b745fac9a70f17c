"""Success rates, with their intervals."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from objdream.sim.episode import Outcome


def wilson_interval(successes: int, trials: int, z: float = 1.959964) -> tuple[float, float]:
    centre = (successes + z**2 / 2) / (trials + z**2)
    radius = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    return max(0.0, centre - radius), min(1.0, centre + radius)


def score(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    successes, ious = sum(each.success for each in outcomes), [e.mask_iou for e in outcomes if e.mask_iou is not None]
    return {
        "success_rate": successes / len(outcomes),
        "interval_95": wilson_interval(successes, len(outcomes)),
        "successes": successes,
        "episodes": len(outcomes),
    } | ({"mask_iou": fmean(ious)} if ious else {})


def scores_by(outcomes: Sequence[Outcome], key: Callable[[Outcome], Any]) -> dict[Any, dict[str, Any]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[key(outcome)].append(outcome)
    return {name: score(group) for name, group in groups.items()}
