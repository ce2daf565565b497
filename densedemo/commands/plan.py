"""Estimate a job's memory and traffic, and place its tables, without training. Takes the runners' flags."""

import argparse
import json
import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from densedemo import console, limits, startup
from densedemo.comm.backends import BACKENDS
from densedemo.errors import DenseDemoError
from densedemo.files import check_replaceable, check_writable, staged, starts_like
from densedemo.flags import add_flags, flag, read_flags
from densedemo.models import catalog
from densedemo.planning.cluster import Cluster
from densedemo.runner import parser as runner_flags
from densedemo.runner.config import RUNNERS, RunConfig
from densedemo.runtime.settings import Settings

if TYPE_CHECKING:
    from densedemo.planning.costs import SampledRun

_is_forecast = starts_like(rb'<svg role="img"[^>]*>\s*<title>Forecast, not measured\.')


@dataclass(frozen=True)
class Plan:
    """Plan."""

    workers: int | None = flag(
        None,
        "the number of workers to size the job for (default: --num_devices, or 1)",
        console.up_to(limits.WORKERS),
        metavar="N",
    )
    runner: str = flag(
        "run_sok_mpi",
        "the runner to size the job for",
        choices=[name for name, runner in RUNNERS.items() if runner.backend in BACKENDS],
    )
    json: bool = flag(False, "print the figures as JSON, in bytes")
    forecast: str | None = flag(
        None,
        "also forecast 1 to 1,024 workers of this cluster, each with this job's slice of a "
        "batch, and plot that if a file is named",
        nargs="?",
        const="",
        metavar="PLOT.svg",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--config job.toml] [flags]"
    add_flags(parser, Plan)
    add_flags(parser, Cluster)
    runner_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    values = runner_flags.given_flags(args, [Plan, Cluster])
    plan = read_flags(values, Plan)
    config = runner_flags.from_flags(RUNNERS[plan.runner], values)
    if plan.forecast:
        if not plan.forecast.lower().endswith(".svg"):
            raise DenseDemoError(f"the plot is an SVG file, so {plan.forecast} must end in .svg.")
        check_replaceable(plan.forecast, "a plot of a forecast", _is_forecast)
        check_writable(plan.forecast)
    workers = plan.workers or config.system.num_devices or 1
    sampled = _sample(config.with_batch_of(workers), workers, plan.forecast is not None)
    from densedemo.planning import forecast, report, sizing

    job = sizing.SizedJob(sampled, read_flags(values, Cluster), workers, sampled.options.placement)
    curves = {} if plan.forecast is None else forecast.curves(job)
    if plan.forecast:
        with staged(plan.forecast) as temporary:
            temporary.write_text(report.forecast_as_svg(curves), "utf-8")
    if plan.json:
        print(json.dumps(report.as_json(plan.runner, job, curves)))
    else:
        print(report.as_text(plan.runner, job, curves))
    for cache in job.caches:
        if cache.size and cache.size < cache.least_size:
            console.warn(
                f"A cache of {cache.size / 2**20:,.2f} MB is likely too small for a batch. Raise it."
            )
    for table in job.choices:
        cap = table.max_rows_per_worker or math.inf
        if job.most_rows(table) > cap:
            would_fit = round(sampled.final_rows(table)) <= cap * workers
            cure = "Use --placement hashed" if would_fit else "Raise --max_vocabulary_size_per_gpu"
            console.warn(f"Table {table.name} is likely to fill up. {cure}.")


def _sample(config: RunConfig, workers: int, with_forecast: bool) -> "SampledRun":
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
    from densedemo.planning.sizing import sample_run
    from densedemo.runner import data, job

    if with_forecast and config.stock:
        raise DenseDemoError(
            f"--forecast knows the sharded engine's exchange, and not that of {config.stock}."
        )
    reader = data.open_data(comm, config)
    catalog.find_model(config.model.model)  # A user's module must load in the main thread.
    build = partial(job.build_model, comm, config, reader)
    steps = config.train.total_steps(reader.steps_per_epoch)
    return sample_run(config.options(), build, reader.batches, workers, steps)
