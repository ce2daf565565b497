"""The benchmark's report: one HTML file that needs no other."""

from html import escape
from typing import Any

from densedemo.bench import charts, results
from densedemo.bench.results import Result
from densedemo.bench.suite import PROGRAMS
from densedemo.training.config import RUNNERS

_STYLE = """
body { font: 15px/1.45 sans-serif; color: #1a1a1a; max-width: 1050px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; font-size: 13px } svg { display: block; max-width: 900px; margin: 1em 0 }
th, td { padding: 3px 10px; border-bottom: 1px solid #ddd; text-align: right; white-space: nowrap }
th:first-child, td:first-child { text-align: left } li { color: #a33 } div { overflow-x: auto }
"""
_MOST_POINTS = 300


def _groups(bench: Result) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for case in bench["cases"]:
        if case["status"] == "ok":
            groups.setdefault(case["name"], []).append(case)
    return groups


def _short(case: Result) -> str:
    return str(case["label"]).removeprefix(f"{case['name']}: ")


def throughput_charts(bench: Result) -> list[str]:
    def row(case: Result) -> tuple[str, int, float, float, float]:
        speed = case["figures"]["samples_per_second"]
        colour = [*RUNNERS, *PROGRAMS].index(case["settings"]["runner"])
        return _short(case), colour, speed["median"], speed["min"], speed["max"]

    title = "{}: samples a second (median and range of the repeats)"
    return [
        charts.bars(title.format(name), list(map(row, cases)))
        for name, cases in _groups(bench).items()
    ]


def _scaling_chart(name: str, cases: list[Result]) -> str:
    families: dict[str, dict[int, float]] = {}
    for case in cases:
        workers = case["settings"].get("workers", 1)
        family = _short(case).replace(f" workers={workers}", "")
        families.setdefault(family, {})[workers] = case["figures"]["samples_per_second"]["median"]
    series = {
        family: [(float(workers), speed / speeds[1]) for workers, speed in sorted(speeds.items())]
        for family, speeds in families.items()
        if len(speeds) > 1 and 1 in speeds
    }
    if not series:
        return ""
    most = max(points[-1][0] for points in series.values())
    ideal = "ideal, if each worker brings its own cores"
    series[ideal] = [(1.0, 1.0), (most, most)]
    return charts.lines(f"{name}: throughput over one worker's", "workers", series, ideal)


def _loss_chart(name: str, cases: list[Result]) -> str:
    series = {
        _short(case): list(enumerate(case["losses"]))[:: len(case["losses"]) // _MOST_POINTS + 1]
        for case in cases
        if case["losses"]
    }
    return charts.lines(f"{name}: training loss", "step", series) if series else ""  # type: ignore[arg-type]


def _table(rows: list[list[Any]]) -> str:
    def line(tag: str, cells: list[Any]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

    return f"<div><table>{line('th', rows[0])}{''.join(line('td', row) for row in rows[1:])}</table></div>"


def as_html(bench: Result) -> str:
    groups, notes = _groups(bench), results.notes(bench["cases"])
    profiled = {
        n: [(_short(c), c["phases_ms"]) for c in cs if c["phases_ms"]] for n, cs in groups.items()
    }
    facts = [*bench["hardware"].items(), *bench["versions"].items()]
    sections = {
        "Not run, failed or past a limit": "".join(f"<li>{escape(note)}</li>" for note in notes),
        "Targets": _table(results.ratio_rows(bench["ratios"])) if bench["ratios"] else "",
        "Cases": _table(results.case_rows(bench["cases"])),
        "Throughput": "".join(throughput_charts(bench)),
        "Phases": "".join(
            charts.stacks(f"{n}: a step by phase", r) for n, r in profiled.items() if r
        ),
        "Scaling": "".join(_scaling_chart(*group) for group in groups.items()),
        "Loss": "".join(_loss_chart(*group) for group in groups.items()),
        "Hardware and versions": _table([["", ""], *([k, v] for k, v in facts if v is not None)]),
    }
    title = escape(f"densedemo benchmark: {bench['suite']}")
    body = "".join(f"<h2>{name}</h2>{content}\n" for name, content in sections.items() if content)
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
        f"<style>{_STYLE}</style><h1>{title}</h1><p>{escape(bench['description'])} "
        f"Each case ran {bench['repeats']}× in fresh processes; ± is half the range.</p>\n{body}</html>\n"
    )
