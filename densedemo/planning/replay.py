"""What a table's keys would cost each worker under a placement, counted as the kernels route them.

A sample is some batches of one worker. Every worker is taken to ask for keys like these.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from functools import cached_property

import numpy as np

from densedemo.embedding.table import Table
from densedemo.kernels.placement import Placement, reduced_floats

_WORD_BYTES = 8


@dataclass(frozen=True)
class Asked:
    """One table's keys in one lookup of one batch."""

    keys: np.ndarray
    bags: np.ndarray | None  # a rising number for each key's bag; None if owners cannot pool
    float_bytes: int = 4  # on the wire
    trains: bool = True

    @cached_property
    def distinct(self) -> np.ndarray:
        return np.unique(self.keys)


@dataclass(frozen=True)
class Load:
    """Arrays by worker, for one step. The first four are the bytes that it sends."""

    keys: np.ndarray
    vectors: np.ndarray
    gradients: np.ndarray
    all_reduce: np.ndarray
    keys_received: np.ndarray  # bytes
    vectors_received: np.ndarray  # bytes, those from its own rows included
    lookups: np.ndarray  # the keys that it finds rows for

    @classmethod
    def none(cls, workers: int) -> "Load":
        return cls(*np.zeros((len(fields(cls)), workers)))

    def __add__(self, other: "Load") -> "Load":
        return Load(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def moved_by(self, workers: int) -> "Load":
        return Load(*np.roll(astuple(self), workers, axis=1))

    @property
    def sent(self) -> np.ndarray:
        return self.keys + self.vectors + self.gradients + self.all_reduce

    @property
    def critical_bytes(self) -> float:
        """A collective lasts as long as its busiest worker takes to send, or to receive."""
        keys = max(self.keys.max(), self.keys_received.max())
        vectors = max(self.vectors.max(), self.gradients.max())
        return float(keys + 2 * vectors + self.all_reduce.max())

    @property
    def skew(self) -> float:
        """The most lookups of any worker, over the mean."""
        return float(self.lookups.max() / self.lookups.mean()) if self.lookups.any() else 1.0


@dataclass(frozen=True)
class KeySample:
    table: Table
    lookups: Sequence[Asked]
    batches: int

    def replay(self, placement: Placement) -> Load:
        total = sum((self._load(a, placement) for a in self.lookups), Load.none(placement.workers))
        return Load(*np.divide(astuple(total), max(self.batches, 1)))

    def shares(self, placement: Placement) -> np.ndarray:
        """The part of the table's rows that each worker holds. Differences that are chance are left out."""
        workers = placement.workers
        if not self.table.rows and len(self.distinct) and len(placement.owners) == workers:
            counts = np.bincount(placement.owner_of(self.distinct), minlength=workers)
            chi_squared = np.square(counts - counts.mean()).sum() / counts.mean()
            if chi_squared > workers + 5 * (2 * workers) ** 0.5:
                return counts / counts.sum()
        return np.array(list(map(placement.has_rows_on, range(workers)))) / len(placement.owners)

    @cached_property
    def distinct(self) -> np.ndarray:
        return np.unique(
            np.concatenate([np.zeros(0, np.int64), *(a.distinct for a in self.lookups)])
        )

    def _load(self, asked: Asked, placement: Placement) -> Load:
        workers, vector_bytes = placement.workers, asked.float_bytes * self.table.width
        if placement.is_replicated:
            ring = 2 * 4 * reduced_floats(self.table) * (1 - 1 / workers) * asked.trains
            rows = len(asked.distinct)
            return Load(*np.outer([0, 0, 0, ring, 0, rows * vector_bytes, rows], np.ones(workers)))
        keys, words, vectors = _segments(asked, placement, 2 * vector_bytes)
        return Load(
            keys=_WORD_BYTES * (words.sum() - words),
            vectors=vector_bytes * (workers - 1) * vectors,
            gradients=vector_bytes * (vectors.sum() - vectors) * asked.trains,
            all_reduce=np.zeros(workers),
            keys_received=_WORD_BYTES * (workers - 1) * words,
            vectors_received=np.full(workers, vector_bytes * vectors.sum()),
            lookups=workers * keys,
        )


def _segments(asked: Asked, placement: Placement, round_trip_bytes: int) -> np.ndarray:
    """The keys, words and vectors for each owner, in the smaller form of csrc/common/segments.h."""
    workers = placement.workers
    rows = np.bincount(placement.owner_of(asked.distinct), minlength=workers)
    if asked.bags is None or workers == 1:
        return np.array([rows] * 3)
    owners = placement.owner_of(asked.keys)
    keys = np.bincount(owners, minlength=workers)
    pairs = np.sort(asked.bags * workers + owners)
    bags = np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] % workers, minlength=workers)
    words = keys + bags + 1
    pays = _WORD_BYTES * words + round_trip_bytes * bags < (_WORD_BYTES + round_trip_bytes) * rows
    return np.where(pays, [keys, words, bags], rows)
