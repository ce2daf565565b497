"""Renders a report as one HTML file, which needs no script and no other file."""

from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any

import jinja2

from densedemo import charts, console
from densedemo.training.analysis import tables

_CURVES = {
    "roc": ("ROC curve", "false positive rate", "true positive rate"),
    "calibration": ("Calibration", "mean prediction", "mean label"),
}


def render(report: Mapping[str, Any]) -> str:
    """Returns the page. All text is escaped."""
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    sections, curves = tables.sections(report), list(_charts(report))
    return template.render(
        report=report, sections=sections, curves=curves, printable=console.printable
    )


def _charts(report: Mapping[str, Any]) -> Iterator[str]:
    for name, points in report["curves"].items():
        kind, _, label = name.partition("/")
        title, x_name, y_name = _CURVES[kind]
        series = {"model": points}
        if baseline := report.get("against", {}).get("curves", {}).get(name):
            series["baseline"] = baseline
        title += f" of {console.printable(label)}" if label else ""
        yield charts.curves(title, x_name, y_name, series, dotted=kind == "calibration")
