"""Forecasts a step's time from bytes and link speeds. docs/sizing.md states the model and its limits."""

import math
from typing import Any

from densedemo.planning.cluster import Cluster
from densedemo.planning.layout import Layout

WORKER_COUNTS = tuple(2**n for n in range(11))
_ROW_PASSES = 3  # a row is read for its vector, and then read and written by its step


def step_of(layout: Layout, cluster: Cluster, per_host: int) -> dict[str, Any]:
    """Every worker has the slice of a batch that it has in the sampled run."""
    run, load, workers = layout.run, layout.load, layout.workers
    samples, here = run.reader.global_batch_size / run.workers, min(per_host, workers)
    hosts = math.ceil(workers / here)
    link, network = 1e6 * cluster.host_link_gb_per_s, 1e6 * cluster.network_gb_per_s  # bytes a ms
    latency = cluster.latency_us / 1000 * math.ceil(math.log2(workers))

    def all_to_all(sent: float) -> float:
        """Both kinds of link work at once."""
        return latency + sent / max(workers - 1, 1) * max(
            (here - 1) / link, (workers - here) / network
        )

    # Within each host, and then each worker's part of the buffer between the hosts.
    ring = 2 * ((1 - 1 / here) / link + (1 - 1 / hosts) / here / network)
    reduced = 4 * run.probe.dense_floats(trainable=True)
    reduced += load.all_reduce[0] / (2 - 2 / workers) if workers > 1 else 0
    row_bytes = sum(4 * table.width * choice.load.lookups for table, choice in layout.plan.items())
    compute = cluster.compute_ms or (
        3 * samples * run.probe.flops_per_sample() / (1e9 * cluster.tflops)
        + _ROW_PASSES * max(row_bytes + 0 * load.lookups) / (1e6 * cluster.memory_gb_per_s)
    )
    keys = latency + all_to_all(max(load.keys.max(), load.keys_received.max()))
    parts = {
        "compute": compute,
        "keys": keys if run.config.system.no_overlap else max(keys - compute, 0),
        "vectors": 2 * all_to_all(max(load.vectors.max(), load.gradients.max())),
        "all_reduce": 2 * latency + ring * reduced,
    }
    total = sum(parts.values())
    return {
        "step_ms": {name: float(ms) for name, ms in (parts | {"total": total}).items()},
        "samples_per_second": 1000 * workers * samples / total if total else 0.0,
    }
