"""Tells the user when one worker looks up far more keys than the others, which all wait for it."""

from collections.abc import Sequence

import numpy as np

from densedemo import console
from densedemo.embedding.engine import Engine
from densedemo.embedding.table import Table

_MOST_SKEW = 1.5
_FEWEST_EXTRA_KEYS = 100  # in a step, on the busiest worker: fewer cost nothing, and may be chance
_CURES = {
    "rows": "Its owners go by key mod workers. The placement hashed spreads keys that share a factor "
    "with the worker count, and auto also replicates small tables",
    "whole": "It is whole on that worker. The placement hashed divides it, and auto keeps a table whole "
    "only where the load stays even",
    "hashed": "A few of its keys take many of the lookups. If it is small, give it the placement replicated",
}


class BalanceCheck:
    """`after_step` is a collective after steps 1, 10, 100 and so on, until it has warned."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._steps, self._due = engine, 0, int(engine.comm.size > 1)

    def after_step(self, tables: Sequence[Table]) -> None:
        self._steps += 1
        if self._steps != self._due:
            return
        comm, steps, self._due = self._engine.comm, self._due - self._due // 10, 10 * self._due
        by_process = comm.gather(self._engine.take_lookup_counts)
        counted = [table for table in tables if table.name in by_process[0]]
        counts = [[n for own in by_process for n in own[table.name]] for table in counted]
        if counted and (warning := self._warning(counted, np.divide(counts, steps))):
            self._due = 0
            if comm.is_first:
                console.warn(warning)

    def _warning(self, tables: Sequence[Table], lookups: np.ndarray) -> str | None:
        """`lookups` is [tables, workers]."""
        totals = lookups.sum(axis=0)
        busiest, mean = totals.argmax(), totals.mean()
        if totals[busiest] <= max(_MOST_SKEW * mean, mean + _FEWEST_EXTRA_KEYS):
            return None
        table = tables[int(np.argmax(lookups[:, busiest] - lookups.mean(axis=1)))]
        if not (cure := _CURES.get(self._engine.placements[table].name)):
            return None  # that worker's own batches are the larger
        return (
            f"Worker {busiest} looks up {totals[busiest]:,.0f} keys a step, and the mean is {mean:,.0f}, "
            f"mostly because of table {table.name}. {cure}: see --placement, or Table(placement=...)."
        )
