"""The placement of each of an engine's tables. It is settled by the time that the table has rows."""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from densedemo.embedding.placement.base import Placement
from densedemo.embedding.placement.hashed import Hashed
from densedemo.embedding.placement.replicated import Replicated
from densedemo.embedding.placement.row_wise import RowWise
from densedemo.embedding.placement.whole import Whole
from densedemo.embedding.table import Table, check_placement

# In the order of `Placement` in csrc/common/core.h.
KINDS: dict[str, type[Placement]] = {k.name: k for k in (RowWise, Hashed, Whole, Replicated)}
_WITHOUT_KEYS = (
    "Tables with placement auto are hashed, because they needed their rows before any keys were "
    "seen. Call densedemo.place_tables(model, data) first, right after building the model."
)


def placement_named(name: str, owners: int, owner: int | None = None) -> Placement:
    return Whole(owners, owner or 0) if name == Whole.name else KINDS[name](owners)


def kernel_fields(placement: Placement, owner: int | None = None) -> tuple[int, int]:
    """`placement` and `owner` of TableSpec, for routing keys unless a shard's owner is given."""
    return list(KINDS).index(placement.name), (
        placement.sole_owner or 0
    ) if owner is None else owner


class Placements:
    """`default` takes the place of "rows", for the runners' --placement."""

    def __init__(
        self, owners: int, default: str | None = None, warn: Callable[[str], None] = lambda _: None
    ) -> None:
        self.owners, self.default, self._warn = owners, default, warn
        self._settled: WeakKeyDictionary[Table, Placement] = WeakKeyDictionary()
        self._planned: WeakSet[Table] = WeakSet()
        self._whole_floats = np.zeros(owners)  # that each worker was given, also by freed tables

    def __getitem__(self, table: Table) -> Placement:
        if table not in self._settled:
            self.settle(table, self._without_keys(table))
        return self._settled[table]

    def asked_for(self, table: Table) -> str:
        """Among one worker, all placements are the same."""
        name = self.default if self.default and table.placement == "rows" else table.placement
        check_placement(table, name)
        return name if self.owners > 1 else RowWise.name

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
            self._whole_floats[placement.sole_owner] += (table.rows or 2**20) * table.width

    def fingerprint(self, tables: Sequence[Table]) -> int:
        """Equal in all processes that agree on these tables."""
        fields = tuple(kernel_fields(self[table]) for table in tables)
        return hash(fields)  # that of integers is the same in every process

    def _without_keys(self, table: Table) -> Placement:
        if (name := self.asked_for(table)) == "auto":
            self._warn(_WITHOUT_KEYS)
            self._warn, name = lambda _: None, Hashed.name
        return placement_named(name, self.owners, int(self._whole_floats.argmin()))
