"""Slices samples by whether a feature's keys have rows."""

import numpy as np

from densedemo.arrays import Array, Nest
from densedemo.data.samples import slices
from densedemo.embedding.store.protocol import Store
from densedemo.embedding.store.rows import rows_per_piece
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.training.analysis.data import KeyReader
from densedemo.training.analysis.slices import SliceBy
from densedemo.training.metrics.cells import Cells, Slicing
from densedemo.training.metrics.columns import Column

_SAMPLES_AT_ONCE = 1 << 16


class UnseenSlicer:
    """A sample is "unseen" if any of its keys has no row. A fixed table has a row for every key."""

    def __init__(self, asked: SliceBy, reader: KeyReader, store: Store) -> None:
        if not reader.tables:
            raise DenseDemoError(
                f"{asked.text} needs a table that is looked up by the keys of {asked.column} as they "
                "are, and the model has none."
            )
        self._asked, self._reader, self._store = asked, reader, store
        self._keys, self._lengths = Column(np.int64), Column(np.uint32)

    def see(self, samples: Nest) -> None:
        bags = self._reader.read(samples)
        self._keys.append(bags.keys)
        self._lengths.append(bags.lengths)

    def finish(self, cells: Cells) -> Slicing:
        """A collective that returns the slices."""
        codes, end = Column(np.uint8), 0
        for rows in slices(0, max(cells.comm.gather(lambda: cells.count)), _SAMPLES_AT_ONCE):
            lengths = self._lengths[rows]
            start, end = end, end + int(lengths.sum())
            distinct, places = np.unique(self._keys[start:end], return_inverse=True)
            is_unseen = np.zeros(len(distinct), bool)
            for table in self._reader.tables:
                is_unseen |= False if table.rows else ~self._have_rows(table, distinct)
            samples = np.repeat(np.arange(len(lengths)), lengths)
            codes.append(np.bincount(samples, is_unseen[places], len(lengths)) > 0)
        return Slicing(self._asked.text, ["seen", "unseen"], codes, range(2))

    def _have_rows(self, table: Table, keys: Array) -> Array:
        """A collective that returns which of this process's keys have a row in any process."""
        comm, answers = self._store.catalog.comm, list[Array]()
        for asker, asked in enumerate(comm.gather_arrays(keys)):
            found = np.zeros(len(asked), bool)
            for piece in slices(0, len(asked), rows_per_piece(table)):
                found[piece], _ = self._store.find(table, asked[piece].copy())
            answers += comm.gather_arrays(found, to=asker)
        return np.asarray(np.any(answers, axis=0))
