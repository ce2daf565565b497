"""Works out which of a parent's rows a delta still has. The others were replaced, expired or were evicted."""

from collections.abc import Iterator, Sequence

import numpy as np

from densedemo.arrays import Array
from densedemo.checkpoint.format.manifest import TableInfo
from densedemo.checkpoint.format.parts import StoredRows
from densedemo.hashing import random_bits

Cut = Sequence[int]  # one eviction: its step, and the two halves of the lowest rank that stayed
_HALF_BITS = np.uint64(48)
_COUNT_BITS = 32


def are_among(keys: Array, ascending: Array) -> Array:
    """Returns for each key whether it is in a sorted array."""
    if not len(ascending):
        return np.zeros(len(keys), bool)
    return ascending[np.minimum(np.searchsorted(ascending, keys), len(ascending) - 1)] == keys


def condense(cuts: Sequence[Cut]) -> list[Cut]:
    """Returns a few cuts that take the same keys as all of these.

    Once every count has been halved to 0, scores change no more, and only the highest cut matters.
    """
    condensed = list(cuts[:_COUNT_BITS])
    if later := cuts[_COUNT_BITS:]:
        condensed.append(max(later, key=lambda cut: tuple(cut[1:])))
    return condensed


def replay(table: TableInfo, cuts: Sequence[Cut], keys: Array, stats: Array) -> tuple[Array, Array]:
    """Returns which keys outlive the table's expiry and these cuts, and their access statistics then.

    No step has looked the keys up since they had these `stats`.
    """
    assert table.lifetimes
    stats = stats.copy()
    expire_after = table.lifetimes.expire_after
    alive = stats[:, 0] >= (max(1, table.clock + 1 - expire_after) if expire_after else 1)
    by_count = table.lifetimes.evict == "lfu"
    scores = stats[:, 1] if by_count else stats[:, 0]  # a view
    hashes = random_bits(keys.view(np.uint64), 1)

    def survive(high: int, low: int) -> Array:
        highs = scores.astype(np.uint64) << np.uint64(16) | hashes >> _HALF_BITS
        lows = hashes % (np.uint64(1) << _HALF_BITS)
        return (highs > high) | ((highs == high) & (lows >= low))

    ranks = [tuple(rank) for _, *rank in cuts]
    while ranks and by_count and scores.any():
        alive &= survive(*ranks.pop(0))
        scores >>= 1
    # Scores change no more, so the highest of the remaining cuts takes all that the others do.
    return alive & survive(*max(ranks, default=(0, 0))), stats


class NewestRows:
    """Keeps the newest row of each of a table's keys. It is given a chain's pieces, newest first.

    Rows that are not `alive` are left out, but still hide the older rows of their keys.
    """

    def __init__(self) -> None:
        self._seen = np.zeros(0, np.int64)  # ascending
        self._pieces: list[StoredRows] = []
        self._alive: list[Array] = []

    def add(self, piece: StoredRows, alive: Array) -> None:
        """Keeps a delta's piece until the next `flush`."""
        self._pieces.append(piece)
        self._alive.append(alive)

    def flush(self) -> Iterator[StoredRows]:
        """Yields what is left of the pieces that were added, as one piece."""
        if not self._pieces:
            return
        tables, keys, matrices, stats = zip(*self._pieces, strict=True)
        alive = np.concatenate(self._alive)
        self._pieces, self._alive = [], []
        joined = StoredRows(
            tables[0],
            np.concatenate(keys),
            list(map(np.concatenate, zip(*matrices, strict=True))),
            None if stats[0] is None else np.concatenate(stats),
        )
        distinct, firsts = np.unique(joined.keys, return_index=True)
        is_new = ~are_among(distinct, self._seen)
        self._seen = np.sort(np.concatenate([self._seen, distinct[is_new]]), kind="stable")
        newest = np.sort(firsts[is_new])
        if len(rows := newest[alive[newest]]):
            yield joined.select(rows)

    def filter_oldest(self, piece: StoredRows, alive: Array) -> Iterator[StoredRows]:
        """Yields what is left of a piece of the full checkpoint, whose keys need not be remembered."""
        yield from self.flush()
        if len(rows := np.flatnonzero(alive & ~are_among(piece.keys, self._seen))):
            yield piece.select(rows)
