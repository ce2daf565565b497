"""The machines that `densedemo plan` sizes a job for. Nothing here imports TensorFlow."""

from dataclasses import dataclass

from densedemo import limits
from densedemo.console import number, positive_float, up_to
from densedemo.flags import flag


@dataclass(frozen=True)
class Cluster:
    """Cluster."""

    workers_per_host: int | None = flag(
        None, "default: 8 GPUs, or all CPU workers", up_to(limits.WORKERS)
    )
    gpu_memory_gb: float | None = flag(
        None, "of each GPU (default: this host's, or 80)", positive_float
    )
    host_link_gb_per_s: float = flag(
        300.0, "what a worker can send within its host", positive_float
    )
    network_gb_per_s: float = flag(25.0, "what a worker can send to other hosts", positive_float)
    latency_us: float = flag(
        10.0, "of one message", number(float, lambda us: 0 <= us < 1e9, "0 or more microseconds")
    )
    tflops: float = flag(200.0, "what a worker sustains in matrix products", positive_float)
    memory_gb_per_s: float = flag(1500.0, "what a worker sustains on its rows", positive_float)
    compute_ms: float | None = flag(
        None, "one worker's measured step on its slice, in place of the last two", positive_float
    )
