"""The placement of each of an engine's tables. It is settled by the time that the table has rows."""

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
    """`default` takes the place of "rows", for the runners' --placement."""

    def __init__(
        self, workers: int, default: str | None = None, warn: Callable[[str], None] = lambda _: None
    ) -> None:
        self.workers, self.default, self._warn = workers, default, warn
        self._settled: WeakKeyDictionary[Table, Placement] = WeakKeyDictionary()
        self._planned: WeakSet[Table] = WeakSet()
        self._whole_floats = np.zeros(workers)  # that each worker was given, also by freed tables

    def __getitem__(self, table: Table) -> Placement:
        if table not in self._settled:
            self.settle(table, self._without_keys(table))
        return self._settled[table]

    def asked_for(self, table: Table) -> str:
        """Among one worker, all placements are the same."""
        name = self.default if self.default and table.placement == "rows" else table.placement
        check_placement(table, name)
        return name if self.workers > 1 else RowWise.name

    def is_open(self, table: Table) -> bool:
        """Whether the planner has a choice to make."""
        return table not in self._settled and self.asked_for(table) in ("auto", Whole.name)

    def was_planned(self, table: Table) -> bool:
        return table in self._planned

    def settle(self, table: Table, placement: Placement, planned: bool = False) -> None:
        assert table not in self._settled
        self._settled[table] = placement
        if planned:
            self._planned.add(table)
        if placement.name == Whole.name:
            self._whole_floats[placement.owners.start] += (table.rows or 2**20) * table.width

    def fingerprint(self, tables: Sequence[Table]) -> int:
        """Equal in all processes that agree on these tables."""
        fields = tuple(self[table].core_fields() for table in tables)
        return hash(fields)  # that of integers is the same in every process

    def _without_keys(self, table: Table) -> Placement:
        if (name := self.asked_for(table)) == "auto":
            self._warn(_WITHOUT_KEYS)
            self._warn, name = lambda _: None, Hashed.name
        if name == Whole.name:
            return Whole(self.workers, int(self._whole_floats.argmin()))
        return placement_named(name, self.workers)
