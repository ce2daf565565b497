"""The cases of `cases.py` on what only the cores have: 16-bit rows, keys that come and go, and snapshots."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.testing import assert_array_equal

from densedemo.embedding.request import Request
from densedemo.embedding.table import Table
from densedemo.hashing import random_bits
from densedemo.kernels.conformance import reference
from densedemo.kernels.conformance.inputs import EXTREME_KEYS, Draw
from densedemo.kernels.conformance.job import RATE, SCALE, Job, Subject, assert_close
from densedemo.kernels.interface import DIGITS, Local


def _step(job: Job, table: Table, keys: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Of a lone worker, and unchecked. Returns the vectors that it read."""
    subject = job.subject
    asked = Local(
        job.shards[table], [table], [subject.request(Request(table, keys))], training=True
    )
    (vectors,), found, _ = job.kernels.serve_locally(asked)
    rows, refusals = job.kernels.claim(asked, found)
    assert not subject.to_host(refusals).any()
    job.update([(asked, rows, [subject.to_device(gradient)])])
    return subject.to_host(vectors)


def _caller(job: Job, table: Table) -> Callable[..., Any]:
    return lambda name, *words: np.asarray(
        job.shards[table][0].call(name, np.array(words, np.int64))
    )


def sixteen_bit_rows(subject: Subject, draw: Draw) -> None:
    """A step ends on one of the two neighbours of its exact result, and is right on average."""
    for dtype, bits, width in [("float16", 10, 11), ("bfloat16", 7, 18)] * subject.kernels.is_core:
        table, keys = Table("t", width, dtype=dtype), np.sort(draw.any_keys(300))
        job, gradient = Job(subject, [table]), np.abs(draw.normal((300, width))) * 2e-5
        first = job.whole[table].vectors(keys)
        assert_array_equal(_step(job, table, keys, 0 * gradient), first, "vectors without a row")
        start = reference.round_to(first.astype(np.float32), dtype)
        assert_array_equal(_step(job, table, keys, gradient), start, "stored vectors")
        stored, (values,) = job.stored(table)
        exact = start - RATE * SCALE * gradient.astype(float)
        unit = np.maximum(np.ldexp(1.0, np.frexp(exact)[1] - 1 - bits), 2.0**-24 * (bits == 10))
        errors = (values[np.argsort(stored)] - exact) / unit
        assert np.abs(errors).max() < 1.001, f"{dtype} rows went to no neighbour"
        lost = (start - exact) / unit  # by rounding to the nearest, were it below a half
        assert abs(errors[lost < 0.5].mean()) < 0.3 * lost[lost < 0.5].mean(), (
            f"{dtype} steps are biased"
        )


def keys_come_and_go(subject: Subject, draw: Draw) -> None:
    if not subject.kernels.is_core:
        return
    table = Table("t", 5, admit_after=2, expire_after=2, capacity=8, evict="lfu")
    job, pool = (
        Job(subject, [table], rule="adagrad"),
        np.concatenate([EXTREME_KEYS, draw.any_keys(30)]),
    )
    whole, shard, call = job.whole[table], job.shards[table][0], _caller(job, table)
    marks: dict[int, tuple[int, int]] = {}  # the last step and the count, with a row or without
    for step in range(1, 9):
        marks = {key: mark for key, mark in marks.items() if step - mark[0] <= 2}
        whole.keep(np.flatnonzero(np.isin(whole.keys, list(marks))))
        keys, gradient = draw.random.choice(pool, 25), draw.quarters((25, 5))
        assert_close(_step(job, table, keys, gradient), whole.vectors(keys), "vectors")
        marks |= {key: (step, marks.get(key, (0, 0))[1] + 1) for key in set(keys.tolist())}
        admitted = np.array([key for key, (_, count) in marks.items() if count >= 2], np.int64)
        whole.add(np.setdiff1d(admitted, whole.keys))
        trained = np.isin(keys, whole.keys)
        whole.step(keys[trained], SCALE * gradient[trained], RATE)
        assert call("histogram", 0, 0, 0, 0)[:DIGITS].sum() == len(whole.keys), "the rows alive"
        if step % 4 == 0:
            hashes = random_bits(whole.keys.view(np.uint64), 1).tolist()
            ranks = [
                marks[key][1] << 64 | own
                for key, own in zip(whole.keys.tolist(), hashes, strict=True)
            ]
            bound = sorted(ranks)[len(ranks) // 2]
            call("cut", 0, *divmod(bound, 2**48))
            for key, rank in zip(whole.keys.tolist(), ranks, strict=True):
                marks[key] = (marks[key][0] if rank >= bound else -9, marks[key][1] // 2)
            whole.keep(np.flatnonzero([rank >= bound for rank in ranks]))
            job.check_rows()
            stored, found = shard.read_marks(0, shard.row_count())
            assert_array_equal(
                found, [(marks[key][0] + 1, marks[key][1]) for key in stored.tolist()]
            )


def snapshot_beside_steps(subject: Subject, draw: Draw) -> None:
    if not subject.kernels.is_core:
        return
    table, pool = Table("t", 6), draw.any_keys(90)
    job = Job(subject, [table], rule="rowwise_adagrad")
    _step(job, table, pool[:60], draw.quarters((60, 6)))
    shard, wanted, (keys, matrices) = job.shards[table][0], np.arange(60) % 5 > 0, job.stored(table)
    shard.freeze(wanted, 7, 2**30)
    taken: list[int] = []
    for turn in range(60):
        if turn < 3:
            _step(job, table, draw.random.choice(pool, 20), draw.quarters((20, 6)))
        rows, (own_keys, own) = shard.take(turn == 0, 7)
        taken += rows.tolist()
        for found, expected in zip([own_keys, *own], [keys, *matrices], strict=True):
            assert_array_equal(found, expected[rows], "frozen rows")
        if not len(rows):
            break
    shard.freeze(wanted[:0])
    assert sorted(taken) == np.flatnonzero(wanted).tolist()


def skipped_steps(subject: Subject, draw: Draw) -> None:
    """An update at a scale of 0 that is taken back leaves the job as if it had never been."""
    tables = [
        Table("grows", 5),
        Table("fixed", 3, rows=40),
        Table("admits", 2, admit_after=2, expire_after=2),
    ]
    batches = [(draw.random.integers(0, 40, 25), draw.quarters((25, 5))) for _ in range(5)]

    def train(skipped: list[int], left_out: list[int]) -> list[Any]:
        job = Job(subject, tables, rule="adam")
        shards = [job.shards[table][0] for table in tables]
        for number, (keys, gradient) in enumerate(batches):
            if number in left_out:
                continue
            asked = Local(shards, tables, [subject.request(Request(t, keys)) for t in tables], True)
            _, found, _ = job.kernels.serve_locally(asked)
            rows, _ = job.kernels.claim(asked, found)
            values = gradient * np.nan if number in skipped else gradient
            gradients = [subject.to_device(values[:, : t.width].copy()) for t in tables]
            job.update([(asked, rows, gradients)], SCALE * (number not in skipped))
            job.kernels.take_back([(asked, found)], number in skipped)
        _caller(job, tables[2])("cut", 0, 0, 0)  # which frees the rows of absent keys
        held = [job.stored(table) for table in tables]
        clocks = [_caller(job, table)("clock", -1, 0) for table in tables]
        by_key = [m[np.argsort(keys)] for keys, matrices in held for m in (keys, *matrices)]
        return [*by_key, *clocks, _caller(job, tables[2])("tally")[:3]]

    if subject.kernels.is_core:
        for found, expected in zip(train([0, 3], []), train([], [0, 3]), strict=True):
            assert_array_equal(found, expected)
