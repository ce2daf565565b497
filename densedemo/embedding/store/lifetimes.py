"""The clocks, tallies and evictions of a sharded store on the native or CUDA kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from densedemo.embedding.store import eviction
from densedemo.embedding.store.protocol import TableHistory
from densedemo.embedding.store.rows import primary_row_counts
from densedemo.embedding.store.sharded import ShardedStore
from densedemo.embedding.table import Table
from densedemo.kernels.core_shard import COUNTERS, Turnover


@dataclass(frozen=True)
class ShardedLifetimes:
    """The `Lifetimes` of a sharded store."""

    store: ShardedStore

    def maybe_evict(self, tables: Sequence[Table]) -> None:
        shards = {table: self.store.core_shards(table) for table in tables if table.has_lifetimes}
        if shards:
            logs = {table: self.store.record(table).cut_log for table in shards}
            eviction.maybe_evict(self.store.catalog.comm, shards, logs)

    def histories(self, tables: Sequence[Table]) -> list[TableHistory]:
        by_process = self.store.catalog.comm.gather(lambda: list(map(self._local_turnover, tables)))
        totals = np.sum(by_process, axis=0).tolist()
        return [
            self._history(table, Turnover(*total))
            for table, total in zip(tables, totals, strict=True)
        ]

    def restore_history(self, table: Table, history: TableHistory) -> None:
        record = self.store.begin_edit(table)
        record.swept_at = history.clock
        record.restored_tally = history.tally
        if history.clock:
            for shard in self.store.core_shards(table):
                shard.set_clock(history.clock)

    def _local_turnover(self, table: Table) -> list[int]:
        """Returns the fields of a `Turnover`, summed over this process's shards."""
        if not table.has_lifetimes:
            rows = sum(primary_row_counts(self.store, table))
            return list(Turnover(0, 0, 0, 0, 0, rows=rows, waiting=0))
        return np.sum([shard.turnover() for shard in self.store.core_shards(table)], 0).tolist()

    def _history(self, table: Table, total: Turnover) -> TableHistory:
        restored = self.store.record(table).restored_tally
        counters = COUNTERS if table.has_lifetimes else ()
        tally = {name: getattr(total, name) + restored.get(name, 0) for name in counters}
        clock = int(self.store.core_shards(table)[0].clock())
        return TableHistory(clock, tally, total.rows, total.waiting)
