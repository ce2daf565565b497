"""The shards of the native and CUDA kernels, which add lifetimes, deltas and copy-on-write snapshots.

docs/lifetime.md has the definitions. A stored key is either *alive* or *absent*. An absent one has expired,
was evicted or comes from a step that failed, and takes memory until the next call of `evict`.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from densedemo.arrays import Array, Tensor
from densedemo.data.samples import slices
from densedemo.kernels.caches import CacheTraffic
from densedemo.kernels.shard import AccessStats, Refusal, Shard, ShardRows, ShardSnapshot, ShardSpec

# Eviction orders keys by a rank of two 48-bit halves, which `histogram` examines a digit at a time.
DIGIT_BITS = 12
DIGITS = 1 << DIGIT_BITS
LOWEST_RANK = (0, 0)
_STATS, _WAITING_STATS = -1, -2  # the numbers of the matrices of access stats
_COUNT_BITS = 2**31 - 1  # the highest bit of a count flags a row that a step under way has inserted
_STATS_PIECE_KEYS = 1 << 18
PIECE_FLOATS = 1 << 21  # So many are read or written at once.


class Purpose(IntEnum):
    """What keys are looked up or inserted for, as in csrc/common/core.h."""

    READING = 0
    TRAINING = 1
    LOADING = 2
    LOADING_WAITING = 3


class Turnover(NamedTuple):
    """What has happened to a shard's keys, summed over its steps, and what it holds now."""

    seen: int  # the distinct keys of each step
    missed: int  # those of them that had no row
    admitted: int
    expired: int
    evicted: int
    rows: int  # that are alive
    waiting: int


COUNTERS = Turnover._fields[:5]  # the fields that are sums over steps


class Watermark(NamedTuple):
    """How a shard stood at some moment, which tells the rows that have changed since."""

    clock: int
    rows: int


class CoreShard(Shard):
    """A shard of a core. Each abstract method is one call of csrc/common/core.h; the rest builds on those.

    `clock`, `histogram` and `evict` may be traced into a step. Their `waiting`, like that of other methods,
    turns from the keys with rows to those that wait for admission.
    """

    def __init__(self, spec: ShardSpec) -> None:
        super().__init__(spec)
        self.has_stats = spec.table.has_lifetimes

    @abstractmethod
    def clock(self) -> Tensor:
        """Returns the number of steps that have updated the shard."""

    @abstractmethod
    def set_clock(self, clock: int) -> None: ...

    @abstractmethod
    def track_access(self) -> None:
        """Makes the core keep access stats, even without lifetimes. Call it through `watermark`."""

    @abstractmethod
    def counters(self) -> Array:
        """Returns each of `COUNTERS` as far as the core has noticed, and then the stored waiting keys."""

    @abstractmethod
    def check_cache(self) -> None:
        """Raises, once, if the rows of a step did not fit in its cache. That step was taken all the same."""

    @abstractmethod
    def take_traffic(self) -> CacheTraffic:
        """Returns what its cache has counted since the last call."""

    @abstractmethod
    def histogram(self, place: Tensor, rank: Tensor, waiting: bool = False) -> Tensor:
        """Counts the live keys whose ranks agree with `rank` before digit `place`, by that digit.

        Two more counts follow the `DIGITS`: the keys that have expired, and all that are absent.
        """

    @abstractmethod
    def evict(self, threshold: Tensor, waiting: bool = False) -> None:
        """Evicts the keys whose rank is below the threshold, and frees the memory of all absent keys.

        Unless the threshold is `LOWEST_RANK`, it also halves the counts of a table that evicts by count.
        """

    @abstractmethod
    def read_matrix(self, matrix: int, width: int, start: int, count: int) -> tuple[Array, Array]:
        """Returns the keys of some consecutive rows, and those rows of one matrix."""

    @abstractmethod
    def find_in_matrix(self, matrix: int, width: int, keys: Array) -> tuple[Array, Array]:
        """Returns whether each key is stored, and its row of one matrix, which is garbage if it is not."""

    @abstractmethod
    def write_matrices(
        self, keys: Array, matrices: Mapping[int, Array], purpose: Purpose
    ) -> Refusal | None:
        """Inserts the missing keys, and unless that is refused, writes their rows of these matrices."""

    @abstractmethod
    def keep_rows(self, wanted: Array, piece_rows: int, budget: int) -> None:
        """Begins a snapshot of the rows in a mask. An empty mask ends the snapshot."""

    @abstractmethod
    def read_snapshot(self, only_copies: bool, piece_rows: int) -> tuple[Array, ShardRows]:
        """Returns the numbers of the snapshot's next rows, and those rows. Copied rows come first."""

    def find(self, keys: Array, waiting: bool = False) -> tuple[Array, ShardRows]:
        found = self.spec.placement.holds(keys, self.spec.owner)
        matrices, stats = [], None
        for number, width in enumerate([] if waiting else self.widths):
            stored, values = self.find_in_matrix(number, width, keys)
            found &= stored
            matrices.append(values)
        if self.has_stats or waiting:
            stored, words = self.find_in_matrix(_WAITING_STATS if waiting else _STATS, 2, keys)
            stats = _as_stats(words)
            found &= stored & self.are_alive(stats)
        return found, ShardRows(keys, matrices, stats).select(found)

    def insert(self, rows: ShardRows) -> Refusal | None:
        """Also takes keys that wait. With lifetimes, rows without stats arrive admitted and seen now."""
        keys, matrices, stats = rows
        table, numbered = self.spec.table, dict(enumerate(matrices))
        if stats is None and table.has_lifetimes:
            now = np.array([int(self.clock()) + 1, table.admit_after], np.uint32)
            stats = np.tile(now, (len(keys), 1))
        if stats is not None and self.has_stats:
            numbered[_STATS if matrices else _WAITING_STATS] = stats.view(np.float32)
        purpose = Purpose.LOADING if matrices else Purpose.LOADING_WAITING
        return self.write_matrices(keys, numbered, purpose)

    def scan(self, piece_rows: int, state: bool = True) -> Iterator[ShardRows]:
        stored, widths = self.row_count(), self.widths if state else self.widths[:1]
        for start in range(0, stored, piece_rows):
            count = min(piece_rows, stored - start)
            parts = [self.read_matrix(i, width, start, count) for i, width in enumerate(widths)]
            rows = ShardRows(parts[0][0], [values for _, values in parts])
            if self.has_stats:
                stats = _as_stats(self.read_matrix(_STATS, 2, start, count)[1])
                rows = rows._replace(stats=stats)
                if self.spec.table.has_lifetimes:
                    rows = rows.select(self.are_alive(stats))
            yield rows

    def keys_from(self, start: int) -> Array:
        width = self.spec.width
        parts = slices(start, self.row_count(), PIECE_FLOATS // width + 1)
        keys = (self.read_matrix(0, width, rows.start, rows.stop - rows.start)[0] for rows in parts)
        return np.concatenate([np.zeros(0, np.int64), *keys])

    def snapshot(
        self, piece_rows: int, budget: int = 2**62, since: Watermark | None = None
    ) -> ShardSnapshot:
        """Keeps the rows as they are now, or with `since` only those that have changed after it.

        A step copies the unread rows that it changes. Steps wait while the copies of all shards in the
        process take more than `budget` bytes. The rows come with stats only if the table has lifetimes.
        """
        return _CopyOnWrite(self, piece_rows, budget, since)

    def watermark(self) -> Watermark:
        """Returns how the shard stands now, and makes it note from now on which rows change."""
        self.track_access()
        self.has_stats = True
        return Watermark(int(self.clock()), self.row_count())

    def are_alive(self, stats: AccessStats) -> Array:
        """Returns which of the keys with these stats are alive. Without lifetimes, all are."""
        table = self.spec.table
        oldest = int(table.has_lifetimes)
        if table.expire_after:
            oldest = max(1, int(self.clock()) + 1 - table.expire_after)
        return stats[:, 0] >= oldest

    def scan_stats(self, waiting: bool = False) -> Iterator[tuple[Array, AccessStats]]:
        """Yields all stored keys, the absent ones too, with their stats and in the order of their rows."""
        stored = int(self.counters()[-1]) if waiting else self.row_count()
        for start in range(0, stored, _STATS_PIECE_KEYS):
            count = min(_STATS_PIECE_KEYS, stored - start)
            keys, words = self.read_matrix(_WAITING_STATS if waiting else _STATS, 2, start, count)
            yield keys, _as_stats(words)

    def live_count(self, waiting: bool = False) -> int:
        """Returns the number of keys that are alive, in a table with lifetimes."""
        return int(np.asarray(self.histogram(0, LOWEST_RANK, waiting))[:DIGITS].sum())

    def turnover(self) -> Turnover:
        """Returns the figures of a table with lifetimes. None depends on when memory was freed."""
        seen, missed, admitted, expired, evicted, _ = self.counters().tolist()
        counts = np.asarray(self.histogram(0, LOWEST_RANK))
        expired += int(counts[DIGITS])  # the core counts a key only once it frees or reuses its row
        waiting = self.live_count(waiting=True) if self.spec.table.admits else 0
        return Turnover(
            seen, missed, admitted, expired, evicted, int(counts[:DIGITS].sum()), waiting
        )

    def _unpack_piece(
        self, count: int, numbers: Array, keys: Array, values: Array
    ) -> tuple[Array, ShardRows]:
        """Returns the result of `read_snapshot`, as views of the buffers that the core has filled."""
        parts = np.split(values, len(numbers) * np.cumsum(self.widths[:-1], dtype=np.int64))
        matrices = [part.reshape(len(numbers), -1)[:count] for part in parts]
        return numbers[:count], ShardRows(keys[:count], matrices)


def _as_stats(words: Array) -> AccessStats:
    return words.view(np.uint32) & np.array([2**32 - 1, _COUNT_BITS], np.uint32)


class _CopyOnWrite(ShardSnapshot):
    """The core keeps the rows. Stats are small, and are copied at the start."""

    def __init__(
        self, shard: CoreShard, piece_rows: int, budget: int, since: Watermark | None
    ) -> None:
        table, stored = shard.spec.table, shard.row_count()
        self._shard = shard
        self._stats = np.empty((stored, 2), np.uint32) if table.has_lifetimes else None
        wanted, end = np.ones(stored, bool), 0
        if since or table.has_lifetimes:
            for _, stats in shard.scan_stats():
                start, end = end, end + len(stats)
                if since:
                    wanted[start:end] = stats[:, 0] > since.clock + 1
                if self._stats is not None:
                    wanted[start:end] &= shard.are_alive(stats)
                    self._stats[start:end] = stats
        if since and not table.has_lifetimes:
            wanted[since.rows :] = True  # a micro-batch creates rows that no step has recorded yet
        if table.admits:
            self.waiting = [
                ShardRows(keys, [], stats).select(alive)
                for keys, stats in shard.scan_stats(waiting=True)
                if (alive := shard.are_alive(stats)).any()
            ]
        self._unread = int(np.count_nonzero(wanted))
        self._piece_rows = min(piece_rows, self._unread)
        if self._unread:
            shard.keep_rows(wanted, self._piece_rows, budget)

    def pieces(self, only_copies: bool = False) -> Iterator[ShardRows]:
        while self._unread:
            numbers, rows = self._shard.read_snapshot(only_copies, self._piece_rows)
            if not len(numbers):
                return
            self._unread -= len(numbers)
            if not self._unread:
                self.close()
            yield rows if self._stats is None else rows._replace(stats=self._stats[numbers])

    def close(self) -> None:
        self._shard.keep_rows(np.zeros(0, bool), 0, 0)
