"""What every store promises, and how the sharded one guards its snapshots."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from densedemo import Table
from densedemo.embedding.store import rows
from densedemo.kernels.rules import rule_named
from densedemo.kernels.shard import ShardRows
from tests.embedding import programs
from tests.support.jobs import MIRRORED
from tests.support.stores import assert_finds_what_was_inserted
from tests.support.tiers import on_native_kernels


@pytest.mark.parametrize("options", [{}, {"rows": 9, "first_key": -2}])
def test_find_gives_what_was_inserted_in_the_order_of_the_keys(engine, options):
    assert_finds_what_was_inserted(engine.store, Table("t", 2, **options))


@on_native_kernels
@pytest.mark.parametrize("ending", ["used up", "closed"])
def test_an_edit_waits_for_an_open_snapshot(engine, ending):
    store, table = engine.store, Table("t", 1)
    store.reset_state(table, rule_named("sgd"))
    store.insert(table, ShardRows(np.array([4]), [np.float32([[1]])]))
    snapshot = engine.snapshots.snapshot([table], state=False)
    with ThreadPoolExecutor(1) as thread:
        edit = thread.submit(store.clear, table)
        try:
            assert not wait([edit], timeout=0.3).done
            if ending == "used up":
                assert [piece.matrices[0].tolist() for _, _, piece in snapshot] == [[[1]]]
                edit.result(timeout=30)
        finally:
            snapshot.close()
        edit.result(timeout=30)
    assert not len(rows.local_keys(store, table))


@pytest.mark.parametrize("job", [MIRRORED.job("find", program=programs.find_on_several_owners)])
def test_find_joins_the_shards_of_several_owners(launched, job):
    assert launched.record(job) == "passed"
