"""The cases of `cases.py` on placements, and on owners that pool."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from densedemo.embedding.request import Request
from densedemo.embedding.table import Table
from densedemo.kernels.conformance.inputs import EXTREME_KEYS, UNPOOLED, Draw, Kind
from densedemo.kernels.conformance.job import Job, Subject


def _step(job: Job, draw: Draw, pools: dict[Table, Any], counts: dict[Kind, int]) -> None:
    lookup = [
        [draw.request(t, pool, n, kind) for kind, n in counts.items() for t, pool in pools.items()]
        for _ in range(job.workers)
    ]
    assert job.step(lookup, draw=draw.quarters)


def every_placement(subject: Subject, draw: Draw) -> None:
    """Fixed tables start and end inside a block. Lazy Adam shows a step of an untouched row."""
    pools: dict[Table, Any] = {Table(p, 4, placement=p): EXTREME_KEYS for p in ("hashed", "whole")}
    for i, placement in enumerate(("replicated", "hashed", "whole", "replicated")):
        table = Table(f"fixed{i}", 3 + i, rows=11, first_key=-5 - i, placement=placement)
        pools[table] = table.fixed_keys
    for workers in (2, 3):
        job = Job(subject, list(pools), workers, "lazy_adam")
        for count in (5, 2):
            _step(job, draw, pools, {UNPOOLED: count})
        job.read([[Request(table, EXTREME_KEYS) for table in pools]] * workers)


def owners_pool(subject: Subject, draw: Draw) -> None:
    """Beside single and weighted keys of the same tables, and beside an owner of few distinct keys."""
    lopsided = np.concatenate([np.arange(0, 120, 2), np.ones(40, np.int64)])
    pools = {
        Table("rows", 17): lopsided,
        Table("whole", 8, rows=90, placement="whole"): np.arange(90),
        Table("replicated", 5, rows=40, placement="replicated"): np.arange(40),
    }
    counts: dict[Kind, int] = {
        (0, "mean", False): 30,
        UNPOOLED: 2,
        (5, "sqrtn", False): 30,
        (5, "sum", True): 5,
    }
    _check_pooling(subject, draw, pools, counts, [2])


def many_bags_pooled(subject: Subject, draw: Draw) -> None:
    """With a hot key, and with enough keys for the threads and for the pieces of long sums."""
    keys = np.concatenate([np.arange(30_000), np.full(3000, 7)])
    pools = {Table(p, 32, placement=p): keys for p in ("hashed", "whole")}
    _check_pooling(
        subject, draw, pools, {(50, "sum", False): 20_000, (0, "mean", False): 900}, [2, 5]
    )


def _check_pooling(
    subject: Subject,
    draw: Draw,
    pools: dict[Table, Any],
    counts: dict[Kind, int],
    workers: Sequence[int],
) -> None:
    for count in workers:
        job = Job(subject, list(pools), count, "rowwise_adagrad")
        _step(job, draw, pools, counts)
        assert (job.pooled_segments > count) == subject.kernels.pools, "owners did not pool"
