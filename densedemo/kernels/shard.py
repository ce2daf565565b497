"""A shard, which is one worker's rows of one table, as a store: find, insert, erase, scan and snapshot."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from densedemo.arrays import Array
from densedemo.kernels.caches import CacheSpec
from densedemo.kernels.placement import Placement
from densedemo.kernels.tables import DTYPES, TableSpec

# A uint32 matrix [keys, 2]. The first column is 1 + the last step that looked the key up, or 0 if none has
# or the key was evicted. The second counts the steps that have looked it up.
AccessStats: TypeAlias = Array
_MAX_ROWS = 2**31 - 1  # of a growing shard, whose index holds int32 rows


class Refusal(IntEnum):
    """Why a table's missing rows were not created."""

    TABLE_FULL = 0
    NO_MEMORY = 1


class ShardRows(NamedTuple):
    """Some keys with what is stored for them. Without matrices, they are keys that wait for admission."""

    keys: Array
    matrices: list[Array]  # float32: the values, and then the optimizer state
    stats: AccessStats | None = None

    def select(self, rows: Array) -> "ShardRows":
        """Returns the rows that a mask or an array of indices picks."""
        stats = None if self.stats is None else self.stats[rows]
        return ShardRows(self.keys[rows], [matrix[rows] for matrix in self.matrices], stats)


@dataclass(frozen=True)
class ShardSpec:
    """Says which rows of which table a shard holds, and where."""

    table: TableSpec
    placement: Placement
    owner: int = 0
    device: str = ""
    cache: CacheSpec | None = None

    @property
    def width(self) -> int:
        return self.table.width

    @property
    def grows(self) -> bool:
        return not self.table.rows

    @property
    def fixed_rows(self) -> range:
        """The start of each row, as the placement gives it. It is empty if the table grows."""
        return self.placement.fixed_rows(self.table, self.owner)

    @property
    def max_rows(self) -> int:
        """The most rows that a growing shard may have."""
        return min(self.table.max_rows_per_worker or _MAX_ROWS, _MAX_ROWS)

    def core_fields(self) -> list[int]:
        """Returns the integer fields of `TableSpec` in csrc/common/core.h. A 0 is one for the core to set."""
        table, rows = self.table, self.fixed_rows
        return [
            *(table.width, self.placement.workers, *self.placement.core_fields()),
            *(*table.valid_keys, 0, self.owner, rows.start, -1 if self.grows else len(rows)),
            *(self.max_rows, table.signed_seed, DTYPES.index(table.dtype)),
            *(table.admit_after, table.expire_after, table.evicts_by_count, 0, 0, table.normal),
        ]


class ShardSnapshot(ABC):
    """A shard's rows as they were at one moment. Until it is closed, only steps may change the shard."""

    waiting: Sequence[ShardRows] = ()  # the keys that were waiting for admission

    @abstractmethod
    def pieces(self, only_copies: bool = False) -> Iterator[ShardRows]:
        """Yields the rows that have not been read yet, in no particular order.

        With `only_copies` it yields just those that take memory of their own, to free that early.
        """

    @abstractmethod
    def close(self) -> None:
        """Ends the snapshot, whether or not all of its rows were read."""


class Shard(ABC):
    """One worker's rows of one table. These methods run eagerly, between steps, on NumPy's arrays.

    What `find`, `scan` or `snapshot` gives, `insert` stores again exactly, in this shard or in another one
    of the same table. They leave out a key that has expired or was evicted, even if it is still stored.
    """

    def __init__(self, spec: ShardSpec) -> None:
        self.spec = spec
        self.widths = [spec.width]  # of its matrices

    @abstractmethod
    def find(self, keys: Array) -> tuple[Array, ShardRows]:
        """Returns a mask of the keys that have a row here, and those rows in the keys' order.

        The rows come with their optimizer state, and with their access stats if the shard keeps any. Keys
        may repeat, or belong to other shards. Nothing changes: no row is created, and no access counted.
        """

    @abstractmethod
    def insert(self, rows: ShardRows) -> Refusal | None:
        """Stores rows, creating those that are missing. If it returns a refusal, it has stored none.

        The keys must be distinct, and belong to this shard. Optimizer state that is not given stays as it
        is, or starts afresh in a new row.
        """

    @abstractmethod
    def erase(self, keys: Array) -> None:
        """Removes rows of a growing table. Keys may repeat or have no row. Other rows get new numbers."""

    @abstractmethod
    def scan(self, piece_rows: int, state: bool = True) -> Iterator[ShardRows]:
        """Yields all rows in pieces of at most `piece_rows`. The shard must not change meanwhile."""

    @abstractmethod
    def keys_from(self, start: int) -> Array:
        """Returns the keys of a growing shard's rows from this one on. New rows come last."""

    @abstractmethod
    def snapshot(self, piece_rows: int) -> ShardSnapshot:
        """Keeps all rows as they are now, to be read in pieces while steps go on."""

    @abstractmethod
    def row_count(self) -> int:
        """Returns the number of rows that take memory, which includes those of absent keys."""

    @abstractmethod
    def reset_state(self, widths: list[int], fill: float) -> None:
        """Replaces the optimizer state by matrices of these widths, in which every row starts at `fill`."""

    @abstractmethod
    def clear(self) -> None:
        """Returns to the untrained table. It works in place, since traced steps refer to this shard."""

    @abstractmethod
    def reseed(self, spec: ShardSpec) -> None:
        """Takes a spec that differs in the seed and the scale of its initial values alone. Rows stay."""
