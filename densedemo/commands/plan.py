"""Estimate a job's memory and traffic without training. Takes the runners' flags."""

import argparse
import json
from typing import Any

from densedemo import console, limits, startup
from densedemo.runtime.settings import Settings
from densedemo.training import parser as training_flags
from densedemo.training.config import RUNNERS

_SENT = "Sent by each worker in a step"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--workers",
        type=console.up_to(limits.WORKERS),
        metavar="N",
        help="default: --num_devices, or 1",
    )
    add("--runner", choices=RUNNERS, default="run_sok_mpi", help="the runner to size")
    add("--json", action="store_true", help="print the figures as JSON, in bytes")
    training_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    flags = training_flags.from_arguments(RUNNERS[args.runner], args)
    settings = Settings(
        "mirrored",
        "cpu",
        kernels="portable",
        seed=flags.train.seed,
        memory_limit_gb=flags.system.memory_limit_gb,
        verbose=flags.system.verbose,
    )
    context = startup.start(settings)
    from densedemo.training.sizing.forecast import forecast  # imports TensorFlow, set up by now

    figures = forecast(flags, context.comm, args.workers or flags.system.num_devices or 1)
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
    return "\n".join(lines)
