"""Cases on lookups and updates: keys, bags, optimizers and placements."""

from dataclasses import replace

import numpy as np

from densedemo.kernels.conformance import reference
from densedemo.kernels.conformance.inputs import (
    EXTREME_KEYS,
    KINDS,
    UNPOOLED,
    Draw,
    Kind,
    Pools,
    Table,
)
from densedemo.kernels.conformance.job import Job
from densedemo.kernels.conformance.subject import Subject, assert_close
from densedemo.kernels.interface import CoreKernels
from densedemo.kernels.requests import Request
from densedemo.kernels.rules import RULES


def extreme_keys(subject: Subject, draw: Draw) -> None:
    """Reading gives the initial values bit for bit and creates no row; training creates them."""
    growing, far = Table("growing", 17), Table("far", 3, rows=7, first_key=-(2**62) + 7)
    for workers in (0, 3):
        job = Job(subject, [growing, far], workers)
        requests = [Request(growing, EXTREME_KEYS), Request(far, np.array(far.fixed_keys))]
        job.read([requests] * job.workers)
        job.step([requests] * job.workers, draw=draw.quarters)
        job.read([requests] * job.workers)


def empty_input(subject: Subject, draw: Draw) -> None:
    """Exact Adam still moves the rows, and one worker of three owns none of the fixed table."""
    pools = {Table("growing", 20): range(5), Table("fixed", 4, rows=2): range(2)}
    kinds: list[Kind] = [UNPOOLED, (0, "mean", True), (5, "sum", False)]
    for workers in (0, 3):
        job = Job(subject, pools, workers, "adam")
        for count in (0, 5, 0):
            job.train(draw, pools, dict.fromkeys(kinds, count))


def keys_outside_a_table(subject: Subject, draw: Draw) -> None:
    table = Table("t", 16, rows=10, first_key=-3)
    for workers in (0, 2):
        job = Job(subject, [table], workers)
        for keys in ([-3, 6], [0, 7], [-4, 0, 9, -5], EXTREME_KEYS):
            job.read([[Request(table, np.array(keys))]] * job.workers)


def every_optimizer(subject: Subject, draw: Draw) -> None:
    pools: Pools = {
        Table("growing", 20): draw.any_keys(12),
        Table("fixed", 3, rows=9): range(9),
    }
    for i, rule in enumerate(RULES):
        job = Job(subject, pools, 2 * (i % 2), rule)
        for _ in range(2):
            job.train(draw, pools, 8)


def tables_with_their_own_rules_penalties_and_starts(subject: Subject, draw: Draw) -> None:
    pools: Pools = {}
    for i, (name, rule) in enumerate(RULES.items()):
        table = Table(name, (19, 2)[i // 3 % 2], rows=(0, 9)[i % 2], normal=True, init_scale=0.5)
        l1, decay = (0.3, None) if rule.is_proximal else (0.0, 0.2)
        pools[replace(table, optimizer=name, l1=l1, l2=0.4, weight_decay=decay)] = range(9)
    for workers in (0, 2):
        job = Job(subject, pools, workers)
        for _ in range(2):
            job.train(draw, pools, 6)


def every_kind_of_bag(subject: Subject, draw: Draw) -> None:
    table = Table("t", 18, init_scale=1.0)
    for workers in (0, 2):
        Job(subject, [table], workers).train(draw, {table: range(-6, 6)}, dict.fromkeys(KINDS, 15))
    cancelling = np.array([2, -2, 0, 0, 3, -1], np.float32)
    for combiner in ("mean", "sqrtn"):
        request = Request(table, np.arange(6), np.array([0, 2, 4, 4, 6]), cancelling, combiner)
        factors = subject.to_host(subject.kernels.bag_factors(subject.request(request)))
        assert_close(factors, reference.bag_factors(request), f"the factors of {combiner}")
        Job(subject, [table]).step([[request]], draw=draw.quarters)


def hot_key(subject: Subject, draw: Draw) -> None:
    """Runs of equal keys are just below, at and above the sizes of the pieces that they are summed in."""
    table, lengths = Table("t", 16), [1, 31, 32, 33, 64, 65, 2, 1024, 1025, 33]
    keys = draw.random.permutation(np.repeat(np.arange(len(lengths)), lengths))
    for workers in (0, 1):
        job = Job(subject, [table], workers, "rowwise_adagrad")
        job.step([[Request(table, keys)]], draw=draw.quarters)


def several_lookups_in_a_step(subject: Subject, draw: Draw) -> None:
    """A row that two lookups use is created once, and stepped once."""
    shared, other = Table("shared", 16), Table("other", 5, rows=8)
    for workers in (0, 2):
        job = Job(subject, [shared, other], workers, "lazy_adam")
        first, second = (
            [[draw.request(t, range(8), 6) for t in tables] for _ in range(job.workers)]
            for tables in ([other, shared], [shared, shared])
        )
        job.step(first, second, draw=draw.quarters)


def every_placement(subject: Subject, draw: Draw) -> None:
    """Fixed tables start and end inside a block. Lazy Adam shows a step of an untouched row."""
    pools: Pools = {Table(p, 4, placement=p): EXTREME_KEYS for p in ("hashed", "whole")}
    for i, placement in enumerate(("replicated", "hashed", "whole", "replicated")):
        table = Table(f"fixed{i}", 3 + i, rows=11, first_key=-5 - i, placement=placement)
        pools[table] = table.fixed_keys
    for workers in (2, 3):
        job = Job(subject, pools, workers, "lazy_adam")
        for count in (5, 2):
            job.train(draw, pools, count)
        job.read([[Request(table, EXTREME_KEYS) for table in pools]] * workers)


def owners_pool(subject: Subject, draw: Draw) -> None:
    """They do so beside single and weighted keys of the same tables, and an owner of few distinct keys."""
    lopsided = np.concatenate([np.arange(0, 120, 2), np.ones(40, np.int64)])
    pools: Pools = {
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
    check_pooling(Job(subject, pools, 2, "rowwise_adagrad"), draw, pools, counts)


def check_pooling(job: Job, draw: Draw, pools: Pools, counts: dict[Kind, int]) -> None:
    """Takes a step in which the owners must pool, if their kernels can."""
    job.train(draw, pools, counts)
    can_pool = isinstance(job.kernels, CoreKernels)
    assert (job.pooled_segments > job.workers) == can_pool, "owners did not pool"
