"""The flags that describe the machines which `densedemo plan` sizes a job for. It loads no TensorFlow."""

from dataclasses import dataclass

from densedemo import limits
from densedemo.console import number, positive_float, up_to
from densedemo.flags import flag


@dataclass(frozen=True)
class Cluster:
    """Cluster."""

    workers_per_host: int | None = flag(
        None,
        "the workers that share a host (default: 8 GPUs, or all CPU workers)",
        up_to(limits.WORKERS),
    )
    gpu_memory_gb: float | None = flag(
        None,
        "the memory of each GPU, a tenth of which is left to CUDA; it also limits the planner "
        "(default: that of this host's GPUs, or 80)",
        positive_float,
    )
    host_link_gb_per_s: float = flag(
        300.0, "how fast one worker can send within its host", positive_float
    )
    network_gb_per_s: float = flag(
        25.0, "how fast one worker can send to other hosts", positive_float
    )
    latency_us: float = flag(
        10.0,
        "the microseconds that one message takes",
        number(float, lambda us: 0 <= us < 1e9, "0 or more microseconds"),
    )
    tflops: float = flag(
        200.0, "the rate that a worker sustains in matrix products", positive_float
    )
    memory_gb_per_s: float = flag(
        1500.0, "the rate at which a worker reads and writes its rows", positive_float
    )
    compute_ms: float | None = flag(
        None,
        "the measured time of one worker's step on its slice of a batch; it replaces --tflops and "
        "--memory_gb_per_s",
        positive_float,
    )
