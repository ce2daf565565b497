"""Renders results as text for the terminal, and as one HTML page that needs no other file."""

from functools import partial
from pathlib import Path

import jinja2

from densedemo import charts, console
from densedemo.bench.cases import PROGRAMS, RUNNERS
from densedemo.bench.results import CaseResult, Figure, RatioResult, Results

_DECIMALS = {"samples_per_second": 0, "steps_per_second": 2, "latency_ms": 1, "peak_rss_mb": 0}
_HEADINGS = ("samples/s", "steps/s", "latency ms", "peak MB", "input wait", "quality", "accuracy")
_WITHOUT_COLUMNS = (
    "busiest_sent_mb",
    "lookup_skew",
    "row_skew",
    "p99_ms",
    "p99_growth",
    "ready_seconds",
    "private_mb",
)
_MOST_POINTS = 300  # of a loss curve


def as_text(results: Results) -> str:
    """Returns the tables of cases and ratios, followed by the notes."""
    lines = []
    for rows in (_case_rows(results.cases), _ratio_rows(results.ratios)):
        if len(rows) > 1:
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines += ["", *console.table(rows, [widths[0], *(2 + w for w in widths[1:])])]
    return "\n".join([*lines, "", *_notes(results.cases)])


def as_files(results: Results) -> dict[str, str]:
    """Returns the text of report.html and, if any case ran, of throughput.svg, by file name."""
    groups: dict[str, list[CaseResult]] = {}
    for result in results.cases:
        if result.status == "ok":
            groups.setdefault(result.case.name, []).append(result)
    svgs = {
        heading: [svg for name, group in groups.items() if (svg := draw(name, group))]
        for heading, draw in _CHARTS.items()
    }
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    html = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        results=results,
        notes=_notes(results.cases),
        ratio_rows=_ratio_rows(results.ratios),
        case_rows=_case_rows(results.cases),
        charts=svgs,
    )
    return {"report.html": html} | ({"throughput.svg": svgs["Throughput"][0]} if groups else {})


def _notes(results: list[CaseResult]) -> list[str]:
    """Returns a line for each case that did not run, and for each broken limit and regression."""
    lines = [f"{r.case.label} is absent: {r.reason}" for r in results if r.status == "absent"]
    lines += [f"{r.case.label} failed: {r.reason}" for r in results if r.status == "failed"]
    for result in results:
        # These figures are shown only for a case that has a limit on one.
        names = [name for name in _WITHOUT_COLUMNS if name in result.figures]
        if names and result.case.max.keys() & _WITHOUT_COLUMNS:
            figures = ", ".join(f"{name} {result.figures[name].median:,.3f}" for name in names)
            lines.append(f"{result.case.label}: {figures}")
    return lines + [f"{r.case.label}: {problem}" for r in results for problem in r.problems]


def _case_rows(results: list[CaseResult]) -> list[list[str]]:
    rows = [["case", *_HEADINGS]]
    for result in results:
        if not (figures := result.figures):
            rows.append([result.case.label, result.status, *[""] * 6])
            continue
        text = partial(_with_spread, repeats=len(result.records))
        row = [result.case.label, *(text(figures[n], d) for n, d in _DECIMALS.items())]
        wait = figures.get("input_wait_share")
        quality = next((name for name in ("auc", "hr_at_10", "loss") if name in figures), None)
        row.append(f"{wait.median:.1%}" if wait else "")
        row.append(f"{quality} {text(figures[quality], 4)}" if quality else "")
        row.append(text(figures["accuracy"], 4) if "accuracy" in figures else "")
        rows.append(row)
    return rows


def _with_spread(figure: Figure, decimals: int, repeats: int) -> str:
    """Returns a figure's median, with half the range of its repeats as the spread, if there are several."""
    median = f"{figure.median:,.{decimals}f}"
    spread = (figure.max - figure.min) / 2 / figure.median if figure.median else 0
    return f"{median} ±{spread:.0%}" if repeats > 1 else median


def _ratio_rows(ratios: list[RatioResult]) -> list[list[str]]:
    rows = [["ratio", "measured", "target", ""]]
    for ratio in ratios:
        value = "not run" if ratio.value is None else f"{ratio.value:.2f}×"
        target = "" if ratio.target is None else f"{ratio.target:g}×"
        verdict = {True: "met", False: "missed", None: ""}[ratio.met]
        rows.append([ratio.name, value, target, verdict])
    return rows


def _throughput_chart(name: str, results: list[CaseResult]) -> str:
    rows = []
    for result in results:
        speed = result.figures["samples_per_second"]
        colour = [*RUNNERS, *PROGRAMS].index(result.case.runner)
        rows.append((result.case.variant(), colour, speed.median, speed.min, speed.max))
    return charts.bars(f"{name}: samples a second (median and range of the repeats)", rows)


def _phases_chart(name: str, results: list[CaseResult]) -> str | None:
    rows = {result.case.variant(): result.phases_ms for result in results if result.phases_ms}
    return charts.stacked_bars(f"{name}: a step by phase", rows) if rows else None


def _scaling_chart(name: str, results: list[CaseResult]) -> str | None:
    speeds: dict[str, dict[int, float]] = {}
    for result in results:
        by_workers = speeds.setdefault(result.case.variant(omit=["workers"]), {})
        by_workers[result.case.workers] = result.figures["samples_per_second"].median
    series = {
        variant: {workers: by_workers[workers] / by_workers[1] for workers in sorted(by_workers)}
        for variant, by_workers in speeds.items()
        if len(by_workers) > 1 and 1 in by_workers
    }
    if not series:
        return None
    ideal = "ideal, if each worker brings its own cores"
    most = max(map(max, series.values()))
    series[ideal] = {1: 1, most: most}
    return charts.lines(f"{name}: throughput over one worker's", "workers", series, dashed=ideal)


def _loss_chart(name: str, results: list[CaseResult]) -> str | None:
    series = {
        r.case.variant(): dict(list(enumerate(r.losses))[:: len(r.losses) // _MOST_POINTS + 1])
        for r in results
        if r.losses
    }
    return charts.lines(f"{name}: training loss", "step", series) if series else None


# Each draws the cases of one name, or gives None if they have nothing of its kind to show.
_CHARTS = {
    "Throughput": _throughput_chart,
    "Phases": _phases_chart,
    "Scaling": _scaling_chart,
    "Loss": _loss_chart,
}
