"""Writes HTML reports. Every report extends `page.html`, which has light and dark colours and needs no network."""

import math
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from objdream.core.utils.files import write_text


def write_page(path: Path, template: Path, **values: Any) -> None:
    """Renders a jinja2 `template` into `path`. All text among the `values` is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["percent"] = "{:.0%}".format
    environment.filters["number"] = format_number
    write_text(path, environment.get_template(template.name).render(values))


def format_number(value: float) -> str:
    """Formats a number with up to three significant digits.

    A magnitude below 0.00001 gets two digits and an exponent. NaN and infinity give "not a number".
    """
    if not math.isfinite(value):
        return "not a number"
    if 0 < abs(value) < 1e-5:
        return f"{value:.1e}"
    return np.format_float_positional(value + 0.0, precision=3, fractional=False, trim="-")
