"""Gives the rows of shards as they were at one step, while later steps change them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from densedemo.embedding.engine import Saved, rows_per_piece
from densedemo.embedding.table import Table
from densedemo.kernels.core_shard import CoreShard, Watermark
from densedemo.kernels.shard import ShardRows, Snapshot

_COPIED_PART = 8  # steps wait once their copies take one in so many of the tables' bytes
# Asking a shard for its copies takes about as long as writing 64 KB. So that the asking stays a small
# part of a save, so many bytes are written for each shard that is asked.
_BYTES_PER_VISIT = 1 << 18


@dataclass(frozen=True)
class SavedShard:
    """One worker's shard of one table, of which all live rows are saved, or those changed `since`."""

    shard: CoreShard
    table: Table
    place: tuple[int, int]  # the numbers of the worker in this process, and of the table
    since: Watermark | None

    def stored_bytes(self) -> int:
        key_bytes = 0 if self.table.rows else 8
        row_bytes = self.table.value_bytes + 4 * sum(self.shard.widths[1:]) + key_bytes
        return self.shard.row_count() * row_bytes


def frozen_rows(shards: Sequence[SavedShard], state: bool) -> Saved:
    """Freezes them at once. They thaw when the result is used up or closed."""

    def pieces(snapshot: Snapshot, only_copies: bool) -> Iterator[ShardRows]:
        for piece in snapshot.pieces(only_copies):
            yield piece if state else piece._replace(matrices=piece.matrices[:1])

    def rows() -> Saved:
        budget, written = sum(each.stored_bytes() for each in shards) // _COPIED_PART, 0
        with ExitStack() as stack:
            snapshots = []
            for each in shards:
                snapshot = each.shard.snapshot(rows_per_piece(each.table), budget, each.since)
                stack.callback(snapshot.close)
                snapshots.append((each.place, snapshot))
            yield None  # type: ignore[misc]
            for turn, (place, snapshot) in enumerate(snapshots, 1):
                for piece in pieces(snapshot, only_copies=False):
                    yield *place, piece
                    written += piece.keys.nbytes + sum(matrix.nbytes for matrix in piece.matrices)
                    if written < (len(shards) - turn) * _BYTES_PER_VISIT:
                        continue
                    written = 0
                    for where, later in snapshots[turn:]:  # training may wait for their copies
                        yield from ((*where, p) for p in pieces(later, only_copies=True))
            for place, snapshot in snapshots:
                yield from ((*place, piece) for piece in snapshot.waiting)

    next(started := rows())
    return started
