"""Success rates, with their confidence intervals."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from objdream.sim.episode import Outcome


def wilson_interval(successes: int, trials: int, z: float = 1.959964) -> tuple[float, float]:
    """Returns the Wilson score interval of a success rate. The default `z` gives 95% confidence."""
    centre = (successes + z**2 / 2) / (trials + z**2)
    radius = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    return max(0.0, centre - radius), min(1.0, centre + radius)


def score(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Returns the success rate with its interval, and the mean mask IoU if any episode has one."""
    successes = sum(outcome.success for outcome in outcomes)
    ious = [outcome.mask_iou for outcome in outcomes if outcome.mask_iou is not None]
    return {
        "success_rate": successes / len(outcomes),
        "interval_95": wilson_interval(successes, len(outcomes)),
        "successes": successes,
        "episodes": len(outcomes),
    } | ({"mask_iou": fmean(ious)} if ious else {})


def scores_by(outcomes: Sequence[Outcome], key: Callable[[Outcome], Any]) -> dict[Any, dict[str, Any]]:
    """Groups the outcomes by `key`, and returns the `score` of each group."""
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[key(outcome)].append(outcome)
    return {name: score(group) for name, group in groups.items()}
