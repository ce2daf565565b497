"""Estimate a job's memory and traffic, and place its tables, without training. Takes the runners' flags."""

import argparse
import json
import math
from typing import Any

from densedemo import console, limits, startup
from densedemo.errors import DenseDemoError
from densedemo.files import check_replaceable, check_writable, staged, starts_like
from densedemo.flags import add_flags, read_flags
from densedemo.planning import summary
from densedemo.planning.cluster import Cluster
from densedemo.runner import parser as training_flags
from densedemo.runner.config import RUNNERS
from densedemo.runtime.settings import Settings

_SENT = "Sent by each worker in a step, on average"
_is_forecast = starts_like(rb'<svg role="img"[^>]*>\s*<title>Forecast, not measured\.')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--workers",
        type=console.up_to(limits.WORKERS),
        metavar="N",
        help="default: --num_devices, or 1",
    )
    add(
        "--runner",
        choices=[name for name in RUNNERS if name != "run_ps"],
        default="run_sok_mpi",
        help="the runner to size",
    )
    add("--json", action="store_true", help="print the figures as JSON, in bytes")
    add(
        "--forecast",
        nargs="?",
        const="",
        metavar="PLOT.svg",
        help="also forecast 1 to 1,024 workers of this cluster, each with this job's slice of a batch",
    )
    add_flags(parser, Cluster)
    training_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    flags = training_flags.from_arguments(RUNNERS[args.runner], args)
    if args.forecast:
        if not args.forecast.lower().endswith(".svg"):
            raise DenseDemoError(f"the plot is an SVG file, so {args.forecast} must end in .svg.")
        check_replaceable(args.forecast, "a plot of a forecast", _is_forecast)
        check_writable(args.forecast)
    settings = Settings(
        "mirrored",
        "cpu",
        kernels="portable",
        seed=flags.train.seed,
        memory_limit_gb=flags.system.memory_limit_gb,
        verbose=flags.system.verbose,
    )
    context = startup.start(settings)
    from densedemo.planning.figures import figures_for  # imports TensorFlow, set up by now

    workers, cluster = args.workers or flags.system.num_devices or 1, read_flags(args, Cluster)
    flags = flags.with_batch_of(workers)
    figures = figures_for(flags, context.comm, workers, cluster, args.forecast is not None)
    if args.forecast:
        with staged(args.forecast) as temporary:
            temporary.write_text(_plot(figures["forecast"]), "utf-8")
    print(json.dumps(figures) if args.json else _as_text(figures))
    for name, table in figures["tables"].items():
        if table["most_rows_on_a_worker"] > (table["max_rows_per_worker"] or math.inf):
            would_fit = table["rows"] <= table["max_rows_per_worker"] * workers
            cure = "Use --placement hashed" if would_fit else "Raise --max_vocabulary_size_per_gpu"
            console.warn(f"Table {name} is likely to fill up. {cure}.")


def _as_text(figures: dict[str, Any]) -> str:
    workers, tables = figures["workers"], figures["tables"].values()
    lines = [
        f"{figures['runner']}, workers: {workers}, batch: {figures['global_batch_size']:,}, "
        f"kernels: {figures['kernels']}"
    ]
    for grows, kind in (
        (False, "Fixed tables: {} with {:,} rows"),
        (True, "Growing tables: {}, to about {:,} rows"),
    ):
        if rows := [table["rows"] for table in tables if table["grows"] == grows]:
            lines.append(kind.format(len(rows), sum(rows)))
    if workers > 1:
        lines += ["", *summary.as_text(figures["tables"])]
    for title, part in (
        ("Memory per worker, on the fullest", "memory_bytes"),
        (_SENT, "sent_bytes"),
    ):
        rows = [
            [f"  {n.replace('_', ' ')}", f"{b / 2**20:,.2f} MB"] for n, b in figures[part].items()
        ]
        lines += ["", title, *console.table(rows, [24, 17])]
    needed, limit = figures["one_host_bytes"] / 2**30, figures["host_limit_bytes"] / 2**30
    verdict = "fits" if needed <= limit else "does not fit"
    lines.append("")
    job = "the job needs"
    if on_gpu := figures["gpu_bytes"]:
        lines.append(
            f"Each GPU must have {on_gpu / 2**20:,.0f} MB of a worker's memory, and room for CUDA "
            "itself. That was not compared with any GPU."
        )
        job = "the rest needs"
    lines.append(f"On one host {job} {needed:,.1f} GB: it {verdict} in {limit:,.1f} GB.")
    for placement, points in figures.get("forecast", {}).items():
        lines += [
            "",
            f"Forecast for the placement {placement}. It is no measurement.",
            *_forecast_table(points),
        ]
    return "\n".join(lines)


def _forecast_table(points: list[dict[str, Any]]) -> list[str]:
    rows = [["  workers", "memory MB", "sent MB", "step ms", "of it compute", "samples/s", ""]]
    for point in points:
        ms = point["step_ms"]
        rows.append(
            [
                f"  {point['workers']:,}",
                f"{point['memory_bytes'] / 2**20:,.0f}",
                f"{point['sent_bytes'] / 2**20:,.1f}",
                f"{ms['total']:,.2f}",
                f"{ms['compute']:,.2f}",
                f"{point['samples_per_second']:,.0f}",
                "" if point["fits"] else "does not fit",
            ]
        )
    return [line.rstrip() for line in console.table(rows, [10, 12, 10, 10, 15, 16, 14])]


def _plot(curves: dict[str, list[dict[str, Any]]]) -> str:
    from densedemo.bench.report import charts  # imports matplotlib

    def series(figure: str, unit: float) -> dict[str, dict[int, float]]:
        return {
            name: {
                p["workers"]: p[figure] / unit
                for p in points
                if p["fits"] or figure == "memory_bytes"
            }
            for name, points in curves.items()
        }

    panels = {
        "Memory of the fullest worker, GB": series("memory_bytes", 2**30),
        "Sent by the busiest worker, MB a step": series("sent_bytes", 2**20),
        "Million samples a second": series("samples_per_second", 1e6),
    }
    return charts.log_panels(
        "Forecast, not measured. Traffic and speed are drawn where the job fits.", "workers", panels
    )
