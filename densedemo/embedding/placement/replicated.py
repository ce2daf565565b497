"""`replicated`: every worker answers itself from a copy, and the gradients join the dense all-reduce."""

from densedemo.embedding.placement.whole import Whole
from densedemo.embedding.table import Table


class Replicated(Whole):
    """`owner` is the worker whose copy is meant: the first, unless seen from another."""

    name, is_replicated = "replicated", True

    def fixed_rows(self, table: Table, worker: int) -> range:
        return table.fixed_keys

    def seen_from(self, worker: int) -> "Replicated":
        return Replicated(self.workers, worker)


def reduced_floats(table: Table) -> int:
    """What a lookup adds to the all-reduce: each row's gradient, and whether the row was touched."""
    return len(table.fixed_keys) * (table.width + 1)
