"""The figures of a plan as `densedemo plan --json` prints them, and the same as text and as a plot."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict

import numpy as np

from densedemo import console
from densedemo.arrays import Array
from densedemo.kernels.placement import Placement, placement_named
from densedemo.planning.planner import Choice

_MOST_WORKERS_LISTED = 16


class ChoiceFigures(TypedDict):
    """A table's placement. The lists are by worker, and bytes sent and lookups are those of a step."""

    placement: str
    first_owner: int
    owner_count: int
    reason: str
    memory_bytes: list[int]
    sent_bytes: list[int]
    lookups: list[int]


class TableFigures(ChoiceFigures):
    """A table's placement and its size."""

    width: int
    grows: bool
    rows: int
    most_rows_on_a_worker: int
    max_rows_per_worker: int | None


class ForecastPoint(TypedDict):
    """The job on one count of workers. Memory is the fullest worker's, and traffic the busiest's."""

    workers: int
    placements: dict[str, int]  # How many tables have each.
    memory_bytes: int
    fits: bool
    sent_bytes: int
    step_ms: dict[str, float]
    samples_per_second: float


class JobFigures(TypedDict):
    """The whole job. Memory is the fullest worker's and traffic is the mean, each by purpose."""

    runner: str
    workers: int
    kernels: str
    global_batch_size: int
    tables: dict[str, TableFigures]
    memory_bytes: dict[str, int]
    sent_bytes: dict[str, int]
    by_worker: dict[str, list[int]]
    gpu_bytes: int
    one_host_bytes: int
    host_limit_bytes: int
    forecast: NotRequired[dict[str, list[ForecastPoint]]]  # A curve for each --placement.


def rounded(numbers: Array) -> list[int]:
    return [round(number) for number in numbers.tolist()]


def describe(choice: Choice) -> ChoiceFigures:
    """Returns a choice in the form that is printed, and sent between processes."""
    return ChoiceFigures(
        placement=choice.placement.name,
        first_owner=choice.placement.owners.start,
        owner_count=len(choice.placement.owners),
        reason=choice.reason,
        memory_bytes=rounded(choice.memory),
        sent_bytes=rounded(choice.load.sent),
        lookups=rounded(choice.load.lookups),
    )


def placement_in(figures: ChoiceFigures) -> Placement:
    """Returns the placement that `describe` was given."""
    owners = range(figures["first_owner"], figures["first_owner"] + figures["owner_count"])
    return placement_named(figures["placement"], len(figures["lookups"]), owners)


def placement_lines(tables: Mapping[str, ChoiceFigures]) -> list[str]:
    """Returns a table of text with each table's placement and its reason, and each worker's totals."""
    if not tables:
        return []

    def cells(figures: Array) -> list[str]:
        memory, sent, lookups = figures
        return [f"{memory / 2**20:,.1f}", f"{sent / 2**20:,.3f}", f"{lookups:,.0f}"]

    rows, reasons = [["Table", "placement", "memory MB", "sent MB", "lookups"]], ["why"]
    by_table = []
    for name, table in tables.items():
        figures = np.array([table["memory_bytes"], table["sent_bytes"], table["lookups"]], float)
        by_table.append(figures)
        rows.append([f"  {name}", str(placement_in(table)), *cells(figures.max(axis=1))])
        reasons.append(table["reason"])
    totals = np.sum(by_table, axis=0)
    rows.append(["Worker", "", "", "", ""])
    if totals.shape[1] <= _MOST_WORKERS_LISTED:
        rows += [[f"  {worker}", "", *cells(figures)] for worker, figures in enumerate(totals.T)]
    rows.append(["  most", "", *cells(totals.max(axis=1))])
    rows.append(["  mean", "", *cells(totals.mean(axis=1))])
    reasons += [""] * (len(rows) - len(reasons))
    lines = console.table(rows, [max(map(len, column)) + 2 for column in zip(*rows, strict=True)])
    return [
        "Placements. A table's figures are the most on any one worker; bytes and lookups are for a step.",
        *(f"{line}  {reason}".rstrip() for line, reason in zip(lines, reasons, strict=True)),
    ]


def as_text(job: JobFigures) -> str:
    """Returns what `densedemo plan` prints without --json."""
    lines = [
        f"{job['runner']}, workers: {job['workers']}, batch: {job['global_batch_size']:,}, "
        f"kernels: {job['kernels']}"
    ]
    if fixed := [table["rows"] for table in job["tables"].values() if not table["grows"]]:
        lines.append(f"Fixed tables: {len(fixed)} with {sum(fixed):,} rows")
    if growing := [table["rows"] for table in job["tables"].values() if table["grows"]]:
        lines.append(f"Growing tables: {len(growing)}, to about {sum(growing):,} rows")
    if job["workers"] > 1:
        lines += ["", *placement_lines(job["tables"])]
    lines += ["", "Memory per worker, on the fullest", *_megabyte_lines(job["memory_bytes"])]
    lines += ["", "Sent by each worker in a step, on average", *_megabyte_lines(job["sent_bytes"])]
    lines.append("")
    if job["gpu_bytes"]:
        lines.append(
            f"Each GPU must have {job['gpu_bytes'] / 2**20:,.0f} MB of a worker's memory, and room for "
            "CUDA itself. That was not compared with any GPU."
        )
    needed, limit = job["one_host_bytes"] / 2**30, job["host_limit_bytes"] / 2**30
    lines.append(
        f"On one host the {'rest' if job['gpu_bytes'] else 'job'} needs {needed:,.1f} GB: "
        f"it {'fits' if needed <= limit else 'does not fit'} in {limit:,.1f} GB."
    )
    for placement, points in job.get("forecast", {}).items():
        lines += ["", f"Forecast for the placement {placement}. It is no measurement."]
        lines += _forecast_lines(points)
    return "\n".join(lines)


def _megabyte_lines(by_purpose: Mapping[str, int]) -> list[str]:
    rows = [
        [f"  {purpose.replace('_', ' ')}", f"{count / 2**20:,.2f} MB"]
        for purpose, count in by_purpose.items()
    ]
    return console.table(rows, [24, 17])


def _forecast_lines(points: list[ForecastPoint]) -> list[str]:
    rows = [
        [
            f"  {point['workers']:,}",
            f"{point['memory_bytes'] / 2**20:,.0f}",
            f"{point['sent_bytes'] / 2**20:,.1f}",
            f"{point['step_ms']['total']:,.2f}",
            f"{point['step_ms']['compute']:,.2f}",
            f"{point['samples_per_second']:,.0f}",
            "" if point["fits"] else "does not fit",
        ]
        for point in points
    ]
    heading = ["  workers", "memory MB", "sent MB", "step ms", "of it compute", "samples/s", ""]
    return console.table([heading, *rows], [10, 12, 10, 10, 15, 16, 14])


def forecast_as_svg(curves: Mapping[str, list[ForecastPoint]]) -> str:
    """Returns a plot of memory, traffic and speed against the number of workers."""
    from densedemo.bench.report import charts  # It imports matplotlib, which takes a while.

    memory, sent, speed = {}, {}, {}
    for name, points in curves.items():
        fitting = [point for point in points if point["fits"]]
        memory[name] = {point["workers"]: point["memory_bytes"] / 2**30 for point in points}
        sent[name] = {point["workers"]: point["sent_bytes"] / 2**20 for point in fitting}
        speed[name] = {point["workers"]: point["samples_per_second"] / 1e6 for point in fitting}
    panels = {
        "Memory of the fullest worker, GB": memory,
        "Sent by the busiest worker, MB a step": sent,
        "Million samples a second": speed,
    }
    return charts.log_panels(
        "Forecast, not measured. Traffic and speed are drawn where the job fits.", "workers", panels
    )
