"""The rules that give each key its owner. `csrc/common/placement.h` has the same for the cores."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar

import numpy as np

from densedemo.arrays import Tensor
from densedemo.hashing import GOLDEN, MIX_1, MIX_2, signed
from densedemo.kernels.tables import TableShape


@dataclass(frozen=True)
class Placement(ABC):
    """Gives each of a job's `workers` a shard of one table, perhaps an empty one.

    Its methods take int64 keys as a tensor or as a NumPy array.
    """

    workers: int
    name: ClassVar[str]
    is_replicated: ClassVar[bool] = False

    @property
    def owners(self) -> range:
        """The workers that divide the table among them, and save it."""
        return range(self.workers)

    @abstractmethod
    def owner_of(self, keys: Tensor) -> Tensor:
        """Returns the worker that owns each key."""

    @abstractmethod
    def fixed_rows(self, table: TableShape, worker: int) -> range:
        """Returns a start for each row of a worker's shard of a fixed table.

        From one start up to the next, the worker owns just one key. `keys_from` says which.
        """

    def keys_from(self, starts: Tensor, worker: int) -> Tensor:
        """Returns the keys of the worker's rows that have these starts."""
        return starts

    def seen_from(self, worker: int) -> "Placement":
        """Returns the placement by which this worker sends its keys."""
        return self

    def has_rows_on(self, worker: int) -> bool:
        return worker in self.seen_from(worker).owners

    def holds(self, keys: Tensor, worker: int) -> Tensor:
        """Returns for each key whether its row, or a copy of it, belongs on this worker."""
        return self.seen_from(worker).owner_of(keys) == worker

    def parts_to_read(self, workers: Collection[int], saved: "Placement") -> list[int]:
        """Returns the shards of a table placed as `saved` that can have keys for these workers."""
        if not any(map(self.has_rows_on, workers)):
            return []
        return list(workers if saved == self and not self.is_replicated else saved.owners)

    def core_fields(self) -> tuple[int, int, int]:
        """Returns `placement`, `first_owner` and `owners` of `TableSpec` in csrc/common/core.h."""
        return list(KINDS).index(self.name), self.owners.start, len(self.owners)

    def __str__(self) -> str:
        first, last = self.owners[0], self.owners[-1]
        if self.is_replicated or len(self.owners) == self.workers:
            return self.name
        return f"{self.name} on {first} to {last}" if last > first else f"{self.name} on {first}"


class RowWise(Placement):
    """The owner of a key is `key mod workers`."""

    name = "rows"

    def owner_of(self, keys: Tensor) -> Tensor:
        return keys % self.workers

    def fixed_rows(self, table: TableShape, worker: int) -> range:
        keys = table.fixed_keys
        return keys[(worker - keys.start) % self.workers :: self.workers]

    def fixed_row(self, offsets: Tensor) -> Tensor:
        """Returns the rows, in their owners' shards, of the keys that lie so far above a table's first."""
        return offsets // self.workers

    def parts_to_read(self, workers: Collection[int], saved: Placement) -> list[int]:
        if not isinstance(saved, RowWise):
            return super().parts_to_read(workers, saved)
        common = math.gcd(self.workers, saved.workers)
        wanted = {worker % common for worker in workers}
        return [shard for shard in range(saved.workers) if shard % common in wanted]


@dataclass(frozen=True)
class Hashed(Placement):
    """A hash picks the owner, so no pattern in the keys favours one.

    A block of as many consecutive keys as there are owners gives each owner one key, as under `RowWise`,
    but rotated by a hash of the block's number. So a fixed shard finds a key's row by division, with no
    index. The planner may give a table only a `group` of the workers, so that fewer partial sums come back.
    """

    name = "hashed"
    group: range | None = None

    @property
    def owners(self) -> range:
        return self.group or range(self.workers)

    def owner_of(self, keys: Tensor) -> Tensor:
        count = len(self.owners)
        return self.owners.start + (keys % count + self._rotation(keys // count)) % count

    def fixed_rows(self, table: TableShape, worker: int) -> range:
        if not table.fixed_keys or worker not in self.owners:
            return range(0)
        count = len(self.owners)
        lowest, highest = table.valid_keys
        starts = range(lowest // count * count, highest + 1, count)
        # The worker's key of the first or of the last block may lie outside the table.
        first, last = self.keys_from(np.array([starts[0], starts[-1]]), worker).tolist()
        return starts[int(first < lowest) : len(starts) - int(last > highest)]

    def keys_from(self, starts: Tensor, worker: int) -> Tensor:
        count = len(self.owners)
        return starts + (worker - self.owners.start - self._rotation(starts // count)) % count

    def _rotation(self, blocks: Tensor) -> Tensor:
        # NumPy and TensorFlow share only the operators. Products wrap, and `//` stands for a shift.
        x = blocks * signed(GOLDEN)
        x = (x ^ x // 2**32) * signed(MIX_1)
        x = (x ^ x // 2**29) * signed(MIX_2)
        return x // 2**32 % 2**32 * len(self.owners) // 2**32


@dataclass(frozen=True)
class Whole(Placement):
    """One worker holds the table, so each bag comes back as one vector."""

    name = "whole"
    owner: int = 0

    @property
    def owners(self) -> range:
        return range(self.owner, self.owner + 1)

    def owner_of(self, keys: Tensor) -> Tensor:
        return keys * 0 + self.owner

    def fixed_rows(self, table: TableShape, worker: int) -> range:
        return table.fixed_keys if worker == self.owner else range(0)


class Replicated(Whole):
    """Every worker answers itself from a copy, and the gradients join the dense all-reduce.

    `owner` is the worker whose copy is meant: the first, unless the placement is seen from another.
    """

    name = "replicated"
    is_replicated = True

    def fixed_rows(self, table: TableShape, worker: int) -> range:
        return table.fixed_keys

    def seen_from(self, worker: int) -> "Replicated":
        return Replicated(self.workers, worker)


# In the order of `Placement` in csrc/common/core.h.
KINDS = MappingProxyType({kind.name: kind for kind in (RowWise, Hashed, Whole, Replicated)})


def placement_named(name: str, workers: int, owners: range | None = None) -> Placement:
    """Returns a placement of this kind. `owners` is for the kinds that need not use all workers."""
    if name == Whole.name:
        return Whole(workers, owners.start if owners else 0)
    if name == Hashed.name and owners and len(owners) < workers:
        return Hashed(workers, owners)
    return KINDS[name](workers)


def reduced_floats(table: TableShape) -> int:
    """Returns the floats that a replicated table adds to the all-reduce: a gradient and a flag a row."""
    return len(table.fixed_keys) * (table.width + 1)
