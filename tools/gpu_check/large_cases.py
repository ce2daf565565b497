"""The conformance cases that take too long, or too much memory, for the self-check."""

from dataclasses import replace

import numpy as np
from numpy.testing import assert_array_equal, assert_equal

from densedemo.hashing import initial_values
from densedemo.kernels.conformance.dense import check_dots
from densedemo.kernels.conformance.inputs import KINDS, UNPOOLED, Draw, Kind, Pools, Table
from densedemo.kernels.conformance.job import RATE, SCALE, Job
from densedemo.kernels.conformance.lookups import check_pooling
from densedemo.kernels.conformance.packed import check_packed
from densedemo.kernels.conformance.subject import Subject, assert_close
from densedemo.kernels.interface import LocalRequests, LookupGradients
from densedemo.kernels.placement import RowWise
from densedemo.kernels.requests import Request
from densedemo.kernels.rules import RULES, RowStep, Sgd
from densedemo.kernels.shard import ShardRows, ShardSpec


def _any_kind(draw: Draw) -> Kind:
    return KINDS[draw.random.integers(len(KINDS))] if draw.random.random() < 0.7 else UNPOOLED


def odd_widths(subject: Subject, draw: Draw) -> None:
    """The widths are mixed in one buffer, so that rows start at every alignment."""
    widths = [1, 2, 3, 4, 5, 7, 8, 16, 31, 33, 64, 127, 128, 129, 260]
    pools = {Table(f"t{w}", w, rows=6 if w % 2 else 0): range(6) for w in widths}
    for workers, rule in ((0, "rowwise_adagrad"), (2, "adam")):
        Job(subject, pools, workers, rule).train(draw, pools, {UNPOOLED: 70, (0, "mean", True): 70})


def random_jobs(subject: Subject, draw: Draw) -> None:
    pick = draw.random.choice
    for _ in range(6):
        pools: Pools = {}
        for i in range(pick([1, 2, 4])):
            width, rows = int(pick([1, 4, 6, 16, 35, 64])), int(pick([1, 10, 400]))
            fixed = Table(f"t{i}", width, rows=rows, first_key=int(pick([-5, 0, 2**40])))
            growing = Table(f"t{i}", width, max_rows_per_worker=150 if pick(3) == 0 else None)
            fixed = replace(fixed, placement=str(pick(["rows", "hashed", "whole", "replicated"])))
            growing = replace(growing, placement=str(pick(["rows", "hashed", "whole"])))
            pools |= {fixed: fixed.fixed_keys} if pick(2) else {growing: draw.any_keys(rows)}
        job = Job(subject, pools, int(pick(5)), str(pick(list(RULES))))
        for _ in range(3):
            features = [(table, _any_kind(draw)) for table in pools for _ in range(pick([1, 1, 3]))]
            lookup = [
                [draw.request(t, pools[t], pick([0, 1, 40, 300]), kind) for t, kind in features]
                for _ in range(job.workers)
            ]
            job.step(lookup, draw=draw.quarters)


def a_third_of_the_batch_is_one_key(subject: Subject, draw: Draw) -> None:
    """The batch is large enough for every level of the sums, and for the CPU's threads."""
    narrow, wide = Table("narrow", 4, rows=300), Table("wide", 24)
    for workers, table, rows in ((0, wide, 9000), (1, wide, 9000), (2, narrow, 300)):
        pool = np.concatenate([np.arange(rows), np.full(rows // 2, 7)])
        Job(subject, [table], workers).train(draw, {table: pool}, 150_000)


def many_tables(subject: Subject, draw: Draw) -> None:
    pools = {Table(f"t{i}", 16, rows=20 if i % 2 else 0): range(20) for i in range(60)}
    for workers in (0, 2):
        Job(subject, pools, workers, "adagrad").train(draw, pools, 40)


def many_bags_pooled(subject: Subject, draw: Draw) -> None:
    """There is a hot key, and there are enough keys for the threads and for the pieces of long sums."""
    keys = np.concatenate([np.arange(30_000), np.full(3000, 7)])
    pools: Pools = {Table(p, 32, placement=p): keys for p in ("hashed", "whole")}
    counts: dict[Kind, int] = {(50, "sum", False): 20_000, (0, "mean", False): 900}
    for workers in (2, 5):
        check_pooling(Job(subject, pools, workers, "rowwise_adagrad"), draw, pools, counts)


def a_rerun_is_equal_bit_for_bit(subject: Subject, draw: Draw) -> None:
    """The gradients' sum depends on their order. The rows must be stored in the same order too."""
    table, seed = Table("t", 20), int(draw.random.integers(2**32))

    def train(workers: int) -> ShardRows:
        job, again = Job(subject, [table], workers, "rowwise_adagrad"), Draw(seed)
        pool = np.concatenate([again.any_keys(500), np.full(200, 3)])
        for kind in (UNPOOLED, (0, "sqrtn", True)):
            lookup = [[again.request(table, pool, 4000, kind)] for _ in range(job.workers)]
            job.step(lookup, draw=again.normal)
        return job.stored(table)

    for workers in (0, 2):
        assert_equal(train(workers), train(workers))


def many_samples_packed(subject: Subject, draw: Draw) -> None:
    """There are enough samples for the CPU's threads and tiles."""
    tables = [Table(f"t{i}", 32, rows=3000 if i % 2 else 0) for i in range(5)]
    check_packed(subject, draw, tables, [1, 1, 7, 1, 2], 5000, "sum")


def many_samples_of_pairwise_dots(subject: Subject, draw: Draw) -> None:
    check_dots(subject, draw, 3, 2100, 6)


def growth_and_churn(subject: Subject, draw: Draw) -> None:
    """A table goes through many chunks and rebuilds of its index, while erased keys pile up in that."""
    table, keys = Table("t", 16), draw.any_keys(20_000)
    job = Job(subject, [table], 0, "adam")
    for count in (100, 300, 3000, 9000, 2000, 2000, 2000, 2000):
        job.train(draw, {table: keys}, count)
        job.erase(table, draw.random.choice(keys, 3000))
    job.read([[Request(table, keys)]])


def churn_in_a_small_table(subject: Subject, draw: Draw) -> None:
    """Far more keys pass through than its index has slots, and must not use up the empty ones."""
    table = Table("t", 16)
    job = Job(subject, [table])
    for _ in range(60):
        keys = draw.any_keys(40)
        job.step([[Request(table, keys)]], draw=draw.quarters)
        job.erase(table, keys)


def more_than_2_31_floats(subject: Subject, draw: Draw) -> None:
    kernels = subject.core("lookups without an exchange")
    table = Table("t", 1024, rows=2**21 + 8, seed=5)
    shard = kernels.new_shard(ShardSpec(table, RowWise(1), device=subject.device))
    keys, gradient = np.array([0, 2**21 - 1, 2**21, 2**21 + 7]), draw.quarters((4, 1024))
    asked = LocalRequests([shard], [table], [subject.request(Request(table, keys))])
    (vectors,), rows, _ = kernels.lookup_local(asked)
    start = initial_values(keys, table.width, table.seed, table.init_scale)
    assert_array_equal(subject.to_host(vectors), start)
    step, scale = RowStep(Sgd(), RATE), subject.to_device(np.array(SCALE, np.float32))
    kernels.update(
        [LookupGradients(asked, rows, [subject.to_device(gradient)])], lambda _: step, scale
    )
    (stored,) = shard.find(keys)[1].matrices
    assert_close(stored, start - RATE * SCALE * gradient, "the rows beyond 2^31 floats")
    assert_array_equal(shard.read_matrix(0, table.width, 2**21, 1)[1], stored[2:3])
