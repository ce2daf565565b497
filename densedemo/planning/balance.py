"""Tells the user when one worker looks up far more keys than the others, which all wait for it."""

from collections.abc import Sequence

import numpy as np

from densedemo import console
from densedemo.arrays import Array
from densedemo.embedding.engine import Engine
from densedemo.embedding.table import Table

_MOST_SKEW = 1.5
_FEWEST_EXTRA_KEYS = 100  # Fewer than these in a step cost nothing, and may be chance.
_CURES = {
    "rows": "Its owners go by key mod workers. The placement hashed spreads keys that share a factor "
    "with the worker count, and auto also replicates small tables",
    "whole": "It is whole on that worker. The placement hashed divides it, and auto keeps a table whole "
    "only where the load stays even",
    "hashed": "A few of its keys take many of the lookups. If it is small, give it the placement replicated",
}


class BalanceCheck:
    """Compares the workers' lookups after steps 1, 10, 100 and so on, until it has warned once."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._steps = 0
        self._next_check = 1 if engine.comm.size > 1 else None

    def after_step(self, tables: Sequence[Table]) -> None:
        """Counts a step. It is a collective on the steps that are checked."""
        self._steps += 1
        if self._steps != self._next_check:
            return
        comm = self._engine.comm
        steps_since_check = self._steps - self._steps // 10
        self._next_check = 10 * self._steps
        lookup_counts = self._engine.lookup_counts
        by_process = comm.gather(lookup_counts.take if lookup_counts else dict)
        counted = [table for table in tables if table.name in by_process[0]]
        counts = [
            np.concatenate([process[table.name] for process in by_process]) for table in counted
        ]
        if counted and (warning := self._warning(counted, np.divide(counts, steps_since_check))):
            self._next_check = None
            if comm.is_first:
                console.warn(warning)

    def _warning(self, tables: Sequence[Table], lookups: Array) -> str | None:
        """Returns what to tell the user, if anything. `lookups` has the shape [tables, workers]."""
        totals = lookups.sum(axis=0)
        busiest, mean = totals.argmax(), totals.mean()
        if totals[busiest] <= max(_MOST_SKEW * mean, mean + _FEWEST_EXTRA_KEYS):
            return None
        table = tables[int(np.argmax(lookups[:, busiest] - lookups.mean(axis=1)))]
        if not (cure := _CURES.get(self._engine.placements[table].name)):
            return None  # The table is replicated, so that worker's own batches are the larger.
        return (
            f"Worker {busiest} looks up {totals[busiest]:,.0f} keys a step, and the mean is {mean:,.0f}, "
            f"mostly because of table {table.name}. {cure}: see --placement, or Table(placement=...)."
        )
