"""Cases on a shard as a store: creating, finding, inserting, erasing and saving rows."""

from dataclasses import replace

import numpy as np
from numpy.testing import assert_array_equal, assert_equal

from densedemo.kernels.conformance.inputs import EXTREME_KEYS, Draw, Table, keys_with_hashes
from densedemo.kernels.conformance.job import Job, alone, by_key, joined
from densedemo.kernels.conformance.subject import Subject
from densedemo.kernels.interface import (
    Asked,
    CoreKernels,
    ReceivedKeys,
    RowNumbers,
)
from densedemo.kernels.requests import Request
from densedemo.kernels.shard import Refusal, ShardRows


def full_table(subject: Subject, draw: Draw) -> None:
    """A table takes all of a lookup's new keys or none, and can be filled to the last row."""
    capped, free = Table("capped", 16, max_rows_per_worker=5), Table("free", 2)
    for workers in (0, 2):
        job, outcomes = Job(subject, [capped, free], workers, "adagrad"), []
        for rows in (3, 6, 5, 6, 5):
            keys = np.tile(np.arange(rows * job.workers), 2)
            lookup = [[Request(capped, keys), Request(free, keys)]] * job.workers
            outcomes.append(job.step(lookup, draw=draw.quarters))
        assert outcomes == [True, False, True, False, True]
        refusal = job.shards[capped][0].insert(
            ShardRows(np.array([0, 100]), [draw.normal((2, 16))])
        )
        assert refusal is Refusal.TABLE_FULL
        job.check_rows()


def undo_insert(subject: Subject, draw: Draw) -> None:
    """The rows of a failed step go again, and those that were there stay."""
    growing, kernels = Table("growing", 16), subject.kernels
    pools = {Table("fixed", 3, rows=40): np.arange(40), growing: np.arange(40)}
    job = Job(subject, pools, 0, "adagrad")
    job.train(draw, pools, 10)

    def insert_and_undo(asked: Asked, found: RowNumbers) -> None:
        kernels.insert_missing(asked, found)
        assert job.shards[growing][0].row_count() > len(job.whole[growing].keys)
        kernels.undo_insert(asked, found)
        job.check_rows()

    local = job.local([draw.request(table, pool, 30) for table, pool in pools.items()])
    route = kernels.route(local.requests, alone(pools))
    received = ReceivedKeys(local.shards, route.keys(route.counts), route.counts)
    insert_and_undo(received, kernels.lookup(received)[1])
    if isinstance(kernels, CoreKernels):
        insert_and_undo(local, kernels.lookup_local(local)[1])
    job.train(draw, pools, 30)


def colliding_hashes(subject: Subject, draw: Draw) -> None:
    """The keys' hashes share their upper or their lower half, and start at an index's last slot."""
    halves, ones = np.arange(40, dtype=np.uint64), np.uint64(2**32 - 1)
    hashes = [ones << np.uint64(32) | halves, halves << np.uint64(32) | ones]
    table, keys = Table("t", 16), keys_with_hashes(np.concatenate(hashes))
    for workers in (0, 1):
        job = Job(subject, [table], workers)
        for _ in range(2):
            job.train(draw, {table: keys}, 90)
            job.erase(table, keys[::3])
        job.read([[Request(table, keys)]])


def erase(subject: Subject, draw: Draw) -> None:
    """Absent and repeated keys do no harm, and an erased key starts afresh."""
    table, keys = Table("t", 17), np.concatenate([EXTREME_KEYS, draw.any_keys(30)])
    job = Job(subject, [table], 0, "lazy_adam")
    for count in (5, 0, 20, 400):
        job.erase(table, draw.random.choice(keys, count))
        job.train(draw, {table: keys}, 40)


def insert_clear_and_reset(subject: Subject, draw: Draw) -> None:
    pools = {Table("growing", 6): np.arange(300), Table("fixed", 5, rows=300): np.arange(300)}
    job = Job(subject, pools, 0, "rowwise_adagrad")
    for table, keys in pools.items():
        whole, (shard,) = job.whole[table], job.shards[table]
        matrices = [draw.normal((300, table.width)), np.abs(draw.normal((300, 1)))]
        order = draw.random.permutation(300)
        assert shard.insert(ShardRows(keys, matrices).select(order)) is None
        whole.keys, whole.matrices = keys, [matrix.astype(float) for matrix in matrices]
    job.read([[Request(table, keys) for table, keys in pools.items()]])
    for table, whole in job.whole.items():
        job.shards[table][0].reset_state([1], job.rule.state_fill)
        whole.matrices[1][:] = job.rule.state_fill
    job.train(draw, pools, 20)
    for table, whole in job.whole.items():
        job.shards[table][0].clear()
        whole.clear()
    job.train(draw, pools, 20)


def reseed(subject: Subject, draw: Draw) -> None:
    """Rows stay, and what starts from then on has the new initial values."""
    pools = {Table("growing", 6): np.arange(60), Table("fixed", 5, rows=60): np.arange(60)}
    job = Job(subject, pools, 0, "adagrad")
    job.train(draw, pools, 10)
    for table, whole in job.whole.items():
        (shard,) = job.shards[table]
        whole.table = replace(table, init_scale=0.5, seed=2**64 - 5)
        shard.reseed(replace(shard.spec, table=whole.table))
        if table.rows:
            shard.clear()
            whole.clear()
    job.train(draw, pools, 30)


def find_and_insert_elsewhere(subject: Subject, draw: Draw) -> None:
    """`find` gives just a shard's own rows and changes nothing, and `insert` stores them exactly."""
    pools = {Table("growing", 17): np.concatenate([EXTREME_KEYS, np.arange(2, 30)])}
    for placement in ("rows", "hashed", "whole", "replicated"):
        pools[Table(placement, 3, rows=11, first_key=-4, placement=placement)] = np.arange(-4, 7)
    source, target = (Job(subject, pools, 3, "lazy_adam") for _ in range(2))
    source.train(draw, pools, 8)
    asked = np.concatenate([EXTREME_KEYS, np.arange(30, -9, -1)])  # some repeat
    for table, whole in source.whole.items():
        for worker, shard in enumerate(source.shards[table]):
            found, rows = shard.find(asked)
            is_here = np.isin(asked, whole.keys) & source.placements[table].holds(asked, worker)
            assert_array_equal(found, is_here, f"the keys found in {table}")
            places = np.searchsorted(whole.keys, asked[found])
            assert_equal(rows, ShardRows(whole.keys, whole.matrices).select(places), "their rows")
            assert not len(shard.find(asked[:0])[1].keys)
            distinct = rows.select(np.unique(rows.keys, return_index=True)[1])
            assert target.shards[table][worker].insert(distinct) is None
        assert_equal(by_key(target.stored(table)), by_key(source.stored(table)), "the copy")
    source.check_rows()


def snapshot_beside_steps(subject: Subject, draw: Draw) -> None:
    """It has each row once, as it was at the start, while steps change rows and create others."""
    table, pool = Table("t", 6), draw.any_keys(90)
    job = Job(subject, [table], rule="rowwise_adagrad")
    job.step([[Request(table, pool[:60])]], draw=draw.quarters)
    shard, expected = job.shards[table][0], by_key(job.stored(table))
    snapshot, pieces = shard.snapshot(7), []
    for turn in range(3):
        job.train(draw, {table: pool}, 20)
        pieces.append(next(snapshot.pieces(only_copies=turn == 0)))
    if isinstance(kernels := subject.kernels, CoreKernels):
        # A step that had no keys for this table may fail too.
        nothing = job.local([Request(table, pool[:0])])
        kernels.undo_insert(nothing, kernels.lookup_local(nothing)[1])
    pieces += snapshot.pieces()
    snapshot.close()
    assert max(len(piece.keys) for piece in pieces) == 7
    assert_equal(by_key(joined(pieces, shard.widths)), expected, "the snapshot's rows")
    shard.snapshot(7).close()  # unread, which must free the shard for other changes too
    job.erase(table, pool[:5])
