"""What the tests hold every kind of store to."""

import numpy as np

from densedemo.kernels.rules import rule_named
from densedemo.kernels.shard import ShardRows


def assert_finds_what_was_inserted(store, table):
    """Takes a store of one process, and a table of width 2 that takes the keys -2 to 6."""
    store.reset_state(table, rule_named("adagrad"))
    keys = np.array([5, -2, 0, 3])
    values = np.arange(8, dtype=np.float32).reshape(4, 2)
    store.insert(table, ShardRows(keys, [values, values + 10]))

    found, rows = store.find(table, np.array([3, 99, 5, 3, -2, 0]))
    assert found.tolist() == [True, False, True, True, True, True]
    assert rows.keys.tolist() == [3, 5, 3, -2, 0]
    expected = values[[3, 0, 3, 1, 2]]
    np.testing.assert_array_equal(rows.matrices, [expected, expected + 10])

    store.erase(table, keys[:1])
    found, rows = store.find(table, keys[:1])
    assert found.tolist() == [bool(table.rows)]
    np.testing.assert_array_equal(rows.matrices[0], store.catalog.initial_values(table, rows.keys))
