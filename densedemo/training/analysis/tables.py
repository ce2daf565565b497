"""Lays a report out as tables, which the terminal and the HTML page both show."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from densedemo import console
from densedemo.checkpoint.format.retention import goal_of

Entry = Mapping[str, Any]
_ROWS_ON_A_TERMINAL = 20


@dataclass(frozen=True)
class TableCell:
    """A figure, with a `note` that goes beneath it. `tone` is "better", "worse", "differs" or ""."""

    text: str
    note: str = ""
    tone: str = ""


@dataclass(frozen=True)
class ReportTable:
    title: str
    heads: Sequence[str]
    rows: Sequence[Sequence[TableCell]]


def sections(report: Entry) -> dict[str, list[ReportTable]]:
    """Returns the tables under each heading. With several labels, each label has tables of its own."""
    labels = _metrics_by_label(report)
    by_heading = {
        "Requirements": [_requirements(report)] if "requirements" in report else [],
        "Overall": [_overall(report)],
        "Slices": [
            _slices(report, column, y, labels[y]) for column in report["slices"] for y in labels
        ],
        "Importance": list(_importance(report.get("importance", {}), labels)),
    }
    return {heading: tables for heading, tables in by_heading.items() if tables}


def as_text(report: Entry) -> str:
    """Returns the tables for a terminal: the requirements last, and of a long table only its first rows."""
    by_heading = sections(report)
    verdicts = by_heading.pop("Requirements", [])
    blocks = []
    if "against" in report and report["slices"]:
        blocks.append(
            "In a slice, the difference from the baseline has a * if its interval does not hold 0."
        )
    for table in [*(table for tables in by_heading.values() for table in tables), *verdicts]:
        shown = (
            table.rows
            if table in verdicts or table in by_heading["Overall"]
            else table.rows[:_ROWS_ON_A_TERMINAL]
        )
        rows = [table.heads, *([_for_terminal(cell) for cell in row] for row in shown)]
        cells = [
            [console.printable(row[0]), *(f"  {console.printable(text)}" for text in row[1:])]
            for row in rows
        ]
        lines = [console.printable(table.title), *console.table(cells, [0] * len(table.heads))]
        if hidden := len(table.rows) - len(shown):
            lines.append(f"and {hidden:,} more, which a written report has")
        blocks.append("\n  ".join(lines))
    return "\n\n".join(blocks)


def _for_terminal(cell: TableCell) -> str:
    """Of a note, only the difference fits."""
    difference = cell.note.partition(" ")[0]
    if not difference or difference.startswith("["):
        return cell.text + (f" {cell.note}" if cell.note else "")
    return f"{cell.text} ({difference}{'*' if cell.tone else ''})"


def _metrics_by_label(report: Entry) -> dict[str, list[str]]:
    labels: dict[str, list[str]] = {}
    for name in list(report["overall"])[1:]:
        labels.setdefault(name.partition("/")[2], []).append(name)
    return labels


def _number(value: float, sign: str = "") -> str:
    return f"{value:{sign}.4f}" if math.isfinite(value) else "none"


def _interval(entry: Entry) -> str:
    if not math.isfinite(entry["low"]):
        return "[no interval]"
    return f"[{_number(entry['low'], '+')}, {_number(entry['high'], '+')}]"


def _tone(metric: str, compared: Entry) -> str:
    """Returns whether the whole interval lies on the better or the worse side of 0."""
    if not (compared["low"] > 0 or compared["high"] < 0):
        return ""
    if metric.startswith("calibration"):  # It is best at 1, so neither side is the better one.
        return "differs"
    return "worse" if (compared["low"] > 0) == goal_of(metric).falls else "better"


def _requirements(report: Entry) -> ReportTable:
    rows = [
        [
            TableCell(verdict["requirement"]),
            TableCell(f"{verdict['metric']}, {verdict['part']}"),
            TableCell(f"{verdict['found']:.6g}"),
            TableCell("met") if verdict["met"] else TableCell("NOT MET", tone="worse"),
        ]
        for verdict in report["requirements"]
    ]
    return ReportTable("Requirements", ["requirement", "of", "found", "verdict"], rows)


def _overall(report: Entry) -> ReportTable:
    (_, samples), *metrics = report["overall"].items()
    heads, rows = ["metric", "value"], []
    if "against" in report:
        heads += ["baseline", "difference", f"{report['intervals']['confidence']:.0%} interval", ""]
    for name, value in metrics:
        cells = [TableCell(name), TableCell(_number(value))]
        if compared := report.get("against", {}).get("overall", {}).get(name):
            tone = _tone(name, compared)
            cells += [
                TableCell(_number(compared["baseline"])),
                TableCell(_number(compared["difference"], "+"), tone=tone),
            ]
            cells += [TableCell(_interval(compared)), TableCell(tone, tone=tone)]
        rows.append(cells + [TableCell("")] * (len(heads) - len(cells)))
    return ReportTable(f"All {samples:,} samples", heads, rows)


def _slices(report: Entry, column: str, label: str, metrics: Sequence[str]) -> ReportTable:
    rows = []
    for value, entry in report["slices"][column].items():
        against = report["against"]["slices"][column][value] if "against" in report else {}
        cells = [TableCell(value), TableCell(f"{entry['samples']:,}")]
        for name in metrics:
            note = tone = ""
            if (compared := against.get(name)) and math.isfinite(compared["difference"]):
                note, tone = (
                    f"{_number(compared['difference'], '+')} {_interval(compared)}",
                    _tone(name, compared),
                )
            cells.append(TableCell(_number(entry[name]), note, tone))
        rows.append(cells)
    heads = [column, "samples", *(name.partition("/")[0] for name in metrics)]
    return ReportTable(f"By {column}" + (f", for {label}" if label else ""), heads, rows)


def _importance(costs: Entry, labels: Mapping[str, Sequence[str]]) -> Iterator[ReportTable]:
    for label, metrics in labels.items() if costs else ():
        # The first of a label's metrics of order, and the first of its errors, say what the others do.
        known = [name for name in metrics if name in next(iter(costs.values()))]
        names = sorted(
            {goal_of(name).falls: name for name in reversed(known)}.values(), key=known.index
        )
        rows = [
            [
                TableCell(feature),
                *(
                    TableCell(_number(by_metric[n]["cost"], "+"), _interval(by_metric[n]))
                    for n in names
                ),
            ]
            for feature, by_metric in sorted(
                costs.items(), key=lambda item: [-item[1][n]["cost"] for n in names]
            )
        ]
        heads = ["feature", *(name.partition("/")[0] for name in names)]
        yield ReportTable(
            "What shuffling a feature costs" + (f", for {label}" if label else ""), heads, rows
        )
