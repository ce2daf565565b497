"""The placement of each of an engine's tables. It is fixed by the time that the table has rows."""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from densedemo.embedding.table import Table, check_placement
from densedemo.kernels.placement import (
    Hashed,
    Placement,
    RowWise,
    Whole,
    placement_named,
)

_WITHOUT_KEYS = (
    "Tables with placement auto are hashed, because they needed their rows before any keys were "
    "seen. Call densedemo.place_tables(model, data) first, right after building the model."
)


class Placements:
    """Maps tables to placements. A table that none was assigned to gets one at its first use.

    Attributes:
        workers: the number of owners among which rows are divided.
        default: if given, it replaces a table's "rows". This is the runners' --placement.
    """

    def __init__(
        self, workers: int, default: str | None = None, warn: Callable[[str], None] = lambda _: None
    ) -> None:
        self.workers = workers
        self.default = default
        self._warn = warn
        self._assigned: WeakKeyDictionary[Table, Placement] = WeakKeyDictionary()
        self._planned: WeakSet[Table] = WeakSet()
        # These are the floats of the whole tables that each worker was given, including freed ones.
        self._whole_floats = np.zeros(workers)

    def __getitem__(self, table: Table) -> Placement:
        if table not in self._assigned:
            self.assign(table, self._choose_without_keys(table))
        return self._assigned[table]

    def requested(self, table: Table) -> str:
        """Returns the name of the placement that a table asks for. On one worker, all are the same."""
        name = self.default if self.default and table.placement == "rows" else table.placement
        check_placement(table, name)
        return name if self.workers > 1 else RowWise.name

    def is_undecided(self, table: Table) -> bool:
        """Returns whether the planner still has a choice to make."""
        return table not in self._assigned and self.requested(table) in ("auto", Whole.name)

    def was_planned(self, table: Table) -> bool:
        return table in self._planned

    def assign(self, table: Table, placement: Placement, planned: bool = False) -> None:
        assert table not in self._assigned
        self._assigned[table] = placement
        if planned:
            self._planned.add(table)
        if placement.name == Whole.name:
            self._whole_floats[placement.owners.start] += (table.rows or 2**20) * table.width

    def fingerprint(self, tables: Sequence[Table]) -> int:
        """Returns a number that is equal in all processes that place these tables alike."""
        fields = tuple(self[table].core_fields() for table in tables)
        return hash(fields)  # The hash of integers is the same in every process.

    def _choose_without_keys(self, table: Table) -> Placement:
        if (name := self.requested(table)) == "auto":
            self._warn(_WITHOUT_KEYS)
            self._warn = lambda _: None  # Once is enough.
            name = Hashed.name
        if name == Whole.name:
            return Whole(self.workers, int(self._whole_floats.argmin()))
        return placement_named(name, self.workers)
