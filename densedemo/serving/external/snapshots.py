"""The rows of all external tables at one moment. A graph knows a snapshot by its number."""

import secrets
import weakref
from collections.abc import Sequence

import numpy as np

from densedemo.serving.external import library
from densedemo.serving.external.levels import Level, merged

# Each level of updates is so many times as large as the next newer one, so there are few.
_GROWTH = 4


class Snapshot:
    """The op can read it for as long as this object lasts.

    Attributes:
        successor: the snapshot of the next update. A call that holds this one may come to read that.
    """

    def __init__(self, tables: Sequence[Sequence[Level]]) -> None:
        """Takes each table's levels, newest first."""
        self._tables = tables
        self.number = 1 + secrets.randbits(62)
        self.successor: Snapshot | None = None
        words = np.array([level.words() for levels in tables for level in levels], np.int64)
        counts = np.array(list(map(len, tables)), np.int64)
        library.functions().dd_publish_snapshot(self.number, words, counts, len(tables))
        weakref.finalize(self, library.functions().dd_retire_snapshot, self.number)

    @classmethod
    def of(cls, levels: Sequence[Level]) -> "Snapshot":
        """Returns that of an export's own file."""
        return cls([[level] for level in levels])

    def after(self, update: Sequence[Level]) -> "Snapshot":
        """Returns the snapshot with an update's levels on top. The export's own rows are never touched."""
        tables = []
        for newest, (*between, exported) in zip(update, self._tables, strict=True):
            levels = [newest, *between] if len(newest.slots) else between
            while len(levels) > 1 and len(levels[0].slots) * _GROWTH > len(levels[1].slots):
                levels[:2] = [merged(*levels[:2])]
            tables.append([*levels, exported])
        self.successor = Snapshot(tables)
        return self.successor
