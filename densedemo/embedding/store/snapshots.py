"""Gives the rows of a sharded store as they were at one step, while later steps change them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from densedemo.embedding import checks
from densedemo.embedding.store.protocol import DeltaWatermark, SavedPieces
from densedemo.embedding.store.rows import rows_per_piece
from densedemo.embedding.store.sharded import ShardedStore
from densedemo.embedding.table import Table
from densedemo.kernels.core_shard import CoreShard, Watermark
from densedemo.kernels.shard import ShardRows, ShardSnapshot

_COPY_BUDGET_DIVISOR = 8  # Steps wait once their copies take an eighth of the tables' bytes.
# Asking a shard for its copies takes about as long as writing 64 KB. So that the asking stays a small
# part of a save, this many bytes are written for each shard that is asked.
_BYTES_PER_VISIT = 1 << 18


@dataclass(frozen=True)
class _OpenShard:
    """The snapshot of one local owner's shard of one table."""

    local_index: int
    table_number: int
    snapshot: ShardSnapshot
    state: bool

    def pieces(self, only_copies: bool) -> Iterator[tuple[int, int, ShardRows]]:
        for rows in self.snapshot.pieces(only_copies):
            wanted = rows if self.state else rows._replace(matrices=rows.matrices[:1])
            yield self.local_index, self.table_number, wanted


@dataclass(frozen=True)
class ShardedSnapshots:
    """The `Snapshots` of a sharded store on the native or CUDA kernels, which copy rows on write."""

    store: ShardedStore

    def snapshot(
        self, tables: Sequence[Table], state: bool, since: Sequence[DeltaWatermark] | None = None
    ) -> SavedPieces:
        def pieces() -> SavedPieces:
            with self.store.holding_edits(), ExitStack() as stack:
                shards = self._open(stack, tables, state, since)
                yield 0, 0, None  # type: ignore[misc]
                yield from _read_in_turn(shards)

        # The first item only starts the generator, which opens the snapshot now and lets `close` end it.
        next(started := pieces())
        return started

    def watermark(self, table: Table) -> DeltaWatermark:
        shards = self.store.core_shards(table)
        with checks.memory_for(f"noting which rows of table {table.name!r} change"):
            marks = [shard.watermark() for shard in shards]
        record = self.store.record(table)
        cuts = record.cut_log.count() if record.cut_log else 0
        return DeltaWatermark(marks[0].clock, [mark.rows for mark in marks], cuts, record.edits)

    def cuts_since(self, table: Table, watermark: DeltaWatermark) -> list[list[int]] | None:
        record = self.store.record(table)
        if record.edits != watermark.edits:
            return None
        return record.cut_log.since(watermark.cuts) if record.cut_log else []

    def _open(
        self,
        stack: ExitStack,
        tables: Sequence[Table],
        state: bool,
        since: Sequence[DeltaWatermark] | None,
    ) -> list[_OpenShard]:
        """Begins a snapshot of each shard that this process saves, which ends with the stack."""
        saved = [
            (index, number, shard)
            for number, table in enumerate(tables)
            for index, shard in enumerate(self.store.core_shards(table))
            if self.store.catalog.is_primary(table, index)
        ]
        stored_bytes = sum(_stored_bytes(tables[number], shard) for _, number, shard in saved)
        budget = stored_bytes // _COPY_BUDGET_DIVISOR
        opened = []
        for index, number, shard in saved:
            mark = Watermark(since[number].clock, since[number].rows[index]) if since else None
            snapshot = shard.snapshot(rows_per_piece(tables[number]), budget, mark)
            stack.callback(snapshot.close)
            opened.append(_OpenShard(index, number, snapshot, state))
        return opened


def _stored_bytes(table: Table, shard: CoreShard) -> int:
    key_bytes = 0 if table.rows else 8
    return shard.row_count() * (key_bytes + table.value_bytes + 4 * sum(shard.widths[1:]))


def _read_in_turn(shards: Sequence[_OpenShard]) -> Iterator[tuple[int, int, ShardRows]]:
    """Yields one shard's rows after another's, and last the keys that wait for admission.

    In between it takes the rows that steps have copied in later shards, as training may be waiting for
    that memory.
    """
    unvisited_bytes = 0
    for turn, shard in enumerate(shards):
        later = shards[turn + 1 :]
        for index, number, rows in shard.pieces(only_copies=False):
            yield index, number, rows
            unvisited_bytes += rows.keys.nbytes + sum(matrix.nbytes for matrix in rows.matrices)
            if unvisited_bytes >= len(later) * _BYTES_PER_VISIT:
                unvisited_bytes = 0
                for other in later:
                    yield from other.pieces(only_copies=True)
    for shard in shards:
        for rows in shard.snapshot.waiting:
            yield shard.local_index, shard.table_number, rows
