"""Functions that read, count and drop the rows of any store."""

from collections.abc import Iterator, Sequence

import numpy as np

from densedemo.arrays import Array
from densedemo.embedding.store.protocol import SavedPieces, Store
from densedemo.embedding.table import Table
from densedemo.kernels.core_shard import PIECE_FLOATS
from densedemo.kernels.shard import ShardRows
from densedemo.kernels.tables import TableShape


def rows_per_piece(table: TableShape) -> int:
    """Returns how many rows to read or write at once: at most 24 MB, with their keys and state."""
    return max(1, PIECE_FLOATS // (table.width + 1))


def concatenate(store: Store, table: Table, pieces: Sequence[ShardRows], state: bool) -> ShardRows:
    """Returns any number of pieces of a table as one, with or without their optimizer `state`."""
    if not pieces:
        widths = [table.width, *(store.catalog.state_of(table).values() if state else [])]
        return ShardRows(np.zeros(0, np.int64), [np.zeros((0, n), np.float32) for n in widths])
    keys = np.concatenate([piece.keys for piece in pieces])
    by_matrix = zip(*(piece.matrices for piece in pieces), strict=True)
    stats = [piece.stats for piece in pieces if piece.stats is not None]
    return ShardRows(
        keys, list(map(np.concatenate, by_matrix)), np.concatenate(stats) if stats else None
    )


def read_local(store: Store, table: Table, state: bool = False) -> ShardRows:
    """Returns all rows that this process holds, in no particular order."""
    return concatenate(store, table, list(_scan_local(store, table, state)), state)


def read_whole(store: Store, table: Table) -> tuple[Array, Array]:
    """A collective that gives the first process all keys, ascending, and their values. Others get none."""
    catalog = store.catalog
    local = read_local(store, table)
    if not any(catalog.is_primary(table, i) for i in range(len(catalog.local_owners))):
        local = concatenate(store, table, [], state=False)

    def gather(array: Array) -> Array:
        return np.concatenate([array[:0], *catalog.comm.gather_arrays(array, to=0)])

    keys = gather(local.keys)
    order = np.argsort(keys)
    return keys[order], gather(local.matrices[0])[order]


def local_keys(store: Store, table: Table) -> Array:
    """Returns the keys that have a row in this process."""
    pieces = [piece.keys for piece in _scan_local(store, table)]
    return np.concatenate([np.zeros(0, np.int64), *pieces])


def keep_only(store: Store, table: Table, keys: Array) -> None:
    """Erases every key but these, which must be distinct."""
    store.erase(table, np.setdiff1d(local_keys(store, table), keys, assume_unique=True))


def reset_values(store: Store, table: Table, keys: Array) -> None:
    """Gives these keys their initial values, which is how a fixed table erases them."""
    store.insert(table, ShardRows(keys, [store.catalog.initial_values(table, keys)]))


def primary_row_counts(store: Store, table: Table) -> list[int]:
    """Returns the rows of each of this process's owners. Further copies of a row do not count."""
    counts = enumerate(store.row_counts(table))
    return [count if store.catalog.is_primary(table, i) else 0 for i, count in counts]


def rows_by_owner(store: Store, tables: Sequence[Table]) -> dict[str, list[int]]:
    """A collective that returns, by table name, how many rows each owner of the job has."""
    by_process = store.catalog.comm.gather(lambda: [primary_row_counts(store, t) for t in tables])
    return {
        table.name: [count for counts in by_process for count in counts[i]]
        for i, table in enumerate(tables)
    }


def scan_tables(store: Store, tables: Sequence[Table], state: bool) -> SavedPieces:
    """Yields the rows that this process has to save, one owner after another."""
    for local_index in range(len(store.catalog.local_owners)):
        for number, table in enumerate(tables):
            if store.catalog.is_primary(table, local_index):
                for piece in store.scan(table, local_index, state):
                    yield local_index, number, piece


def _scan_local(store: Store, table: Table, state: bool = False) -> Iterator[ShardRows]:
    for local_index in store.catalog.distinct_shards(table):
        yield from store.scan(table, local_index, state)
