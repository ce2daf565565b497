"""The engine, which is a lookup, a store and an updater that work on the same tables.

`sharded.py` puts this project's own engine together. Optional folders compose others from the same
protocols, and leave out the optional parts that they do not have.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from densedemo.arrays import Array, Tensor
from densedemo.comm.base import Communicator
from densedemo.embedding.lookup.counts import LookupCounts
from densedemo.embedding.lookup.protocol import Lookup
from densedemo.embedding.placement.registry import Placements
from densedemo.embedding.store import rows
from densedemo.embedding.store.best_rows import Search
from densedemo.embedding.store.catalog import Catalog
from densedemo.embedding.store.protocol import (
    DeltaWatermark,
    Lifetimes,
    SavedPieces,
    Snapshots,
    Store,
    TableHistory,
)
from densedemo.embedding.table import Table
from densedemo.embedding.update.protocol import Rollback, Updater
from densedemo.kernels.caches import CacheTraffic
from densedemo.kernels.interface import Kernels, UpdateSums


@dataclass(frozen=True, eq=False, kw_only=True)
class Engine:
    """What stores a process's tables and moves their rows.

    Attributes:
        name, kernels: the names of the engine and of its kernels, as a run's record has them.
        description: both in a phrase for the user.
        dense_kernels: the kernels that run on the device of the dense layers.
        snapshots: present if the engine can save in the background, and save deltas.
        lifetimes: present if it counts each table's steps, and can admit and evict keys.
        rollback: present if an update may be queued before the step's verdict is known.
        lookup_counts: present if it counts the keys that each owner is asked for.
        update_sums: if present, a collective that returns the sums of tables' updates since its last call.
        cache_traffic: if present, a collective that returns the same for those tables that have caches.
        check_caches: raises if a step's rows did not fit in one of this process's caches.
        sample_keys: present if it has growing tables. Inside a step, it is a collective that gives every
            worker the same random sample of a table's keys, which an int64 picks.
        best_rows: present if this process's rows lie elsewhere. It has them scored there.
    """

    name: str
    kernels: str
    description: str
    lookup: Lookup
    store: Store
    updater: Updater
    dense_kernels: Kernels
    snapshots: Snapshots | None = None
    lifetimes: Lifetimes | None = None
    rollback: Rollback | None = None
    lookup_counts: LookupCounts | None = None
    update_sums: Callable[[Sequence[Table]], dict[Table, UpdateSums]] | None = None
    cache_traffic: Callable[[Sequence[Table]], dict[Table, CacheTraffic]] | None = None
    check_caches: Callable[[], None] = lambda: None
    sample_keys: Callable[[Table, Tensor], Tensor] | None = None
    best_rows: Callable[[Table, Search], Array] | None = None

    @property
    def catalog(self) -> Catalog:
        return self.store.catalog

    @property
    def comm(self) -> Communicator:
        return self.catalog.comm

    @property
    def seed(self) -> int:
        return self.catalog.seed

    @property
    def placements(self) -> Placements:
        return self.catalog.placements


def table_histories(engine: Engine, tables: Sequence[Table]) -> list[TableHistory]:
    """A collective that returns each table's history. Without `lifetimes`, it has only the rows."""
    if engine.lifetimes:
        return engine.lifetimes.histories(tables)
    by_table = rows.rows_by_owner(engine.store, tables)
    return [TableHistory(rows=sum(counts)) for counts in by_table.values()]


def rows_to_save(
    engine: Engine,
    tables: Sequence[Table],
    state: bool,
    since: Sequence[DeltaWatermark] | None = None,
) -> SavedPieces:
    """Returns this process's rows for a checkpoint. Without `snapshots`, no step may run meanwhile."""
    if engine.snapshots:
        return engine.snapshots.snapshot(tables, state, since)
    assert since is None, "only an engine with snapshots gives watermarks"
    return rows.scan_tables(engine.store, tables, state)
