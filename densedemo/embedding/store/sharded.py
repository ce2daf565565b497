"""The sharded store, in which each of this process's owners has one `Shard` of each table."""

import gc
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array
from densedemo.embedding import checks
from densedemo.embedding.store.catalog import Catalog
from densedemo.embedding.store.eviction import CutLog
from densedemo.embedding.store.rows import concatenate, reset_values, rows_per_piece
from densedemo.embedding.store.validation import check_fits, check_values_fit
from densedemo.embedding.table import Initializer, Table, spec_of
from densedemo.errors import DenseDemoError
from densedemo.kernels.caches import CacheTraffic
from densedemo.kernels.core_shard import LOWEST_RANK, CoreShard
from densedemo.kernels.interface import CoreKernels, Kernels
from densedemo.kernels.rules import Rule
from densedemo.kernels.shard import Shard, ShardRows, ShardSpec
from densedemo.runtime.scopes import outside_scopes

_BYTES_WORTH_COLLECTING = 1 << 25


class ShardHost(Protocol):
    """The place where a store's shards are."""

    @property
    def devices(self) -> Sequence[str]:
        """The device of each local owner's shards."""

    def new_shards(self, table: Table, specs: Sequence[ShardSpec]) -> Sequence[Shard]:
        """Returns an untrained shard of the table for each local owner."""

    def drain(self) -> None:
        """Returns once no step that is under way elsewhere can change the shards."""


@dataclass(frozen=True)
class LocalHost:
    """Keeps shards in this process, on its own kernels."""

    kernels: Kernels
    devices: Sequence[str]

    def new_shards(self, table: Table, specs: Sequence[ShardSpec]) -> Sequence[Shard]:
        if table.needs_a_core and not isinstance(self.kernels, CoreKernels):
            raise DenseDemoError(
                f"the {self.kernels.name} kernels do not have the option {table.needs_a_core} of "
                f"table {table.name!r}. Use the native or CUDA kernels, which need a C++ compiler; "
                "`densedemo doctor` looks."
            )
        return [self.kernels.new_shard(spec) for spec in specs]

    def drain(self) -> None:
        """Returns at once, because only this process steps the shards."""


@dataclass
class TableRecord:
    """What this process knows of a table's past, beside what its shards do.

    Attributes:
        edits: the number of changes that were not steps.
        swept_at: the table's clock when it was last known to store no absent key.
        restored_tally: the tally of the checkpoint that the table came from.
        cut_log: its latest cuts, once a table with a capacity has shards.
    """

    edits: int = 0
    swept_at: int = 0
    restored_tally: dict[str, int] = field(default_factory=dict)
    cut_log: CutLog | None = None


class ShardedStore:
    """A `Store` whose shards the sharded lookup and updater also work on directly, inside a step.

    Attributes:
        version: counts whatever may create, remove or renumber rows, as it is traced or run eagerly.
            Row numbers that were found at one version do not hold at another.
    """

    def __init__(self, catalog: Catalog, host: ShardHost) -> None:
        self.catalog = catalog
        self.version = 0
        self._host = host
        self._shards: WeakKeyDictionary[Table, Sequence[Shard]] = WeakKeyDictionary()
        self._records: WeakKeyDictionary[Table, TableRecord] = WeakKeyDictionary()
        self._shard_of_each_cache = WeakValueDictionary[int, CoreShard]()
        self._allocated_names: set[str] = set()  # It is emptied whenever a name comes again.
        self._open_snapshots: set[threading.Event] = set()  # Each is set when its snapshot closes.

    def find(self, table: Table, keys: Array) -> tuple[Array, ShardRows]:
        self._host.drain()
        shards = self.shards(table)
        answers = [shards[i].find(keys) for i in self.catalog.distinct_shards(table)]
        places = np.concatenate([np.zeros(0, int), *(np.flatnonzero(mask) for mask, _ in answers)])
        found = np.zeros(len(keys), bool)
        found[places] = True
        rows = concatenate(self, table, [rows for _, rows in answers], state=True)
        return found, rows.select(np.argsort(places))

    def insert(self, table: Table, rows: ShardRows) -> None:
        self.begin_edit(table)
        if not (rows.matrices or table.admits) or not self.catalog.local_owners:
            return
        if rows.matrices:
            check_values_fit(table, rows.matrices[0])
        if table.has_lifetimes:
            self._sweep(table)
        else:
            rows = rows._replace(stats=None)
        size = rows_per_piece(table)
        for owner, shard in zip(self.catalog.local_owners, self.shards(table), strict=True):
            held = np.flatnonzero(self.catalog.placements[table].holds(rows.keys, owner))
            for piece in np.split(held, range(size, len(held), size)):
                with checks.memory_for(f"the rows of table {table.name!r}"):
                    refusal = shard.insert(rows.select(piece))
                if refusal is not None:
                    raise DenseDemoError(checks.refusal(table, refusal))

    def erase(self, table: Table, keys: Array) -> None:
        if table.rows:
            reset_values(self, table, keys)
            return
        self.begin_edit(table)
        for shard in self.shards(table):
            with tf.device(shard.spec.device):
                shard.erase(keys)

    def scan(self, table: Table, local_index: int, state: bool = False) -> Iterator[ShardRows]:
        self._host.drain()
        return self.shards(table)[local_index].scan(rows_per_piece(table), state)

    def row_counts(self, table: Table) -> list[int]:
        if table.has_lifetimes:
            return [shard.live_count() for shard in self.core_shards(table)]
        return [shard.row_count() for shard in self.shards(table)]

    def clear(self, table: Table) -> None:
        record = self.begin_edit(table)
        self._records[table] = TableRecord(record.edits, cut_log=record.cut_log)
        for shard in self._shards.get(table, []):
            shard.clear()

    def reset_state(self, table: Table, rule: Rule) -> None:
        self.catalog.caches.check_rule(table, rule)
        self.begin_edit(table)
        for shard in self.shards(table):
            shard.reset_state(rule.state_widths(table.width), rule.state_fill)
        self.catalog.rules[table] = rule

    def reseed(self, table: Table, initializer: Initializer) -> None:
        self.begin_edit(table)
        self.catalog.restored_initializers[table] = initializer
        if table in self._shards:
            for shard, spec in zip(self._shards[table], self._specs(table), strict=True):
                shard.reseed(spec)

    def check_caches(self) -> None:
        """Raises if a step's rows did not fit in one of this process's caches. It asks them all."""
        errors = []
        for shard in list(self._shard_of_each_cache.values()):
            try:
                shard.check_cache()
            except DenseDemoError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def take_traffic(self, tables: Sequence[Table]) -> dict[Table, CacheTraffic]:
        """A collective that returns what all owners' caches have counted since the last call."""
        catalog = self.catalog
        if not (cached := [table for table in tables if catalog.caches.tiers_of(table).is_cached]):
            return {}
        own = np.zeros((1, len(cached), len(CacheTraffic._fields)), np.int64)
        for number, table in enumerate(cached):
            for i, shard in enumerate(self.core_shards(table)):
                own[0, number] += np.array(shard.take_traffic()) * catalog.is_primary(table, i)
        totals = np.concatenate(catalog.comm.gather_arrays(own)).sum(axis=0).tolist()
        return {table: CacheTraffic(*total) for table, total in zip(cached, totals, strict=True)}

    def shards(self, table: Table) -> Sequence[Shard]:
        """Returns each local owner's shard of a table. They are allocated at the table's first use."""
        self.allocate([table])
        return self._shards[table]

    def core_shards(self, table: Table) -> list[CoreShard]:
        """Returns `shards`, for a caller that knows them to be of the native or CUDA kernels."""
        shards = self.shards(table)
        cores = [shard for shard in shards if isinstance(shard, CoreShard)]
        assert len(cores) == len(shards)
        return cores

    def allocate(self, tables: Sequence[Table]) -> None:
        """Gives shards to those of the tables that have none, unless all together would not fit."""
        missing = [table for table in tables if table not in self._shards]
        if not missing:
            return
        check_fits(self.catalog, tables)

        def create() -> None:
            for table in missing:
                self._free_earlier_models(table)
                with checks.memory_for(f"table {table.name!r}"):
                    self._shards[table] = self._host.new_shards(table, self._specs(table))
                for shard in self._shards[table]:
                    if shard.spec.cache and isinstance(shard, CoreShard):
                        self._shard_of_each_cache[shard.spec.cache.number] = shard
                if table.capacity:
                    self.record(table).cut_log = CutLog()

        outside_scopes(create)

    def record(self, table: Table) -> TableRecord:
        return self._records.setdefault(table, TableRecord())

    def begin_edit(self, table: Table) -> TableRecord:
        """Waits until the table may be changed by something that is not a step, and counts that edit."""
        self._host.drain()
        for closed in list(self._open_snapshots):
            closed.wait()
        self.version += 1
        record = self.record(table)
        record.edits += 1
        return record

    @contextmanager
    def holding_edits(self) -> Iterator[None]:
        """Makes all edits wait until the end of the block, which another thread may reach."""
        closed = threading.Event()
        self._open_snapshots.add(closed)
        try:
            yield
        finally:
            self._open_snapshots.discard(closed)
            closed.set()

    def _sweep(self, table: Table) -> None:
        """Frees the rows of absent keys, which would otherwise lend their state to a key that returns."""
        shards = self.core_shards(table)
        record = self.record(table)
        if record.swept_at != (clock := int(shards[0].clock())):
            for shard in shards:
                shard.evict(LOWEST_RANK)
            record.swept_at = clock

    def _free_earlier_models(self, table: Table) -> None:
        """Collects garbage if a name comes again, which suggests that a model is being rebuilt.

        Models hold reference cycles, and Python collects those by their count, not by their memory.
        """
        if table.name in self._allocated_names and self.catalog.in_own_memory:
            self._allocated_names.clear()
            held_bytes = sum(
                earlier.value_bytes * shard.row_count()
                for earlier, shards in list(self._shards.items())
                for shard in shards
            )
            if held_bytes >= _BYTES_WORTH_COLLECTING:
                gc.collect()
        self._allocated_names.add(table.name)

    def _specs(self, table: Table) -> list[ShardSpec]:
        initializer = self.catalog.initializer_of(table)
        spec = spec_of(initializer.given_to(table), initializer.stream)
        placement, caches = self.catalog.placements[table], self.catalog.caches
        return [
            ShardSpec(spec, placement, owner, device, caches.spec_for(table, owner))
            for owner, device in zip(self.catalog.local_owners, self._host.devices, strict=True)
        ]
