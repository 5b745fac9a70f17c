"""An evaluation's HTML report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from objdream.core.files import write_text
from objdream.sim.episode import Outcome
from objdream.sim.scores import scores_by


def write_report(path: Path, summary: Mapping[str, Any], outcomes: Sequence[Outcome]) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["percent"] = "{:.0%}".format
    page = environment.get_template("report.html").render(
        summary=summary,
        outcomes=outcomes,
        tasks=sorted(scores_by(outcomes, lambda each: (each.suite, each.task)).items()),
        cells=scores_by(outcomes, lambda each: (each.suite, each.task, each.shift)),
    )
    write_text(path, page)
