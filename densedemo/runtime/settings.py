"""The settings with which a process joins its job."""

from dataclasses import dataclass

from densedemo.tiers import TIER_FLAGS, Tiers

DEFAULT_TIMEOUT = 300.0
TRANSPORTS = ("auto", "nccl", "mpi", "tensorflow")


@dataclass(frozen=True)
class Settings:
    """The arguments of `densedemo.init`, and those settings that only the runners' flags give."""

    backend: str = "auto"  # "mirrored", "mpi", "horovod" or a plug-in's
    device: str = "auto"
    num_devices: int | None = None
    table_device: str = "auto"
    table_cache_mb: float | None = None
    table_host_cache_mb: float | None = None
    table_dir: str | None = None
    engine: str = "densedemo"  # or "baseline", "plain" or "nvidia"
    kernels: str = "auto"
    seed: int = 0
    transport: str = "auto"  # of the mpi backend
    inter: int | None = None  # TensorFlow's threads for running ops side by side
    intra: int | None = None  # its threads within one op
    affinity: bool = False  # whether to pin each worker to its cores
    memory_limit_gb: float | None = None  # of all workers on a host
    verbose: bool = False  # whether TensorFlow's own messages show

    @property
    def tiers(self) -> Tiers:
        return Tiers(**{field: getattr(self, flag) for field, flag in TIER_FLAGS.items()})

    @property
    def rows_stepped_on(self) -> str:
        """It is "cpu" if rows are looked up and stepped on the host, even beside a GPU, and else "auto"."""
        return "auto" if self.tiers.is_cached or self.tiers.on_disk else self.table_device
