"""What is asked of a store, and the two things that only some stores can do.

These methods run eagerly between steps, on NumPy's arrays, unless they say otherwise. Whatever can be
said once over any store is a function in `rows.py`.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from densedemo.arrays import Array
from densedemo.embedding.store.catalog import Catalog
from densedemo.embedding.table import Initializer, Table
from densedemo.kernels.rules import Rule
from densedemo.kernels.shard import ShardRows

# Each piece has the index of an owner among this process's, the index of a table, and some rows.
SavedPieces: TypeAlias = Generator[tuple[int, int, ShardRows], None, None]


class Store(Protocol):
    """The rows of this process's owners, with their optimizer state.

    What `find` or `scan` gives, `insert` stores again exactly, also in another store with the same
    catalog.
    """

    @property
    def catalog(self) -> Catalog: ...

    def find(self, table: Table, keys: Array) -> tuple[Array, ShardRows]:
        """Returns a mask of the keys that have a row here, and those rows with their state, in order."""

    def insert(self, table: Table, rows: ShardRows) -> None:
        """Stores those of these rows that belong here. The keys must be distinct, and valid.

        Optimizer state that is not given stays as it is, or starts afresh in a new row. Access stats and
        keys that wait for admission are dropped if the table has no place for them.
        """

    def erase(self, table: Table, keys: Array) -> None:
        """Makes these keys read their initial values again. A growing table drops their rows."""

    def scan(self, table: Table, local_index: int, state: bool = False) -> Iterator[ShardRows]:
        """Yields the rows of one of this process's owners, in pieces and in no particular order."""

    def row_counts(self, table: Table) -> list[int]:
        """Returns how many rows each of this process's owners holds."""

    def clear(self, table: Table) -> None:
        """Returns the table and its optimizer state to how they were before any training."""

    def reset_state(self, table: Table, rule: Rule) -> None:
        """Gives every row fresh optimizer state for this rule, and notes the rule in the catalog."""

    def reseed(self, table: Table, initializer: Initializer) -> None:
        """Gives a restored table the initial values that it was trained with. Rows stay as they are."""


@dataclass(frozen=True)
class DeltaWatermark:
    """How a table stood at a save, which tells the rows that have changed since."""

    clock: int
    rows: list[int]  # It has a count for each of this process's shards.
    cuts: int
    edits: int


class Snapshots(Protocol):
    """Keeps a store's rows for saving while steps go on, and tells which of them have changed."""

    def snapshot(
        self, tables: Sequence[Table], state: bool, since: Sequence[DeltaWatermark] | None = None
    ) -> SavedPieces:
        """Returns this process's rows as they are now, or those changed since each table's watermark.

        The snapshot is open until the result is used up or closed. Steps may run meanwhile, but any other
        change of the store waits, so read the result in another thread.
        """

    def watermark(self, table: Table) -> DeltaWatermark:
        """Returns how the table stands now, and makes it note from now on which rows change."""

    def cuts_since(self, table: Table, watermark: DeltaWatermark) -> list[list[int]] | None:
        """Returns the step and the rank of each cut, or None after a change that no delta can hold."""


@dataclass(frozen=True)
class TableHistory:
    """What has happened to a table, on all workers together.

    Attributes:
        clock: the number of steps that have trained it.
        tally: each of `core_shard.COUNTERS`, if its keys come and go.
        rows, waiting: the keys that have a row now, and those that wait for admission.
    """

    clock: int = 0
    tally: dict[str, int] = field(default_factory=dict)
    rows: int = 0
    waiting: int = 0


class Lifetimes(Protocol):
    """Counts the steps of a store's tables, and evicts keys as docs/lifetime.md defines it."""

    def maybe_evict(self, tables: Sequence[Table]) -> None:
        """A collective that cuts back those tables whose turn it is. It may be traced into a step.

        Call it once all of this process's workers have updated the tables.
        """

    def histories(self, tables: Sequence[Table]) -> list[TableHistory]:
        """A collective that returns each table's history."""

    def restore_history(self, table: Table, history: TableHistory) -> None:
        """Gives a table that was just cleared the clock and the tally of a saved one."""
