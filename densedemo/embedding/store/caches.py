"""Gives tables their caches. The kernels do the caching itself; docs/caches.md describes it."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.caches import CacheSpec
from densedemo.kernels.rules import Rule
from densedemo.tiers import JOB_NAMES, TABLE_NAMES, Tiers, in_bytes


def _new_number() -> int:
    return secrets.randbits(62)


@dataclass(frozen=True)
class Caches:
    """The caches of one engine.

    Attributes:
        job: the settings of tables that have none of their own.
        on_gpu: whether the kernels that work on the rows are a GPU's.
    """

    job: Tiers = field(default_factory=Tiers)
    on_gpu: bool = False
    _shared_number: int = field(default_factory=_new_number)

    def __post_init__(self) -> None:
        self.job.check(self.on_gpu, JOB_NAMES)

    def tiers_of(self, table: Table) -> Tiers:
        """Returns where a table's rows lie. It refuses settings that do not suit each other or the job."""
        job, device = self.job, table.device or self.job.device
        own = Tiers(device, table.cache_mb, table.host_cache_mb, table.dir)
        if own == Tiers(job.device):
            return job
        if own.on_disk and not own.dir:
            own = replace(own, dir=job.dir)
        own.check(self.on_gpu, TABLE_NAMES, f"table {table.name!r}: ")
        if device == "cpu" and self.on_gpu and not own.is_cached:
            raise DenseDemoError(
                f"table {table.name!r} can lie in host memory beside tables on a GPU only behind a cache. "
                'Give it cache_mb, or keep all tables there with table_device="cpu".'
            )
        return own

    def any_on_disk(self, tables: Iterable[Table]) -> bool:
        return any(self.tiers_of(table).on_disk for table in tables)

    def spec_for(self, table: Table, owner: int) -> CacheSpec | None:
        """Returns the cache of a new shard. The tables without a size of their own share their owner's."""
        tiers = self.tiers_of(table)
        if not tiers.is_cached:
            return None
        number = _new_number() if table.cache_mb else self._shared_number + owner
        sizes = in_bytes(tiers.cache_mb), in_bytes(tiers.host_cache_mb)
        return CacheSpec(number, *sizes, tiers.dir or "")

    def check_rule(self, table: Table, rule: Rule) -> None:
        if rule.steps_every_row and self.tiers_of(table).is_cached:
            raise DenseDemoError(
                f"{rule.name} steps every row in every step, and most rows of table {table.name!r} are "
                f"not in its cache. Use lazy_rmsprop or lazy_adam."
            )
