"""Cases on what only the cores have: 16-bit rows, lifetimes, deltas and skipped steps."""

import numpy as np
from numpy.testing import assert_array_equal, assert_equal

from densedemo.arrays import Array
from densedemo.hashing import random_bits
from densedemo.kernels.conformance import reference
from densedemo.kernels.conformance.inputs import EXTREME_KEYS, Draw, Table
from densedemo.kernels.conformance.job import RATE, SCALE, Job, by_key, joined, scanned
from densedemo.kernels.conformance.subject import Subject, assert_close
from densedemo.kernels.core_shard import LOWEST_RANK, CoreShard
from densedemo.kernels.requests import Request


def _step(job: Job, table: Table, keys: Array, gradient: Array) -> Array:
    """Takes a lone worker's step without the reference, and returns the vectors that it read."""
    subject, asked = job.subject, job.local([Request(table, keys)], training=True)
    (vectors,), found, _ = job.core.lookup_local(asked)
    job.insert_and_update(asked, found, [subject.to_device(gradient)])
    return subject.to_host(vectors)


def _shard(job: Job, table: Table) -> CoreShard:
    (shard,) = job.shards[table]
    assert isinstance(shard, CoreShard)
    return shard


def sixteen_bit_rows(subject: Subject, draw: Draw) -> None:
    """A step ends on one of the two neighbours of its exact result, and is right on average."""
    subject.core("16-bit rows")
    for dtype, bits, width in [("float16", 10, 11), ("bfloat16", 7, 18)]:
        table, keys = Table("t", width, dtype=dtype), np.sort(draw.any_keys(300))
        job, gradient = Job(subject, [table]), np.abs(draw.normal((300, width))) * 2e-5
        first = job.whole[table].vectors(keys)
        assert_array_equal(_step(job, table, keys, 0 * gradient), first, "vectors without a row")
        start = reference.round_to(first.astype(np.float32), dtype)
        assert_array_equal(_step(job, table, keys, gradient), start, "stored vectors")
        (values,) = by_key(job.stored(table)).matrices
        exact = start - RATE * SCALE * gradient.astype(float)
        smallest_unit = 2.0**-24 if dtype == "float16" else 0
        unit = np.maximum(np.ldexp(1.0, np.frexp(exact)[1] - 1 - bits), smallest_unit)
        errors = (values - exact) / unit
        assert np.abs(errors).max() < 1.001, f"{dtype} rows went to no neighbour"
        moves = (start - exact) / unit
        small = moves < 0.5  # rounding to the nearest would lose these
        assert abs(errors[small].mean()) < 0.3 * moves[small].mean(), f"{dtype} steps are biased"


def keys_come_and_go(subject: Subject, draw: Draw) -> None:
    """Admission, expiry and eviction by count follow their definitions."""
    subject.core("admission, expiry or eviction")
    table = Table("t", 5, admit_after=2, expire_after=2, evicts_by_count=True)
    job = Job(subject, [table], rule="adagrad")
    pool = np.concatenate([EXTREME_KEYS, draw.any_keys(30)])
    whole, shard = job.whole[table], _shard(job, table)
    stats: dict[int, tuple[int, int]] = {}  # each live key's last step and count, with a row or not
    for step in range(1, 9):
        stats = {key: (last, count) for key, (last, count) in stats.items() if step - last <= 2}
        whole.keep(np.isin(whole.keys, list(stats)))
        keys, gradient = draw.random.choice(pool, 25), draw.quarters((25, 5))
        assert_close(_step(job, table, keys, gradient), whole.vectors(keys), "vectors")
        stats |= {key: (step, stats.get(key, (0, 0))[1] + 1) for key in set(keys.tolist())}
        admitted = np.array([key for key, (_, count) in stats.items() if count >= 2], np.int64)
        whole.add(np.setdiff1d(admitted, whole.keys))
        trained = np.isin(keys, whole.keys)
        whole.step(keys[trained], SCALE * gradient[trained], RATE)
        assert shard.live_count() == len(whole.keys), "the rows alive"
        assert_array_equal(shard.find(pool)[0], np.isin(pool, whole.keys), "the keys found")
        waits = np.isin(pool, list(stats)) & ~np.isin(pool, whole.keys)
        assert_array_equal(shard.find(pool, waiting=True)[0], waits, "the waiting keys found")
        if step % 4:
            continue
        hashes = random_bits(whole.keys.view(np.uint64), 1).tolist()
        ranks = {k: stats[k][1] << 64 | h for k, h in zip(whole.keys.tolist(), hashes, strict=True)}
        threshold = sorted(ranks.values())[len(ranks) // 2]
        shard.evict(divmod(threshold, 2**48))
        for key, rank in ranks.items():
            last, count = stats.pop(key)
            if rank >= threshold:
                stats[key] = last, count // 2
        whole.keep(np.isin(whole.keys, list(stats)))
        job.check_rows()
        rows = job.stored(table)
        assert_equal(
            rows.stats, np.array([stats[key] for key in rows.keys.tolist()]) + np.array([1, 0])
        )


def find_and_insert_with_stats(subject: Subject, draw: Draw) -> None:
    """A shard that is given another's rows, waiting keys and clock trains on as that one does."""
    subject.core("access stats")
    for dtype in ("float32", "float16", "bfloat16"):
        table, pool = Table("t", 5, admit_after=2, expire_after=2, dtype=dtype), draw.any_keys(40)
        jobs = [Job(subject, [table], rule="lazy_adam") for _ in range(2)]
        source, target = (_shard(job, table) for job in jobs)
        for _ in range(5):
            _step(jobs[0], table, draw.random.choice(pool, 30), draw.quarters((30, 5)))
        before = scanned(source), source.turnover(), source.row_count()
        target.set_clock(int(source.clock()))
        for waiting in (False, True):
            found, rows = source.find(pool, waiting)
            assert 0 < found.sum() < len(pool) and target.insert(rows) is None
            assert_equal(target.find(pool, waiting), (found, rows), "what was inserted")
        assert_equal((scanned(source), source.turnover(), source.row_count()), before, "a find")
        for _ in range(3):
            keys, gradient = draw.random.choice(pool, 30), draw.quarters((30, 5))
            expected, vectors = (_step(job, table, keys, gradient) for job in jobs)
            assert_array_equal(vectors, expected, "the vectors of the inserted rows")
        assert_equal(by_key(scanned(target)), by_key(scanned(source)), "the rows trained on")


def snapshot_of_changes(subject: Subject, draw: Draw) -> None:
    """It has just the rows that steps have changed since a watermark, as they were when it began."""
    subject.core("deltas")
    table, pool = Table("t", 6), draw.any_keys(90)
    job = Job(subject, [table], rule="rowwise_adagrad")
    shard = _shard(job, table)
    _step(job, table, pool[:40], draw.quarters((40, 6)))
    watermark, changed = shard.watermark(), np.sort(pool[:60][np.arange(60) % 5 > 0])
    _step(job, table, changed, draw.quarters((48, 6)))
    _, expected = shard.find(changed)
    snapshot = shard.snapshot(7, since=watermark)
    _step(job, table, pool[10:20], draw.quarters((10, 6)))
    copies = joined(snapshot.pieces(only_copies=True), shard.widths)
    assert_array_equal(np.sort(copies.keys), np.intersect1d(changed, pool[10:20]), "the copies")
    rows = by_key(joined([copies, *snapshot.pieces()], shard.widths))
    assert_equal(rows, expected._replace(stats=None), "the rows that changed")


def skipped_steps(subject: Subject, draw: Draw) -> None:
    """An update at a scale of 0 that is rolled back leaves the job as if it had never been."""
    kernels = subject.core("update ahead of the verdict, and so nothing to roll back")
    admits = Table("admits", 2, admit_after=2, expire_after=2)
    tables = [Table("grows", 5), Table("fixed", 3, rows=40), admits]
    batches = [(draw.random.integers(0, 40, 25), draw.quarters((25, 5))) for _ in range(5)]

    def train(skipped: list[int], left_out: list[int]) -> list[object]:
        job = Job(subject, tables, rule="adam")
        for number, (keys, gradient) in enumerate(batches):
            if number in left_out:
                continue
            asked = job.local([Request(table, keys) for table in tables], training=True)
            _, found, _ = kernels.lookup_local(asked)
            values, scale = (gradient * np.nan, 0) if number in skipped else (gradient, SCALE)
            gradients = [subject.to_device(values[:, : t.width].copy()) for t in tables]
            job.insert_and_update(asked, found, gradients, scale)
            kernels.roll_back([(asked, found)], number in skipped)
        _shard(job, admits).evict(LOWEST_RANK)
        clocks = [int(_shard(job, table).clock()) for table in tables]
        stored = [by_key(job.stored(table)) for table in tables]
        return [stored, clocks, _shard(job, admits).counters()[:3]]

    assert_equal(train([0, 3], []), train([], [0, 3]))
