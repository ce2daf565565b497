"""Gives the rows of shards as they were at one step, while later steps change them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from densedemo.embedding.engine import Baseline, Saved, rows_per_piece
from densedemo.embedding.request import Marks, SavedRows
from densedemo.embedding.store import lifetimes
from densedemo.embedding.table import Table
from densedemo.kernels.interface import CoreShard

_COPIED_PART = 8  # steps wait once their copies take one in so many of the tables' bytes
# Asking a shard for its copies takes about as long as writing 64 KB. So that the asking stays a small
# part of a save, so many bytes are written for each shard that is asked.
_BYTES_PER_VISIT = 1 << 18
_NOTHING = np.zeros(0, bool)


class FrozenShard:
    """The rows to save of one worker's shard of one table: all that are alive, or those that have changed."""

    def __init__(
        self, shard: CoreShard, table: Table, place: tuple[int, int], since: Baseline | None
    ) -> None:
        """`place` numbers the worker in this process, and the table."""
        self.shard, self.place, stored = shard, place, shard.row_count()
        self.bytes = stored * (table.value_bytes + 4 * sum(shard.widths[1:]) + 8 * (not table.rows))
        self._wanted, clock, end = np.ones(stored, bool), lifetimes.clock_of(shard), 0
        self._marks: Marks | None = (
            np.empty((stored, 2), np.uint32) if table.has_lifetimes else None
        )
        for _, marks in lifetimes.marks_of(shard) if since or table.has_lifetimes else ():
            rows = slice(end, end := end + len(marks))
            if since:
                self._wanted[rows] = marks[:, 0] > since.clock + 1
            if self._marks is not None:
                self._wanted[rows] &= lifetimes.are_alive(shard, marks, clock)
                self._marks[rows] = marks
        if (
            since and not table.has_lifetimes
        ):  # a micro-batch creates rows that no step has marked yet
            self._wanted[since.rows[place[0]] :] = True
        self._left = int(np.count_nonzero(self._wanted))
        self._piece_rows = min(rows_per_piece(table), self._left)
        self.waiting = [
            SavedRows(keys[alive], [], marks[alive])
            for keys, marks in (lifetimes.marks_of(shard, waiting=True) if table.admits else ())
            if (alive := lifetimes.are_alive(shard, marks, clock)).any()
        ]

    def begin(self, budget: int) -> None:
        if self._left:
            self.shard.freeze(self._wanted, self._piece_rows, budget)
        self._wanted = _NOTHING

    def end(self) -> None:
        self.shard.freeze(_NOTHING)

    def pieces(self, state: bool, only_copies: bool) -> Iterator[SavedRows]:
        while self._left:
            rows, (keys, matrices) = self.shard.take(only_copies, self._piece_rows)
            if not len(rows):
                return
            self._left -= len(rows)
            if not self._left:
                self.end()
            marks = None if self._marks is None else self._marks[rows]
            yield SavedRows(keys, matrices if state else matrices[:1], marks)


def frozen_rows(shards: Sequence[FrozenShard], state: bool) -> Saved:
    """Freezes them at once. They thaw when the result is used up or closed."""

    def rows() -> Saved:
        budget, written = sum(shard.bytes for shard in shards) // _COPIED_PART, 0
        with ExitStack() as stack:
            for each in shards:
                stack.callback(each.end)
                each.begin(budget)
            yield None  # type: ignore[misc]
            for turn, each in enumerate(shards, 1):
                for piece in each.pieces(state, only_copies=False):
                    yield *each.place, piece
                    written += piece.keys.nbytes + sum(matrix.nbytes for matrix in piece.matrices)
                    if written < (len(shards) - turn) * _BYTES_PER_VISIT:
                        continue
                    written = 0
                    for later in shards[turn:]:  # training may be waiting for their copies to go
                        yield from (
                            (*later.place, p) for p in later.pieces(state, only_copies=True)
                        )
            for each in shards:
                yield from ((*each.place, piece) for piece in each.waiting)

    next(started := rows())
    return started
