"""The figures of a plan as `densedemo plan --json` prints them, and the same as text and as a plot."""

from collections.abc import Mapping
from dataclasses import asdict

import numpy as np

from densedemo import console
from densedemo.arrays import Array
from densedemo.planning.caching import CachePlan
from densedemo.planning.forecast import Curves, ForecastPoint
from densedemo.planning.planner import Plan
from densedemo.planning.sizing import SizedJob

_MOST_WORKERS_LISTED = 16


def as_json(runner: str, job: SizedJob, curves: Curves) -> dict[str, object]:
    """Returns what `densedemo plan --json` prints. Lists are by worker, and traffic is that of a step."""
    tables = {
        table.name: {
            "width": table.width,
            "grows": not table.rows,
            "rows": round(job.run.final_rows(table)),
            "most_rows_on_a_worker": job.most_rows(table),
            "max_rows_per_worker": table.max_rows_per_worker,
            "placement": choice.placement.name,
            "first_owner": choice.placement.owners.start,
            "owner_count": len(choice.placement.owners),
            "reason": choice.reason,
            **_by_worker(choice.memory, choice.load.sent, choice.load.lookups),
        }
        for table, choice in job.choices.items()
    }
    memory, sent = _by_purpose(job)
    memory_by_worker = memory["total"] - job.less_than_fullest
    figures: dict[str, object] = {
        "runner": runner,
        "workers": job.workers,
        "kernels": job.run.kernels,
        "global_batch_size": job.run.model.batches.batch_size,
        "tables": tables,
        "memory_bytes": memory,
        "sent_bytes": sent,
        "by_worker": _by_worker(memory_by_worker, job.bytes_sent()["total"], job.load.lookups),
        "gpu_bytes": job.gpu_bytes,
        "one_host_bytes": job.one_host_bytes,
        "host_limit_bytes": job.host_limit,
    }
    if job.caches:
        figures["caches"] = list(map(asdict, job.caches))
    return figures | {"forecast": curves} if curves else figures


def _by_worker(memory: Array, sent: Array, lookups: Array) -> dict[str, list[int]]:
    figures = {"memory_bytes": memory, "sent_bytes": sent, "lookups": lookups}
    return {name: list(map(round, numbers.tolist())) for name, numbers in figures.items()}


def _by_purpose(job: SizedJob) -> tuple[dict[str, int], dict[str, int]]:
    """Returns the memory of the fullest worker, and the bytes that a worker sends on average."""
    sent = {purpose: round(by_worker.mean()) for purpose, by_worker in job.bytes_sent().items()}
    return job.memory | {"total": sum(job.memory.values())}, sent


def placement_lines(choices: Plan) -> list[str]:
    """Returns a table of text with each table's placement and its reason, and each worker's totals."""
    if not choices:
        return []

    def cells(figures: Array) -> list[str]:
        memory, sent, lookups = figures
        return [f"{memory / 2**20:,.1f}", f"{sent / 2**20:,.3f}", f"{lookups:,.0f}"]

    rows, reasons = [["Table", "placement", "memory MB", "sent MB", "lookups"]], ["why"]
    by_table = []
    for table, choice in choices.items():
        figures = np.round([choice.memory, choice.load.sent, choice.load.lookups])
        by_table.append(figures)
        rows.append([f"  {table.name}", str(choice.placement), *cells(figures.max(axis=1))])
        reasons.append(choice.reason)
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


def as_text(runner: str, job: SizedJob, curves: Curves) -> str:
    """Returns what `densedemo plan` prints without --json."""
    run = job.run
    memory, sent = _by_purpose(job)
    batch_size = run.model.batches.batch_size
    lines = [f"{runner}, workers: {job.workers}, batch: {batch_size:,}, kernels: {run.kernels}"]
    if fixed := [table.rows for table in job.choices if table.rows]:
        lines.append(f"Fixed tables: {len(fixed)} with {sum(fixed):,} rows")
    if growing := [round(growth.rows) for growth in run.growth.values()]:
        lines.append(f"Growing tables: {len(growing)}, to about {sum(growing):,} rows")
    if job.workers > 1:
        lines += ["", *placement_lines(job.choices)]
    lines += ["", "Memory per worker, on the fullest", *_megabyte_lines(memory)]
    lines += ["", "Sent by each worker in a step, on average", *_megabyte_lines(sent), ""]
    for cache in job.caches:
        lines += [*_cache_lines(cache), ""]
    if job.gpu_bytes:
        lines.append(
            f"Each GPU must have {job.gpu_bytes / 2**20:,.0f} MB of a worker's memory, and room for "
            "CUDA itself. That was not compared with any GPU."
        )
    needed, limit = job.one_host_bytes / 2**30, job.host_limit / 2**30
    lines.append(
        f"On one host the {'rest' if job.gpu_bytes else 'job'} needs {needed:,.1f} GB: "
        f"it {'fits' if needed <= limit else 'does not fit'} in {limit:,.1f} GB."
    )
    for placement, points in curves.items():
        lines += ["", f"Forecast for the placement {placement}. It is no measurement."]
        lines += _forecast_lines(points)
    return "\n".join(lines)


def _cache_lines(cache: CachePlan) -> list[str]:
    sizes = {f"for a hit rate of {rate}": size for rate, size in cache.sizes.items()}
    disk = {"disk, at most": cache.disk} if cache.disk else {}
    whose = f"table {cache.tables[0]}" if len(cache.tables) == 1 else f"{len(cache.tables)} tables"
    lines = [f"Each worker's cache for {whose}"]
    lines += _megabyte_lines({"for one batch": cache.least_size, **sizes, **disk})
    if cache.size and cache.size >= cache.least_size and cache.hit_rate is not None:
        lines.append(
            f"With {cache.size / 2**20:,g} MB, the run ends at a hit rate of about {cache.hit_rate:.2f}."
        )
    return lines


def _megabyte_lines(by_purpose: Mapping[str, int]) -> list[str]:
    rows = [
        [f"  {purpose.replace('_', ' ')}", f"{count / 2**20:,.2f} MB"]
        for purpose, count in by_purpose.items()
    ]
    return console.table(rows, [26, 15])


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


def forecast_as_svg(curves: Curves) -> str:
    """Returns a plot of memory, traffic and speed against the number of workers."""
    from densedemo import charts  # It imports matplotlib, which takes a while.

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
