"""What the planner chooses, and its counts against the kernels' own."""

import numpy as np
import pytest
import tensorflow as tf

from densedemo import Table
from densedemo.kernels.placement import placement_named
from densedemo.kernels.requests import Request
from densedemo.kernels.routing import Routing
from densedemo.planning import planner
from densedemo.planning.traffic import KeySample, LookupKeys
from tests.support.tiers import on_native_kernels

WORKERS, SAMPLES = 4, 200


def candidate(name, rows, bag, asked="auto", step=1, grows=False, width=32):
    keys = np.random.default_rng(len(name) + rows).integers(0, rows // step, SAMPLES * bag) * step
    table = Table(name, width, rows=None if grows else rows)
    lookup = LookupKeys(keys, np.arange(len(keys)) // bag if bag > 1 else None)
    return planner.Candidate(KeySample(table, [lookup], 1), asked, 4.0 * rows * width, WORKERS)


def planned(*candidates, limit=np.inf):
    return {table.name: choice for table, choice in planner.plan(candidates, limit).items()}


def kinds(plan):
    return {name: choice.placement.name for name, choice in plan.items()}


def test_each_kind_of_table_gets_its_placement():
    bags = [candidate(f"bags{i}", 50_000 + i, 6) for i in range(WORKERS)]
    others = [
        candidate("tiny", 3, 1),
        candidate("single", 90_000, 1),
        candidate("even", 90_000, 1, step=2),
        candidate("growing bags", 90_000, 6, grows=True),
        candidate("huge bags", 90_000, 100),
        candidate("pinned", 3, 1, "hashed"),
    ]
    plan = planned(*bags, *others)
    assert sorted(plan[f"bags{i}"].placement.owners.start for i in range(WORKERS)) == [0, 1, 2, 3]
    expected = ["replicated", "rows", "hashed", "rows", "rows", "hashed"]
    assert list(kinds(plan).values())[WORKERS:] == expected
    assert "overload" in plan["huge bags"].reason


def test_a_table_too_busy_for_one_worker_gets_a_group():
    plan = planned(
        candidate("long", 90_000, 20), *(candidate(f"b{i}", 50_000 + i, 10) for i in range(2))
    )
    assert str(plan.pop("long").placement) == "hashed on 0 to 1"
    assert {str(choice.placement) for choice in plan.values()} == {"whole on 2", "whole on 3"}


def test_one_table_is_not_gathered_on_one_worker():
    assert kinds(planned(candidate("bags", 50_000, 6))) == {"bags": "rows"}


def test_the_memory_limit_holds():
    tables = [candidate(f"bags{i}", 50_000 * (1 + 3 * (i == 0)), 6) for i in range(2 * WORKERS)]
    free, limit = planned(*tables), 0.8 * tables[0].table_bytes
    assert kinds(free)["bags0"] == "whole"
    plan = planned(*tables, limit=limit)
    assert sum(choice.memory for choice in plan.values()).max() <= limit
    assert "whole" in kinds(plan).values() and "memory" in plan["bags0"].reason
    tiny = candidate("tiny", 3, 1)
    assert kinds(planned(tiny, limit=tiny.table_bytes)) == {"tiny": "rows"}


def test_tables_that_must_be_whole_are_dealt_out_by_their_load():
    plan = planned(
        *(
            candidate(f"t{i}", 9000 + i, bag, "whole")
            for i, bag in enumerate([1, 1, 9, 1, 9, 1, 9, 9])
        )
    )
    assert planner.total_load(plan).skew < 1.01


@on_native_kernels
@pytest.mark.parametrize("name", ["rows", "hashed", "whole"])
def test_the_replay_counts_what_the_kernels_send(engine, name):
    placement, random = placement_named(name, 3, range(1, 3)), np.random.default_rng(0)
    for rows, width in ((10_000, 16), (30, 16), (400, 1), (400, 64)):
        table, sizes = Table("t", width), random.integers(0, 12, 60)
        keys, splits = random.integers(0, rows, sizes.sum()), np.cumsum([0, *sizes])
        request = Request(table, tf.constant(keys), tf.constant(splits))
        counts = engine.dense_kernels.route([request], Routing({table: placement}, 4)).counts
        words, vectors = counts.numpy()[:, :, 0].T
        load = KeySample(table, [LookupKeys(keys, np.repeat(np.arange(60), sizes))], 1).load(
            placement
        )
        np.testing.assert_array_equal(load.keys, 8 * (words.sum() - words))
        np.testing.assert_array_equal(load.vectors, 2 * 4 * width * vectors)
