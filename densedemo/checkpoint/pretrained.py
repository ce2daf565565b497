"""Fills a table from a file of pretrained vectors."""

import os

import numpy as np

from densedemo import console
from densedemo.checkpoint.format import sok_dump
from densedemo.checkpoint.format.table_files import read_vectors
from densedemo.embedding.context import current
from densedemo.embedding.engines.base import check_keys_fit, check_values_fit
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.files import local_path
from densedemo.runtime import watchdog


def load_table(table: Table, path: str | os.PathLike[str]) -> int:
    """Every process calls this, and gets the number of rows in the file. Other rows stay as they are.

    The file is an .npz with `keys` and `values`, a Parquet file with `key` and `vector`, or a SOK 2
    dump. It is read in pieces, and checked whole before any row is changed.
    """
    engine = current().engine
    comm = engine.comm

    def check() -> int:
        own = [np.zeros(0, np.int64)]
        for keys, values in read_vectors(local_path(path), table.name, table.width):
            try:
                check_keys_fit(table, keys)
                check_values_fit(table, values)
            except DenseDemoError as error:
                raise DenseDemoError(f"{path}: {error}") from error
            own.append(keys[np.isin(engine.placements[table].owner_of(keys), engine.local_owners)])
            watchdog.progressed()
        ordered = np.sort(np.concatenate(own))
        for key in ordered[1:][ordered[1:] == ordered[:-1]]:
            raise DenseDemoError(f"{path} has several vectors for key {key}. Keep one.")
        return len(ordered)

    def fill() -> None:
        for keys, values in read_vectors(local_path(path), table.name, table.width):
            engine.write(table, keys, values)
            watchdog.progressed()

    with watchdog.phase("loading a table"):
        rows = sum(comm.gather(check))
        comm.collectively(fill)
    dump = sok_dump.prefix_of(local_path(path), table.name)
    if dump and comm.is_first and (state := sok_dump.state_files(dump)):
        console.warn(f"Took the vectors alone, not SOK's optimizer state in {', '.join(state)}.")
    return rows
