"""The cases. Each takes a set of kernels and seeded inputs, and raises if it finds a fault."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.testing import assert_array_equal

from densedemo.embedding.placement.row_wise import RowWise
from densedemo.embedding.request import Refusal, Request
from densedemo.embedding.table import Table
from densedemo.hashing import initial_values
from densedemo.kernels.conformance import arrays, dense, lifetimes, packed, placed, reference
from densedemo.kernels.conformance.inputs import (
    EXTREME_KEYS,
    KINDS,
    UNPOOLED,
    Draw,
    Kind,
    keys_with_hashes,
)
from densedemo.kernels.conformance.job import RATE, SCALE, Job, Subject, alone, assert_close
from densedemo.kernels.interface import Local, Received, ShardSpec
from densedemo.kernels.rules import RULES, RowStep, Sgd

Case = Callable[[Subject, Draw], None]


class Cost(IntEnum):
    QUICK = 0  # small enough for the self-check and for the sanitizers
    FULL = 1
    HUGE = 2  # needs 9 GB


_cases: dict[str, tuple[Cost, Case]] = {}


def names(most: Cost) -> list[str]:
    return [name for name, (cost, _) in _cases.items() if cost <= most]


def run(name: str, subject: Subject, seed: int = 0) -> None:
    _cases[name][1](subject, Draw(seed))


def _case(cost: Cost) -> Callable[[Case], Case]:
    def register(function: Case) -> Case:
        _cases[function.__name__] = cost, function
        return function

    return register


def _train(
    job: Job, draw: Draw, pools: dict[Table, Any], count: int, kinds: Sequence[Kind] = (UNPOOLED,)
) -> bool:
    """A step in which every worker has a feature of each kind for each table."""
    lookup = [
        [draw.request(table, pool, count, kind) for kind in kinds for table, pool in pools.items()]
        for _ in range(job.workers)
    ]
    return job.step(lookup, draw=draw.quarters)


@_case(Cost.QUICK)
def extreme_keys(subject: Subject, draw: Draw) -> None:
    """Reading gives the initial values bit for bit and creates no row; training creates them."""
    growing, far = Table("growing", 17), Table("far", 3, rows=7, first_key=-(2**62) + 7)
    for workers in (0, 3):
        job = Job(subject, [growing, far], workers)
        requests = [Request(growing, EXTREME_KEYS), Request(far, np.array(far.fixed_keys))]
        job.read([requests] * job.workers)
        job.step([requests] * job.workers, draw=draw.quarters)
        job.read([requests] * job.workers)


@_case(Cost.QUICK)
def empty_input(subject: Subject, draw: Draw) -> None:
    """Exact Adam still moves the rows, and one worker of three owns none of the fixed table."""
    pools = {Table("growing", 20): range(5), Table("fixed", 4, rows=2): range(2)}
    kinds = [UNPOOLED, (0, "mean", True), (5, "sum", False)]
    for workers in (0, 3):
        job = Job(subject, list(pools), workers, "adam")
        for count in (0, 5, 0):
            _train(job, draw, pools, count, kinds)


@_case(Cost.QUICK)
def every_optimizer(subject: Subject, draw: Draw) -> None:
    pools = {Table("growing", 20): draw.any_keys(12), Table("fixed", 3, rows=9): range(9)}
    for i, rule in enumerate(RULES):
        job = Job(subject, list(pools), 2 * (i % 2), rule)
        for _ in range(2):
            _train(job, draw, pools, 8)


@_case(Cost.QUICK)
def tables_with_their_own_rules_penalties_and_starts(subject: Subject, draw: Draw) -> None:
    pools: dict[Table, Any] = {}
    for i, (name, rule) in enumerate(RULES.items()):
        own: dict[str, Any] = {"l1": 0.3} if rule.is_proximal else {"weight_decay": 0.2}
        own |= {"optimizer": name, "l2": 0.4, "initializer": "normal", "init_scale": 0.5}
        pools[Table(name, (19, 2)[i // 3 % 2], rows=(None, 9)[i % 2], **own)] = range(9)
    for workers in (0, 2):
        job = Job(subject, list(pools), workers)
        for _ in range(2):
            _train(job, draw, pools, 6)


@_case(Cost.QUICK)
def every_kind_of_bag(subject: Subject, draw: Draw) -> None:
    table = Table("t", 18, init_scale=1.0)
    for workers in (0, 2):
        _train(Job(subject, [table], workers), draw, {table: range(-6, 6)}, 15, KINDS)
    cancelling = np.array([2, -2, 0, 0, 3, -1], np.float32)
    for combiner in ("mean", "sqrtn"):
        request = Request(table, np.arange(6), np.array([0, 2, 4, 4, 6]), cancelling, combiner)
        factors = subject.to_host(subject.kernels.bag_factors(subject.request(request)))
        assert_close(factors, reference.bag_factors(request), f"the factors of {combiner}")
        Job(subject, [table]).step([[request]], draw=draw.quarters)


@_case(Cost.QUICK)
def keys_outside_a_table(subject: Subject, draw: Draw) -> None:
    table = Table("t", 16, rows=10, first_key=-3)
    for workers in (0, 2):
        job = Job(subject, [table], workers)
        for keys in ([-3, 6], [0, 7], [-4, 0, 9, -5], EXTREME_KEYS):
            job.read([[Request(table, np.array(keys))]] * job.workers)


@_case(Cost.QUICK)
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
        refusal = job.shards[capped][0].write(np.array([0, 100]), [draw.normal((2, 16))])
        assert refusal is Refusal.TABLE_FULL
        job.check_rows()


@_case(Cost.QUICK)
def discard(subject: Subject, draw: Draw) -> None:
    """The rows of a failed step go again, and those that were there stay."""
    growing, fixed, kernels = Table("growing", 16), Table("fixed", 3, rows=40), subject.kernels
    pools = {fixed: np.arange(40), growing: np.arange(40)}
    job = Job(subject, list(pools), 0, "adagrad")
    _train(job, draw, pools, 10)
    tables, shards = list(pools), [job.shards[table][0] for table in pools]
    requests = [subject.request(draw.request(table, pool, 30)) for table, pool in pools.items()]
    route = kernels.route(requests, alone(tables))
    lookups: list[Any] = [Received(shards, route.keys(route.counts), route.counts)]
    for asked in lookups + [Local(shards, tables, requests)] * kernels.suits_local(tables):
        found = (kernels.serve if asked is lookups[0] else kernels.serve_locally)(asked)[1]
        kernels.claim(asked, found)
        assert shards[1].row_count() > len(job.whole[growing].keys)
        kernels.discard(asked, found)
        job.check_rows()
    _train(job, draw, pools, 30)


@_case(Cost.QUICK)
def colliding_hashes(subject: Subject, draw: Draw) -> None:
    """Keys whose hashes share their upper or their lower half, and start at an index's last slot."""
    halves, ones = np.arange(40, dtype=np.uint64), np.uint64(2**32 - 1)
    hashes = [ones << np.uint64(32) | halves, halves << np.uint64(32) | ones]
    table, keys = Table("t", 16), keys_with_hashes(np.concatenate(hashes))
    for workers in (0, 1):
        job = Job(subject, [table], workers)
        for _ in range(2):
            _train(job, draw, {table: keys}, 90)
            _erase(job, table, keys[::3])
        job.read([[Request(table, keys)]])


@_case(Cost.QUICK)
def hot_key(subject: Subject, draw: Draw) -> None:
    """Runs of equal keys just below, at and above the sizes of the pieces that they are summed in."""
    table, lengths = Table("t", 16), [1, 31, 32, 33, 64, 65, 2, 1024, 1025, 33]
    keys = draw.random.permutation(np.repeat(np.arange(len(lengths)), lengths))
    for workers in (0, 1):
        job = Job(subject, [table], workers, "rowwise_adagrad")
        job.step([[Request(table, keys)]], draw=draw.quarters)


@_case(Cost.QUICK)
def several_lookups_in_a_step(subject: Subject, draw: Draw) -> None:
    """A row that two of them use is created once, and stepped once."""
    shared, other = Table("shared", 16), Table("other", 5, rows=8)
    for workers in (0, 2):
        job = Job(subject, [shared, other], workers, "lazy_adam")
        first, second = (
            [[draw.request(t, range(8), 6) for t in tables] for _ in range(job.workers)]
            for tables in ([other, shared], [shared, shared])
        )
        job.step(first, second, draw=draw.quarters)


@_case(Cost.QUICK)
def write_clear_and_reset(subject: Subject, draw: Draw) -> None:
    pools = {Table("growing", 6): np.arange(300), Table("fixed", 5, rows=300): np.arange(300)}
    job = Job(subject, list(pools), 0, "rowwise_adagrad")
    for table, keys in pools.items():
        whole, (shard,) = job.whole[table], job.shards[table]
        matrices = [draw.normal((300, table.width)), np.abs(draw.normal((300, 1)))]
        order = draw.random.permutation(300)
        assert shard.write(keys[order], [matrix[order] for matrix in matrices]) is None
        whole.keys, whole.matrices = keys, [matrix.astype(float) for matrix in matrices]
    job.read([[Request(table, keys) for table, keys in pools.items()]])
    for table, whole in job.whole.items():
        job.shards[table][0].reset_state([1], job.rule.state_fill)
        whole.matrices[1][:] = job.rule.state_fill
    _train(job, draw, pools, 20)
    for table, whole in job.whole.items():
        job.shards[table][0].clear()
        whole.clear()
    _train(job, draw, pools, 20)


@_case(Cost.QUICK)
def reseed(subject: Subject, draw: Draw) -> None:
    """Rows stay, and what starts from then on has the new initial values."""
    pools = {Table("growing", 6): np.arange(60), Table("fixed", 5, rows=60): np.arange(60)}
    job = Job(subject, list(pools), 0, "adagrad")
    _train(job, draw, pools, 10)
    for table, whole in job.whole.items():
        (shard,), wider = job.shards[table], replace(table, init_scale=0.5)
        whole.table, whole.stream = wider, 2**64 - 5
        shard.reseed(ShardSpec.of(wider, RowWise(1), 0, whole.stream, subject.device))
        if table.rows:
            shard.clear()
            whole.clear()
    _train(job, draw, pools, 30)


def _erase(job: Job, table: Table, keys: np.ndarray) -> None:
    for shard in job.shards[table]:
        shard.erase(keys)
    job.whole[table].keep(~np.isin(job.whole[table].keys, keys))
    job.check_rows()


@_case(Cost.QUICK)
def erase(subject: Subject, draw: Draw) -> None:
    """Absent and repeated keys do no harm, and an erased key starts afresh."""
    table, keys = Table("t", 17), np.concatenate([EXTREME_KEYS, draw.any_keys(30)])
    job = Job(subject, [table], 0, "lazy_adam")
    for count in (5, 0, 20, 400):
        _erase(job, table, draw.random.choice(keys, count))
        _train(job, draw, {table: keys}, 40)


for _function in (arrays.sixteen_bit_casts, arrays.probe, arrays.pairwise_dots, packed.as_a_list):
    _case(Cost.QUICK)(_function)
for _function in (placed.every_placement, placed.owners_pool):
    _case(Cost.QUICK)(_function)
for _function in (
    lifetimes.sixteen_bit_rows,
    lifetimes.keys_come_and_go,
    lifetimes.snapshot_beside_steps,
    lifetimes.skipped_steps,
    dense.concatenation,
    dense.verdicts,
    dense.dense_steps,
):
    _case(Cost.QUICK)(_function)
_case(Cost.FULL)(placed.many_bags_pooled)
_case(Cost.FULL)(arrays.many_samples_of_pairwise_dots)
_case(Cost.FULL)(packed.many_samples_packed)


@_case(Cost.FULL)
def odd_widths(subject: Subject, draw: Draw) -> None:
    """Mixed in one buffer, so that rows start at every alignment."""
    widths = [1, 2, 3, 4, 5, 7, 8, 16, 31, 33, 64, 127, 128, 129, 260]
    pools = {Table(f"t{w}", w, rows=6 if w % 2 else None): range(6) for w in widths}
    for workers, rule in ((0, "rowwise_adagrad"), (2, "adam")):
        _train(
            Job(subject, list(pools), workers, rule), draw, pools, 70, [UNPOOLED, (0, "mean", True)]
        )


@_case(Cost.FULL)
def random_jobs(subject: Subject, draw: Draw) -> None:
    pick = draw.random.choice
    for _ in range(6):
        pools: dict[Table, Any] = {}
        for i in range(pick([1, 2, 4])):
            width, rows = int(pick([1, 4, 6, 16, 35, 64])), int(pick([1, 10, 400]))
            fixed = Table(f"t{i}", width, rows=rows, first_key=int(pick([-5, 0, 2**40])))
            growing = Table(f"t{i}", width, max_rows_per_worker=150 if pick(3) == 0 else None)
            fixed = replace(fixed, placement=str(pick(["rows", "hashed", "whole", "replicated"])))
            growing = replace(growing, placement=str(pick(["rows", "hashed", "whole"])))
            pools |= {fixed: fixed.fixed_keys} if pick(2) else {growing: draw.any_keys(rows)}
        job = Job(subject, list(pools), int(pick(5)), str(pick(list(RULES))))
        for _ in range(3):
            features = [(table, draw.kind()) for table in pools for _ in range(pick([1, 1, 3]))]
            lookup = [
                [draw.request(t, pools[t], pick([0, 1, 40, 300]), kind) for t, kind in features]
                for _ in range(job.workers)
            ]
            job.step(lookup, draw=draw.quarters)


@_case(Cost.FULL)
def a_third_of_the_batch_is_one_key(subject: Subject, draw: Draw) -> None:
    """Large enough for every level of the sums, and for the CPU's threads."""
    narrow, wide = Table("narrow", 4, rows=300), Table("wide", 24)
    for workers, table, rows in ((0, wide, 9000), (1, wide, 9000), (2, narrow, 300)):
        pool = np.concatenate([np.arange(rows), np.full(rows // 2, 7)])
        _train(Job(subject, [table], workers), draw, {table: pool}, 150_000)


@_case(Cost.FULL)
def growth_and_churn(subject: Subject, draw: Draw) -> None:
    """Through many chunks and rebuilds of the index, while erased keys pile up in it."""
    table, keys = Table("t", 16), draw.any_keys(20_000)
    job = Job(subject, [table], 0, "adam")
    for count in (100, 300, 3000, 9000, 2000, 2000, 2000, 2000):
        _train(job, draw, {table: keys}, count)
        _erase(job, table, draw.random.choice(keys, 3000))
    job.read([[Request(table, keys)]])


@_case(Cost.FULL)
def churn_in_a_small_table(subject: Subject, draw: Draw) -> None:
    """Far more keys pass through than its index has slots, and must not use up the empty ones."""
    table = Table("t", 16)
    job = Job(subject, [table])
    for _ in range(60):
        keys = draw.any_keys(40)
        job.step([[Request(table, keys)]], draw=draw.quarters)
        _erase(job, table, keys)


@_case(Cost.FULL)
def many_tables(subject: Subject, draw: Draw) -> None:
    pools = {Table(f"t{i}", 16, rows=20 if i % 2 else None): range(20) for i in range(60)}
    for workers in (0, 2):
        _train(Job(subject, list(pools), workers, "adagrad"), draw, pools, 40)


@_case(Cost.FULL)
def a_rerun_is_equal_bit_for_bit(subject: Subject, draw: Draw) -> None:
    """With gradients whose sum depends on their order; and rows are stored in the same order too."""
    table, seed = Table("t", 20), int(draw.random.integers(2**32))

    def train(workers: int) -> list[np.ndarray]:
        job, again = Job(subject, [table], workers, "rowwise_adagrad"), Draw(seed)
        pool = np.concatenate([again.any_keys(500), np.full(200, 3)])
        for kind in (UNPOOLED, (0, "sqrtn", True)):
            lookup = [[again.request(table, pool, 4000, kind)] for _ in range(job.workers)]
            job.step(lookup, draw=again.normal)
        keys, matrices = job.stored(table)
        return [keys, *matrices]

    for workers in (0, 2):
        for first, second in zip(train(workers), train(workers), strict=True):
            assert_array_equal(first, second)


@_case(Cost.HUGE)
def more_than_2_31_floats(subject: Subject, draw: Draw) -> None:
    table, kernels = Table("t", 1024, rows=2**21 + 8), subject.kernels
    shard = kernels.new_shard(ShardSpec.of(table, RowWise(1), 0, 5, subject.device))
    keys, gradient = np.array([0, 2**21 - 1, 2**21, 2**21 + 7]), draw.quarters((4, 1024))
    asked = Local([shard], [table], [subject.request(Request(table, keys))])
    (vectors,), rows, _ = kernels.serve_locally(asked)
    start = initial_values(keys, table.width, 5, table.init_scale)
    assert_array_equal(subject.to_host(vectors), start)
    step, scale = RowStep(Sgd(), RATE), subject.to_device(np.array(SCALE, np.float32))
    kernels.update([(asked, rows, [subject.to_device(gradient)])], lambda _: step, scale)
    stored = np.concatenate([shard.read(key, key + 1, 1)[1][0] for key in keys.tolist()])
    assert_close(stored, start - RATE * SCALE * gradient, "the rows beyond 2^31 floats")
