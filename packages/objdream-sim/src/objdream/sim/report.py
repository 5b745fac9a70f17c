"""An evaluation's HTML report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2


def write_report(path: Path, summary: Mapping[str, Any], outcomes: Sequence[Mapping[str, Any]]) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["percent"] = "{:.0%}".format
    path.write_text(environment.get_template("report.html").render(**summary, outcomes=outcomes), encoding="utf-8")
