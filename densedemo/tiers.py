"""Where a table's rows lie, and how much of them is cached nearer to the kernels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from types import MappingProxyType

from densedemo.console import positive_float
from densedemo.errors import DenseDemoError
from densedemo.flags import flag

TABLE_DEVICES = ("auto", "cpu", "disk")
# The flag for each argument of `Table`. The arguments of `init` have the flags' names.
TIER_FLAGS = MappingProxyType(
    {
        "device": "table_device",
        "cache_mb": "table_cache_mb",
        "host_cache_mb": "table_host_cache_mb",
        "dir": "table_dir",
    }
)
# What messages call the settings.
JOB_NAMES = MappingProxyType({field: f"--{flag}" for field, flag in TIER_FLAGS.items()})
TABLE_NAMES = MappingProxyType({field: field for field in TIER_FLAGS})
_LARGEST_MB = 2**30


@dataclass(frozen=True)
class TierFlags:
    """Where the tables lie."""

    table_device: str = flag(
        "auto",
        "where the rows lie; cpu keeps those of GPU workers in host memory, and disk any in scratch "
        "files under --table_dir",
        choices=list(TABLE_DEVICES),
    )
    table_cache_mb: float | None = flag(
        None,
        "each worker's cache of those rows, in the memory that it computes in; it changes no result, "
        "and a disk needs one",
        positive_float,
        metavar="MB",
    )
    table_host_cache_mb: float | None = flag(
        None, "each worker's second cache, between a GPU and a disk", positive_float, metavar="MB"
    )
    table_dir: str | None = flag(None, "a folder on each host's local disk", metavar="DIR")


@dataclass(frozen=True)
class Tiers:
    """The settings of a job's tables, or of one table.

    Attributes:
        device: "auto" is the memory that the worker computes in.
        cache_mb: each worker's cache in that memory.
        host_cache_mb: its second cache, between a GPU and a disk.
        dir: a folder on the disk.
    """

    device: str = "auto"
    cache_mb: float | None = None
    host_cache_mb: float | None = None
    dir: str | None = None

    @property
    def is_cached(self) -> bool:
        return self.cache_mb is not None

    @property
    def on_disk(self) -> bool:
        return self.device == "disk"

    def check_values(self, names: Mapping[str, str], prefix: str = "") -> None:
        """Refuses a setting that is wrong by itself. `names` has what the user calls each."""
        sizes = {field: getattr(self, field) for field in ("cache_mb", "host_cache_mb")}
        if self.device not in TABLE_DEVICES:
            problem = f"unknown {names['device']} {self.device!r}; choose auto, cpu or disk"
        elif wrong := next((field for field, size in sizes.items() if not _is_size(size)), None):
            problem = f"{names[wrong]} must be above 0 and up to 2^30, not {sizes[wrong]!r}"
        elif self.dir is not None and not (isinstance(self.dir, str) and self.dir):
            problem = f"{names['dir']} must be a folder's path, not {self.dir!r}"
        elif self.dir and "://" in self.dir:
            problem = f"{names['dir']} must be a folder on a local disk, and not a URL"
        else:
            return
        raise DenseDemoError(f"{prefix}{problem}.")

    def check(self, on_gpu: bool, names: Mapping[str, str], prefix: str = "") -> None:
        """Refuses settings that do not go together, for kernels on a GPU or on the CPU."""
        self.check_values(names, prefix)
        device, cache, host_cache, folder = (names[field] for field in TIER_FLAGS)
        if self.on_disk and not (self.dir and self.cache_mb):
            problem = f"{device} disk needs {folder} and {cache}. `densedemo plan` helps to size it"
        elif self.on_disk and on_gpu and not self.host_cache_mb:
            problem = (
                f"on a GPU, {device} disk has two caches. {cache} is the GPU's, so give {host_cache} for "
                "that in host memory"
            )
        elif self.dir and not self.on_disk:
            problem = f"{folder} is for {device} disk. Give that too, or leave it out"
        elif self.host_cache_mb and not (self.on_disk and on_gpu):
            problem = f"{host_cache} is for a cache between a GPU and a disk. Leave it out"
        elif self.cache_mb and not (self.on_disk or (on_gpu and self.device == "cpu")):
            problem = f"{cache} needs rows that lie further away: {device} disk, or on a GPU cpu"
        else:
            return
        raise DenseDemoError(f"{prefix}{problem}.")


def _is_size(megabytes: object) -> bool:
    if isinstance(megabytes, Real) and not isinstance(megabytes, bool):
        return 0 < float(megabytes) <= _LARGEST_MB
    return megabytes is None


def in_bytes(megabytes: float | None) -> int:
    return math.ceil((megabytes or 0) * 2**20)
