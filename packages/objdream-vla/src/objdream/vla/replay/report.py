"""Writes the report of a replay, as one HTML file."""

import base64
import io
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from PIL import Image

from objdream.core.utils.pages import write_page
from objdream.vla.replay import plots
from objdream.vla.replay.findings import Findings
from objdream.vla.replay.verdict import (
    BASELINE_WORDS,
    MIN_SHUFFLED_RATIO,
    Verdict,
    compare,
    is_far_off,
    is_ignored,
    is_small,
)


def write_report(
    path: Path, findings: Findings, verdict: Verdict, weights: Mapping[str, str], forecasts: Image.Image | None
) -> None:
    write_page(
        path,
        Path(__file__).with_name("report.html"),
        findings=findings,
        verdict=verdict,
        weights=weights,
        forecasts=_data_url(forecasts) if forecasts else None,
        plots=[plots.plot_joint(findings.traces, index, joint.span) for index, joint in enumerate(findings.joints)],
        view_box=f"0 0 {plots.WIDTH} {plots.HEIGHT}",
        baselines=BASELINE_WORDS,
        min_rise=MIN_SHUFFLED_RATIO - 1,
        bar_length=_bar_length,
        compare=compare,
        is_far_off=is_far_off,
        is_ignored=is_ignored,
        is_small=is_small,
    )


def _bar_length(value: float, peers: Iterable[float]) -> float:
    """Returns `value` as a percentage of the largest of its `peers`."""
    largest = max(filter(math.isfinite, peers), default=0)
    return round(100 * value / largest, 1) if largest and math.isfinite(value) else 0


def _data_url(picture: Image.Image) -> str:
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=85, subsampling=0)  # much smaller than a PNG, and thin lines stay sharp
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
