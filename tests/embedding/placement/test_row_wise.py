"""Row-wise sharding, against Python's own integers."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from densedemo import Table
from densedemo.embedding.placement.row_wise import RowWise

OWNERS = st.integers(1, 12)


@given(OWNERS, st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1))
def test_an_owner_is_the_floor_mod_of_the_key(owners, keys):
    assert RowWise(owners).owner_of(np.array(keys)).tolist() == [key % owners for key in keys]


@given(OWNERS, st.integers(-50, 50), st.integers(1, 40))
def test_the_shards_of_a_fixed_table_hold_each_key_once_and_at_its_row(owners, first, rows):
    placement, table = RowWise(owners), Table("t", 1, rows=rows, first_key=first)
    shards = [placement.fixed_keys(table, owner) for owner in range(owners)]
    assert sum(map(len, shards)) == rows
    for key in range(first, first + rows):
        assert shards[placement.owner_of(key)][placement.fixed_row(key - first)] == key


@given(OWNERS, OWNERS, st.data())
def test_a_restore_reads_just_the_saved_shards_that_have_its_keys(owners, saved, data):
    local = data.draw(st.sets(st.integers(0, owners - 1), min_size=1))
    needed = {key % saved for key in range(owners * saved) if key % owners in local}
    assert RowWise(owners).overlapping(local, saved) == sorted(needed)
