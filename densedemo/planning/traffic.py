"""Counts what a table's keys would cost each worker under a placement, as the kernels route them.

The keys are a sample from some batches of one worker. Every worker is taken to ask for keys like these.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from functools import cached_property

import numpy as np

from densedemo.arrays import Array
from densedemo.embedding.table import Table
from densedemo.kernels.placement import Placement, reduced_floats

_WORD_BYTES = 8


def distinct_keys(parts: Sequence[Array]) -> Array:
    """Returns the keys that occur in any of the arrays, of which there may be none."""
    return np.unique(np.concatenate([np.zeros(0, np.int64), *parts]))


@dataclass(frozen=True)
class LookupKeys:
    """One table's keys in one lookup of one batch."""

    keys: Array
    bags: Array | None  # The rising number of each key's bag, or None if owners cannot pool.
    float_bytes: int = 4  # The size of a value between workers.
    trains: bool = True

    @cached_property
    def distinct(self) -> Array:
        return np.unique(self.keys)


@dataclass(frozen=True)
class Load:
    """What one step costs. Each field is an array with an entry for each worker.

    Attributes:
        keys, vectors, gradients, all_reduce: the bytes that the worker sends.
        keys_received, vectors_received: the bytes that it gets. Vectors of its own rows count too.
        lookups: the number of keys that it finds rows for.
    """

    keys: Array
    vectors: Array
    gradients: Array
    all_reduce: Array
    keys_received: Array
    vectors_received: Array
    lookups: Array

    @classmethod
    def zero(cls, workers: int) -> "Load":
        return cls(*np.zeros((len(fields(cls)), workers)))

    def __add__(self, other: "Load") -> "Load":
        return Load(*map(np.add, vars(self).values(), vars(other).values()))

    def shifted(self, offset: int) -> "Load":
        """Returns the load with each worker's part moved to the worker `offset` places on."""
        return Load(*np.roll(astuple(self), offset, axis=1))

    @property
    def sent(self) -> Array:
        return self.keys + self.vectors + self.gradients + self.all_reduce

    @property
    def critical_bytes(self) -> float:
        """The bytes on the step's critical path: each collective waits for its busiest worker."""
        keys = max(self.keys.max(), self.keys_received.max())
        vectors = max(self.vectors.max(), self.gradients.max())
        return float(keys + 2 * vectors + self.all_reduce.max())

    @property
    def skew(self) -> float:
        """The most lookups of any worker, divided by the mean."""
        return float(self.lookups.max() / self.lookups.mean()) if self.lookups.any() else 1.0


@dataclass(frozen=True)
class KeySample:
    """All lookups of one table in a number of batches."""

    table: Table
    lookups: Sequence[LookupKeys]
    batches: int

    @cached_property
    def distinct(self) -> Array:
        return distinct_keys([lookup.distinct for lookup in self.lookups])

    @property
    def keys_per_batch(self) -> float:
        """The mean number of keys in a batch, repeats included."""
        return sum(len(lookup.keys) for lookup in self.lookups) / self.batches

    def load(self, placement: Placement) -> Load:
        """Returns the mean load of a step under the placement."""
        loads = (self._load_of(lookup, placement) for lookup in self.lookups)
        total = sum(loads, Load.zero(placement.workers))
        return Load(*np.divide(astuple(total), max(self.batches, 1)))

    def shares(self, placement: Placement) -> Array:
        """Returns the part of the table's rows that each worker holds.

        The owners' shares are equal, unless a growing table's keys are more uneven than chance explains.
        """
        workers = placement.workers
        if not self.table.rows and len(self.distinct) and len(placement.owners) == workers:
            counts = np.bincount(placement.owner_of(self.distinct), minlength=workers)
            chi_squared = np.square(counts - counts.mean()).sum() / counts.mean()
            if chi_squared > workers + 5 * (2 * workers) ** 0.5:
                return counts / counts.sum()
        return np.array(list(map(placement.has_rows_on, range(workers)))) / len(placement.owners)

    def _load_of(self, lookup: LookupKeys, placement: Placement) -> Load:
        workers = placement.workers
        vector_bytes = lookup.float_bytes * self.table.width
        if placement.is_replicated:
            ring = 2 * 4 * reduced_floats(self.table) * (1 - 1 / workers) if lookup.trains else 0
            rows = len(lookup.distinct)
            return Load(*np.outer([0, 0, 0, ring, 0, rows * vector_bytes, rows], np.ones(workers)))
        keys, words, vectors = _segments(lookup, placement, 2 * vector_bytes)
        gradient_bytes = vector_bytes if lookup.trains else 0
        return Load(
            keys=_WORD_BYTES * (words.sum() - words),
            vectors=vector_bytes * (workers - 1) * vectors,
            gradients=gradient_bytes * (vectors.sum() - vectors),
            all_reduce=np.zeros(workers),
            keys_received=_WORD_BYTES * (workers - 1) * words,
            vectors_received=np.full(workers, vector_bytes * vectors.sum()),
            lookups=workers * keys,
        )


def _segments(lookup: LookupKeys, placement: Placement, round_trip_bytes: int) -> Array:
    """Returns three rows: the keys, words and vectors that a worker exchanges with each owner.

    Like csrc/common/segments.h, it asks for distinct rows or for sums of bags, whichever is smaller.
    """
    workers = placement.workers
    rows = np.bincount(placement.owner_of(lookup.distinct), minlength=workers)
    if lookup.bags is None or workers == 1:
        return np.array([rows] * 3)
    owners = placement.owner_of(lookup.keys)
    keys = np.bincount(owners, minlength=workers)
    pairs = np.sort(lookup.bags * workers + owners)
    bags = np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] % workers, minlength=workers)
    words = keys + bags + 1
    pays = _WORD_BYTES * words + round_trip_bytes * bags < (_WORD_BYTES + round_trip_bytes) * rows
    return np.where(pays, [keys, words, bags], rows)
