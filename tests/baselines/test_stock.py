"""The store that the baselines share."""

import numpy as np
import pytest

from densedemo import Table
from densedemo.baselines.all_gather import all_gather_engine
from densedemo.baselines.plain import plain_engine
from densedemo.baselines.stock import VariableStore
from densedemo.embedding.store.catalog import Catalog
from tests.support.stores import assert_finds_what_was_inserted


@pytest.mark.parametrize("new_engine", [all_gather_engine, plain_engine])
def test_find_gives_what_was_inserted(cluster, new_engine):
    store = new_engine(cluster, 0).store
    assert_finds_what_was_inserted(store, Table("t", 2, rows=9, first_key=-2))


def test_a_table_in_several_parts_reads_as_one(cluster):
    store = VariableStore("plain", Catalog(cluster, 0), ["/device:CPU:0"] * 4)
    store.slice_bytes = 24
    table = Table("t", 2, rows=9, first_key=-2)
    assert_finds_what_was_inserted(store, table)
    assert len(store.parts(table)) == 3


@pytest.mark.parametrize(
    "read",
    [
        lambda store, table: store.find(table, np.arange(3))[1],
        lambda store, table: next(store.scan(table, 0)),
    ],
    ids=["find", "scan"],
)
def test_a_read_sees_the_steps_that_were_in_flight(cluster, read):
    in_flight = []

    def drain():
        while in_flight:
            in_flight.pop()()

    store = VariableStore("plain", Catalog(cluster, 0), ["/device:CPU:0"], drain)
    table = Table("t", 2, rows=3)
    ((values,),) = store.parts(table)
    in_flight.append(lambda: values.assign(np.full((3, 2), 7, "f4")))
    np.testing.assert_array_equal(read(store, table).matrices[0], np.full((3, 2), 7))
