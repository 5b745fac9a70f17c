"""Writes the HTML report of an evaluation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from objdream.core.utils.pages import write_page
from objdream.sim.episode import Outcome
from objdream.sim.scores import scores_by


def write_report(path: Path, summary: Mapping[str, Any], outcomes: Sequence[Outcome]) -> None:
    write_page(
        path,
        Path(__file__).with_name("report.html"),
        summary=summary,
        outcomes=outcomes,
        tasks=sorted(scores_by(outcomes, lambda outcome: (outcome.suite, outcome.task)).items()),
        cells=scores_by(outcomes, lambda outcome: (outcome.suite, outcome.task, outcome.shift)),
    )
