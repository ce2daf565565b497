"""Estimate a job's memory and traffic, and place its tables, without training. Takes the runners' flags."""

import argparse
import json
import math
from functools import partial
from typing import TYPE_CHECKING

from densedemo import console, limits, startup
from densedemo.errors import DenseDemoError
from densedemo.files import check_replaceable, check_writable, staged, starts_like
from densedemo.flags import add_flags, read_flags
from densedemo.models import catalog
from densedemo.planning.cluster import Cluster
from densedemo.runner import parser as runner_flags
from densedemo.runner.config import RUNNERS, RunConfig
from densedemo.runtime.settings import Settings

if TYPE_CHECKING:
    from densedemo.planning.report import JobFigures

_is_forecast = starts_like(rb'<svg role="img"[^>]*>\s*<title>Forecast, not measured\.')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers",
        type=console.up_to(limits.WORKERS),
        metavar="N",
        help="the number of workers to size the job for (default: --num_devices, or 1)",
    )
    parser.add_argument(
        "--runner",
        choices=[name for name, runner in RUNNERS.items() if runner.backend != "ps"],
        default="run_sok_mpi",
        help="the runner to size the job for",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON, in bytes")
    parser.add_argument(
        "--forecast",
        nargs="?",
        const="",
        metavar="PLOT.svg",
        help="also forecast 1 to 1,024 workers of this cluster, each with this job's slice of a "
        "batch, and plot that if a file is named",
    )
    add_flags(parser, Cluster)
    runner_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    config = runner_flags.from_arguments(RUNNERS[args.runner], args)
    if args.forecast:
        if not args.forecast.lower().endswith(".svg"):
            raise DenseDemoError(f"the plot is an SVG file, so {args.forecast} must end in .svg.")
        check_replaceable(args.forecast, "a plot of a forecast", _is_forecast)
        check_writable(args.forecast)
    workers = args.workers or config.system.num_devices or 1
    cluster = read_flags(args, Cluster)
    figures = _size(config.with_batch_of(workers), workers, cluster, args.forecast is not None)
    from densedemo.planning import report

    if args.forecast:
        with staged(args.forecast) as temporary:
            temporary.write_text(report.forecast_as_svg(figures["forecast"]), "utf-8")
    print(json.dumps(figures) if args.json else report.as_text(figures))
    for name, table in figures["tables"].items():
        cap = table["max_rows_per_worker"] or math.inf
        if table["most_rows_on_a_worker"] > cap:
            would_fit = table["rows"] <= cap * workers
            cure = "Use --placement hashed" if would_fit else "Raise --max_vocabulary_size_per_gpu"
            console.warn(f"Table {name} is likely to fill up. {cure}.")


def _size(config: RunConfig, workers: int, cluster: Cluster, with_forecast: bool) -> "JobFigures":
    """Starts this process as a lone CPU worker, and opens the job's data and model as a runner would."""
    settings = Settings(
        backend="mirrored",
        device="cpu",
        kernels="portable",
        seed=config.train.seed,
        memory_limit_gb=config.system.memory_limit_gb,
        verbose=config.system.verbose,
    )
    comm = startup.start(settings).comm
    # These import TensorFlow, which is set up by now.
    from densedemo.planning.sizing import Sizer
    from densedemo.runner import data, job

    sizer = Sizer(config.runner.name, config.options(), workers, cluster)
    if with_forecast and config.stock:
        raise DenseDemoError(
            f"--forecast knows the sharded engine's exchange, and not that of {config.stock}."
        )
    reader = data.open_data(comm, config)
    catalog.find_model(config.model.model)  # A user's module must load in the main thread.
    build = partial(job.build_model, comm, config, reader)
    steps = config.train.total_steps(reader.steps_per_epoch)
    return sizer.figures(build, reader.batches, steps, with_forecast)
