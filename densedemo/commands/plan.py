"""Estimate a job's memory and traffic without training. Takes the runners' flags."""

import argparse
import json
from typing import Any

from densedemo import console
from densedemo.runtime import startup
from densedemo.training import config

_SENT = "Sent by each worker in a step"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workers", type=console.positive_int, metavar="N", help="default: --num_devices, or 1")
    add("--runner", choices=config.RUNNERS, default="run_sok_mpi", help="the runner to size")
    add("--json", action="store_true", help="print the figures as JSON, in bytes")
    config.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    flags = config.from_arguments(config.RUNNERS[args.runner], args)
    cluster = startup.join("mirrored", "cpu", verbose=flags.system.verbose)
    from densedemo.training.forecast import forecast  # imports TensorFlow, which `join` has set up

    figures = forecast(flags, cluster, args.workers or flags.system.num_devices or 1)
    print(json.dumps(figures) if args.json else _as_text(figures))
    for name, table in figures["tables"].items():
        if table["rows"] > (table["max_rows_per_worker"] or table["rows"]) * figures["workers"]:
            console.warn(f"Table {name} is likely to fill up. Raise --max_vocabulary_size_per_gpu.")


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
    for title, part in (("Memory per worker", "memory_bytes"), (_SENT, "sent_bytes")):
        lines += ["", title]
        for name, count in figures[part].items():
            lines.append(f"  {name.replace('_', ' '):<22}{count / 2**20:>14,.2f} MB")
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
    return "\n".join(lines)
