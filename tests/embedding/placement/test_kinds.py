"""The kinds of placement, against Python's own integers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from densedemo import DenseDemoError, Table
from densedemo.embedding.placement.registry import Placements
from densedemo.kernels.placement import KINDS, Hashed, RowWise, placement_named

OWNERS = st.integers(1, 12)
PLACEMENTS = st.builds(
    lambda name, workers, first, count: placement_named(
        name, workers, range(workers)[first % workers :][:count]
    ),
    st.sampled_from(list(KINDS)),
    OWNERS,
    OWNERS,
    OWNERS,
)


@given(OWNERS, st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1))
def test_an_owner_is_the_floor_mod_of_the_key(owners, keys):
    assert RowWise(owners).owner_of(np.array(keys)).tolist() == [key % owners for key in keys]


@given(PLACEMENTS, st.integers(-50, 50), st.integers(1, 40))
def test_the_shards_of_a_fixed_table_have_a_row_for_just_the_keys_that_they_hold(
    placement, first, rows
):
    table, keys = Table("t", 1, rows=rows, first_key=first), np.arange(first, first + rows)
    for worker in range(placement.workers):
        starts = placement.fixed_rows(table, worker)
        own = placement.keys_from(np.array(starts, np.int64), worker)
        assert own.tolist() == keys[placement.holds(keys, worker)].tolist()
        assert ((own - starts.start) // starts.step).tolist() == list(range(len(own)))


def test_the_hash_that_checkpoints_rely_on_stays_as_it_is():
    def owner(key, owners):
        def wrapped(x):
            return (x + 2**63) % 2**64 - 2**63

        x = wrapped(key // owners * 0x9E3779B97F4A7C15)
        x = wrapped((x ^ x >> 32) * 0xBF58476D1CE4E5B9)
        x = (x ^ x >> 29) * 0x94D049BB133111EB % 2**64
        return (key + ((x >> 32) * owners >> 32)) % owners

    keys = [-(2**63), 2**63 - 1, *range(-40, 4000, 37)]
    for owners in (2, 7, 1024):
        assert Hashed(owners).owner_of(np.array(keys)).tolist() == [owner(k, owners) for k in keys]


@pytest.mark.parametrize("owners", [2, 6, 8, 64])
@pytest.mark.parametrize("step", [1, 2, 8, 1000, 2**20, 2**32, 2**44])
def test_hashing_spreads_keys_in_any_step(owners, step):
    counts = np.bincount(Hashed(owners).owner_of(np.arange(200_000) * step), minlength=owners)
    assert counts.max() < 1.1 * counts.mean()


@given(PLACEMENTS, PLACEMENTS, st.data())
def test_a_restore_misses_no_saved_shard(placement, saved, data):
    local, keys = (
        data.draw(st.sets(st.integers(0, placement.workers - 1), min_size=1)),
        np.arange(-300, 300),
    )
    needed = {
        part for w in local for part in saved.owner_of(keys[placement.holds(keys, w)]).tolist()
    }
    assert needed <= set(placement.parts_to_read(local, saved))


def test_what_cannot_be_placed_is_refused_by_name():
    with pytest.raises(DenseDemoError, match="'t': unknown placement 'column'; choose from rows, "):
        Table("t", 2, placement="column")
    for ask in (
        lambda: Table("t", 2, placement="replicated"),
        lambda: Placements(1, "replicated")[Table("t", 2)],
    ):
        with pytest.raises(
            DenseDemoError, match="'t' grows, and only a fixed table can be replicated"
        ):
            ask()


def test_without_keys_whole_tables_are_dealt_out_and_auto_says_that_it_hashes():
    placements, said = Placements(3, "whole"), []
    tables = [Table(f"t{rows}", 4, rows=rows) for rows in (90, 20, 30, 5, 7)]
    assert [placements[table].owners.start for table in tables] == [0, 1, 2, 1, 1]
    assert placements[Table("own", 4, placement="hashed")] == Hashed(3)
    placements = Placements(3, "auto", said.append)
    assert {placements[table] for table in tables} == {Hashed(3)}
    assert len(said) == 1 and "place_tables" in said[0]


@given(OWNERS, OWNERS, st.data())
def test_a_restore_reads_just_the_saved_shards_that_have_its_keys(owners, saved, data):
    local = data.draw(st.sets(st.integers(0, owners - 1), min_size=1))
    needed = {key % saved for key in range(owners * saved) if key % owners in local}
    assert RowWise(owners).parts_to_read(local, RowWise(saved)) == sorted(needed)
