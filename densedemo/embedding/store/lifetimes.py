"""Reads the counters of a shard whose keys come and go. docs/lifetime.md has the definitions."""

from collections.abc import Iterator

import numpy as np

from densedemo.embedding.request import Marks
from densedemo.kernels.interface import DIGITS, CoreShard

# Keys, summed over steps: the distinct ones that were looked up, those of them that had no row, and so on.
TALLIES = ("seen", "missed", "admitted", "expired", "evicted")
_PIECE_KEYS = 1 << 18
_COUNT_BITS = 2**31 - 1  # the highest says that a step under way has claimed the row


def clock_of(shard: CoreShard, keep_marks: bool = False) -> int:
    return int(shard.call("clock", [-1, int(keep_marks)])[0])


def are_alive(shard: CoreShard, marks: Marks, clock: int) -> np.ndarray:
    limit = shard.spec.expire_after
    return marks[:, 0] >= (max(1, clock + 1 - limit) if limit else 1)


def marks_of(shard: CoreShard, waiting: bool = False) -> Iterator[tuple[np.ndarray, Marks]]:
    """All stored keys, in pieces and in the order of their rows."""
    stored = int(shard.call("tally", [])[-1]) if waiting else shard.row_count()
    for start in range(0, stored, _PIECE_KEYS):
        keys, marks = shard.read_marks(start, min(start + _PIECE_KEYS, stored), waiting)
        marks[:, 1] &= _COUNT_BITS
        yield keys, marks


def census(shard: CoreShard, waiting: bool = False) -> tuple[int, int]:
    """The keys that are alive, and those that have expired but are still stored."""
    counts = np.asarray(shard.call("histogram", [int(waiting), 0, 0, 0]))
    return int(counts[:DIGITS].sum()), int(counts[DIGITS])


def figures_of(shard: CoreShard) -> list[int]:
    """Each of `TALLIES`, and then the rows and the waiting keys. None depends on when memory is freed."""
    tally, (rows, expired) = np.asarray(shard.call("tally", [])).tolist(), census(shard)
    tally[TALLIES.index("expired")] += expired
    return [*tally[:-1], rows, census(shard, waiting=True)[0] if shard.spec.admit_after > 1 else 0]


def seen_now(shard: CoreShard, keys: int) -> Marks:
    """For rows that come without counters."""
    return np.tile(np.array([clock_of(shard) + 1, shard.spec.admit_after], np.uint32), (keys, 1))
