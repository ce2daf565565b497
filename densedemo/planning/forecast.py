"""Forecasts a step's time from bytes and link speeds. docs/sizing.md states the model and its limits."""

import math
from collections import Counter
from typing import TypedDict

import numpy as np

from densedemo.planning.sizing import SizedJob

_WORKERS = tuple(2**n for n in range(11))
_ROW_PASSES = 3  # A row is read for its vector, and then read and written by its update.


class ForecastPoint(TypedDict):
    """The job on one count of workers. Memory is the fullest worker's, and traffic the busiest's."""

    workers: int
    placements: dict[str, int]  # How many tables have each.
    memory_bytes: int
    fits: bool
    sent_bytes: int
    step_ms: dict[str, float]
    samples_per_second: float


Curves = dict[str, list[ForecastPoint]]  # One for each --placement.


def curves(job: SizedJob) -> Curves:
    """Returns the job on 1 to 1,024 workers, each with the slice of a batch that it has as given."""
    counts = sorted({*_WORKERS, job.workers})
    return {
        placement: [_point(SizedJob(job.run, job.cluster, count, placement)) for count in counts]
        for placement in dict.fromkeys([job.run.options.placement or "rows", "rows"])
    }


def _point(job: SizedJob) -> ForecastPoint:
    on_host = sum(job.memory.values()) - job.gpu_bytes
    fits_host = on_host - job.memory["runtime"] <= job.share_of_host
    samples = job.run.model.batches.batch_size / job.run.workers
    ms = _step_ms(job, samples)
    return ForecastPoint(
        workers=job.workers,
        placements=dict(Counter(choice.placement.name for choice in job.choices.values())),
        memory_bytes=job.gpu_bytes if job.tables_on_gpus else on_host,
        fits=job.gpu_bytes <= job.gpu_limit and fits_host,
        sent_bytes=round(job.bytes_sent()["total"].max()),
        step_ms=ms,
        samples_per_second=1000 * job.workers * samples / ms["total"] if ms["total"] else 0.0,
    )


def _step_ms(job: SizedJob, samples: float) -> dict[str, float]:
    """Returns the milliseconds of a step, by part and in total, if each worker has so many samples."""
    load, cluster = job.load, job.cluster
    workers, per_host = job.workers, job.per_host
    hosts = math.ceil(workers / per_host)
    # These two are in bytes a millisecond.
    link, network = 1e6 * cluster.host_link_gb_per_s, 1e6 * cluster.network_gb_per_s
    latency = cluster.latency_us / 1000 * math.ceil(math.log2(workers))

    def all_to_all(sent: float) -> float:
        """Returns its time. Both kinds of link work at once, so the slower decides."""
        ms_per_byte = max((per_host - 1) / link, (workers - per_host) / network)
        return latency + sent / max(workers - 1, 1) * ms_per_byte

    # An all-reduce goes round each host, and then each worker's part of it goes round the hosts.
    ring_ms_per_byte = 2 * ((1 - 1 / per_host) / link + (1 - 1 / hosts) / per_host / network)
    reduced = job.run.model.gradient_bytes
    if workers > 1:
        reduced += load.all_reduce[0] / (2 - 2 / workers)
    compute = cluster.compute_ms or _compute_ms(job, samples)
    keys = latency + all_to_all(max(load.keys.max(), load.keys_received.max()))
    parts = {
        "compute": compute,
        "keys": max(keys - compute, 0) if job.run.options.overlaps_collectives else keys,
        "vectors": 2 * all_to_all(max(load.vectors.max(), load.gradients.max())),
        "all_reduce": 2 * latency + ring_ms_per_byte * reduced,
    }
    parts["total"] = sum(parts.values())
    return {name: float(ms) for name, ms in parts.items()}


def _compute_ms(job: SizedJob, samples: float) -> float:
    """Returns the time of the matrix products, forward and back, and of the busiest worker's rows."""
    row_bytes = np.zeros(job.workers)
    for table, choice in job.choices.items():
        row_bytes += 4 * table.width * choice.load.lookups
    products = 3 * samples * job.run.model.flops_per_sample() / (1e9 * job.cluster.tflops)
    return products + _ROW_PASSES * row_bytes.max() / (1e6 * job.cluster.memory_gb_per_s)
