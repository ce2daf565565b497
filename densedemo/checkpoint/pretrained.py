"""Fills a table from a file of pretrained vectors."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from densedemo import console
from densedemo.arrays import Array
from densedemo.checkpoint.api import DataSource
from densedemo.checkpoint.contents import Optimizer
from densedemo.checkpoint.format import sok_dump
from densedemo.checkpoint.format.table_files import ID, KEY, read_vectors
from densedemo.checkpoint.id_keys import (
    Keying,
    could_be_hashes,
    is_renumbered,
    keying_for,
    keyings_in,
)
from densedemo.checkpoint.key_origins import KeyOrigins, LoadedFrom
from densedemo.data.batches.base import Batches
from densedemo.data.names import folded
from densedemo.embedding.context import current
from densedemo.embedding.store.validation import check_keys_fit, check_values_fit
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.files import local_path
from densedemo.kernels.shard import ShardRows
from densedemo.runtime import watchdog


def load_table(
    table: Table,
    path: str | os.PathLike[str],
    *,
    data: DataSource | None = None,
    optimizer: Optimizer | None = None,
) -> int:
    """Fills a table from a file of vectors, and returns the number of rows taken. Every process calls this.

    Other rows stay as they are. The file is an .npz with `keys` and `values`, a Parquet file with `key`
    and `vector`, or a SOK 2 dump. It is read in pieces, and checked whole before any row is changed.

    Args:
        data: the Reader, for a file that has the log's own ids in place of keys: as `ids` in an .npz
            file, and in Parquet as `id` or under the name of the log's column. If the data has numbered
            its ids, they also count in a file that has keys beside them.
        optimizer: the one that will train the table. If a SOK dump has the state of the same rule, that is
            taken too.

    Example:
        import numpy as np

        np.savez("vectors.npz", keys=[7, 9], values=np.ones((2, 16)))
        densedemo.load_table(densedemo.Table("pretrained", 16), "vectors.npz")
    """
    context = current()
    engine, comm = context.engine, context.comm
    origins = context.state_of(KeyOrigins)
    batches = data.batches if data else None
    file = comm.collectively(lambda: _VectorFile(local_path(path), table, batches))
    dumped = comm.collectively(file.dumped_state)
    rule = optimizer.rule.for_table(table) if optimizer else None
    slots = sok_dump.slots_for(list(rule.state(table.width))) if rule else []
    file.slots = slots if {slot.suffix for slot in slots} <= set(dumped) else []

    def check() -> int:
        """Checks the whole file, and returns how many of its rows this process owns."""
        local_keys = [np.zeros(0, np.int64)]
        for keys, (values, *_) in file.rows():
            try:
                check_keys_fit(table, keys)
                check_values_fit(table, values)
            except DenseDemoError as error:
                raise DenseDemoError(f"{path}: {error}") from error
            owners = engine.placements[table].owner_of(keys)
            local_keys.append(keys[np.isin(owners, engine.catalog.local_owners)])
            watchdog.progressed()
        file.check_column(list(origins.readers))
        ordered = np.sort(np.concatenate(local_keys))
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        if len(repeated):
            why = ": an id comes twice, or two ids share a bucket" if file.keying else ""
            raise DenseDemoError(
                f"{path} has several vectors for key {repeated[0]}{why}. Keep one."
            )
        return len(ordered)

    def fill() -> None:
        for keys, matrices in file.rows():
            engine.store.insert(table, ShardRows(keys, matrices))
            watchdog.progressed()

    with watchdog.phase("loading a table"):
        rows = sum(comm.gather(check))
        if optimizer and file.slots:
            optimizer.prepare_table(table, engine)
        comm.collectively(fill)
    if file.bounds and not file.keying:
        source = LoadedFrom(file.path, file.column == KEY, could_be_hashes(*file.bounds))
        origins.note_loaded(table, source)
    if dumped and not file.slots and comm.is_first:
        why = (
            f"the table is trained by {rule.name}" if rule else "load_table was given no optimizer"
        )
        console.warn(f"Took the vectors alone, and not SOK's {', '.join(dumped)}: {why}.")
    return rows


class _VectorFile:
    """A file of vectors, read by key. Reading it fills the attributes in.

    Attributes:
        column: the name of what its vectors go by.
        keying: what turns that into keys, if they are ids.
        bounds: the lowest and the highest of them, if they are integers.
        slots: the state to read from a SOK dump. The caller sets it.
    """

    def __init__(self, path: Path, table: Table, batches: Batches | None) -> None:
        self.path = path
        self._table = table
        self._batches = batches
        self.column = KEY
        self.keying: Keying | None = None
        self.bounds: tuple[int, int] | None = None
        self.slots: Sequence[sok_dump.Slot] = ()

    def dumped_state(self) -> list[str]:
        """Returns the suffixes of a SOK dump's files of optimizer state."""
        with suppress(ValueError, OSError):  # Reading the rows says what is wrong.
            if prefix := sok_dump.prefix_of(self.path, self._table.name):
                return sok_dump.state_in(prefix)
        return []

    def rows(self) -> Iterator[tuple[Array, list[Array]]]:
        """Yields pieces of keys with their matrices. Ids that the data has no key for are left out."""
        table = self._table
        usual = ID if self._batches and is_renumbered(self._batches, table.name) else KEY
        pieces = read_vectors(self.path, table.name, table.width, self.slots, usual)
        for column, given, matrices in pieces:
            self.column = column
            if self._batches and self.column != KEY and not self.keying:
                self.keying = keying_for(self._batches, table.name, self.column)
            if are_integers := given.dtype.kind in "iu":
                ends = [*(self.bounds or ()), int(given.min()), int(given.max())]
                self.bounds = min(ends), max(ends)
            if self.keying and self.keying.to_keys:
                keys, has_key = self.keying.to_keys(pa.array(given))
                yield keys[has_key], [matrix[has_key] for matrix in matrices]
            elif are_integers and not self.keying:
                yield given.astype(np.int64), matrices
            else:
                raise self._cannot_make_keys()

    def check_column(self, open_readers: list[Batches]) -> None:
        """Refuses integers that may as well be ids as keys. The file must have been read."""
        column, name = self.column, self._table.name
        if column == KEY or not self.bounds:
            return
        if self.keying and column != ID and self.keying.could_have_made(*self.bounds):
            raise DenseDemoError(
                f"the column {column!r} of {self.path} may hold the log's own ids, or their keys. "
                "Name it `id` or `key`."
            )
        if self._batches:
            return
        for batches in open_readers:
            for keying in filter(None, keyings_in(batches)):
                if name in keying.tables and folded(column) in keying.columns:
                    raise DenseDemoError(
                        f"{self.path} goes by {column!r}, whose ids {batches.name} turns into other "
                        f"keys, so no sample would read these rows of table {name!r}. Give load_table "
                        "that Reader as `data`. If they are keys, name the column `key`."
                    )

    def _cannot_make_keys(self) -> DenseDemoError:
        cure = (
            f"The keys of {self._batches.name} cannot be made from them. Give it a column `key`"
            if self._batches
            else "Give load_table the Reader as `data`, which turns them into keys"
        )
        return DenseDemoError(f"{self.path} has ids in {self.column!r}, and no keys. {cure}.")
