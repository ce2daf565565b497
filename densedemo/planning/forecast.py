"""Forecasts a step's time from bytes and link speeds. docs/sizing.md states the model and its limits."""

import math

import numpy as np

from densedemo.planning.cluster import Cluster
from densedemo.planning.costs import PlannedRun

_ROW_PASSES = 3  # A row is read for its vector, and then read and written by its update.


def step_ms(
    planned: PlannedRun, cluster: Cluster, per_host: int, samples: float
) -> dict[str, float]:
    """Returns the milliseconds of a step, by part and in total, if each worker has so many samples."""
    load, workers = planned.load, planned.workers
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
    reduced = planned.run.model.gradient_bytes
    if workers > 1:
        reduced += load.all_reduce[0] / (2 - 2 / workers)
    compute = cluster.compute_ms or _compute_ms(planned, cluster, samples)
    keys = latency + all_to_all(max(load.keys.max(), load.keys_received.max()))
    parts = {
        "compute": compute,
        "keys": max(keys - compute, 0) if planned.run.options.overlaps_collectives else keys,
        "vectors": 2 * all_to_all(max(load.vectors.max(), load.gradients.max())),
        "all_reduce": 2 * latency + ring_ms_per_byte * reduced,
    }
    parts["total"] = sum(parts.values())
    return {name: float(ms) for name, ms in parts.items()}


def _compute_ms(planned: PlannedRun, cluster: Cluster, samples: float) -> float:
    """Returns the time of the matrix products, forward and back, and of the busiest worker's rows."""
    row_bytes = np.zeros(planned.workers)
    for table, choice in planned.choices.items():
        row_bytes += 4 * table.width * choice.load.lookups
    products = 3 * samples * planned.run.model.flops_per_sample() / (1e9 * cluster.tflops)
    return products + _ROW_PASSES * row_bytes.max() / (1e6 * cluster.memory_gb_per_s)
