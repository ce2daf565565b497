"""Holds tables behind tiny caches to the same tables without one, bit for bit, over random calls."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import cast

import numpy as np
from numpy.testing import assert_equal

from densedemo.arrays import Array, Nest
from densedemo.kernels.caches import CacheSpec, CacheTraffic
from densedemo.kernels.conformance.inputs import KINDS, Draw, Table
from densedemo.kernels.conformance.job import Job, by_key, joined, scanned
from densedemo.kernels.conformance.subject import Subject
from densedemo.kernels.core_shard import CoreShard
from densedemo.kernels.interface import LocalRequests, LookupGradients
from densedemo.kernels.shard import ShardRows

_KEYS, _BATCH, _CALLS = 150, 25, 60
# The wide rows fill many of a file's segments, so that those are cleaned and used again.
_TABLES = (
    Table("fixed", 700, rows=_KEYS, dtype="bfloat16", optimizer="adagrad"),
    Table("growing", 401, optimizer="lazy_adam"),
    Table("narrow", 3, dtype="float16", optimizer="rowwise_adagrad"),
    Table("bounded", 300, admit_after=2, expire_after=6, optimizer="ftrl"),
)
_LARGEST_BATCH = 2 * _BATCH * sum(12 * table.width + 32 for table in _TABLES[:2])  # in bytes


class _Player:
    """Makes random calls, which the seed alone decides, and yields all that they return."""

    def __init__(self, subject: Subject, tables: tuple[Table, ...], seed: int) -> None:
        self._job, self._draw = Job(subject, tables), Draw(seed)
        self._kernels, self._host = subject.core("caches"), subject.to_host
        self.shards = {t: cast(CoreShard, shards[0]) for t, shards in self._job.shards.items()}
        self._upcoming = self._requests()

    def play(self) -> Iterator[Nest]:
        steps = [self._step] * 8
        edits = [self._evaluate, self._move_rows, self._erase, self._evict, self._save, self._reset]
        for _ in range(_CALLS):
            yield from self._draw.random.choice(np.array(steps + edits))()
        for shard in self.shards.values():
            yield scanned(shard), int(shard.clock())

    def _keys(self) -> Array:
        return self._draw.random.integers(_KEYS, size=_BATCH)

    def _any(self) -> tuple[Table, CoreShard]:
        return list(self.shards.items())[self._draw.random.integers(len(self.shards))]

    def _requests(self) -> LocalRequests:
        """Returns a lookup of all tables in any order, with sizes that make them trade slots."""
        draw, requests = self._draw, []
        for table in draw.random.permutation(np.array(list(self.shards))):
            count, kind = draw.random.integers(_BATCH), KINDS[draw.random.integers(len(KINDS))]
            requests.append(draw.request(table, np.arange(_KEYS), int(count), kind))
        return self._job.local(requests, training=True)

    def _step(self) -> Iterator[Nest]:
        """Has one or two lookups, and reads ahead for a batch that may come. It may be skipped."""
        kernels, random = self._kernels, self._draw.random
        lookups = [self._upcoming, *[self._requests() for _ in range(random.integers(2))]]
        results = list(map(kernels.lookup_local, lookups))
        self._upcoming = self._requests()
        kernels.prefetch(self._upcoming if random.random() < 0.8 else self._requests())
        updates, founds = [], []
        for asked, (outputs, first_found, _) in zip(lookups, results, strict=True):
            yield list(map(self._host, outputs))
            found = kernels.lookup_local(asked)[1] if random.random() < 0.1 else first_found
            gradients = [self._job.subject.to_device(self._draw.normal(o.shape)) for o in outputs]
            updates.append(
                LookupGradients(asked, kernels.insert_missing(asked, found)[0], gradients)
            )
            founds.append((asked, found))
        is_skipped = random.random() < 0.15
        self._job.update(updates, 0 if is_skipped else 0.01)
        if is_skipped:
            kernels.roll_back(founds, True)

    def _evaluate(self) -> Iterator[Nest]:
        outputs, _, _ = self._kernels.lookup_local(replace(self._requests(), training=False))
        yield list(map(self._host, outputs))

    def _move_rows(self) -> Iterator[Nest]:
        """Stores some rows under other keys, with or without their state."""
        _, shard = self._any()
        _, rows = shard.find(self._keys())
        yield rows
        keys = self._draw.random.permutation(_KEYS)[: len(rows.keys)]
        shard.insert(ShardRows(keys, rows.matrices[: self._draw.random.choice([1, 3])]))

    def _erase(self) -> Iterator[Nest]:
        table, shard = self._any()
        if not table.rows:
            shard.erase(self._keys())
        yield shard.row_count()

    def _evict(self) -> Iterator[Nest]:
        for table, shard in self.shards.items():
            if table.has_lifetimes:
                shard.evict((max(int(shard.clock()) - 2, 0) << 16, 0))
                yield shard.turnover()

    def _save(self) -> Iterator[Nest]:
        """Reads all rows, or those that two steps have changed, while further steps go on."""
        _, shard = self._any()
        since = shard.watermark() if self._draw.random.integers(2) else None
        yield from self._step()
        snapshot, pieces = shard.snapshot(20, since=since), list[ShardRows]()
        for _ in range(2):
            pieces += islice(snapshot.pieces(), 1)
            yield from self._step()
        yield by_key(joined([*pieces, *snapshot.pieces()], shard.widths))
        snapshot.close()

    def _reset(self) -> Iterator[Nest]:
        _, shard = self._any()
        kind = self._draw.random.integers(4)
        if kind == 0:
            shard.clear()
        elif kind == 1:
            table = replace(shard.spec.table, seed=int(self._draw.random.integers(2**32)))
            shard.reseed(replace(shard.spec, table=table))
        else:
            shard.reset_state(shard.widths[1:], 0.5)
        yield scanned(shard)


def _compare(subject: Subject, draw: Draw, folder: str) -> None:
    """Tries the smallest cache, one that the tables compete for, and one that holds all rows."""
    seed = int(draw.random.integers(2**32))
    # Without the last table, a GPU's update relies on what the host remembers of its lookups.
    for tables in (_TABLES, _TABLES[:-1]):
        expected = list(_Player(subject, tables, seed).play())
        for size in (0, _LARGEST_BATCH, 2**30):
            cache = CacheSpec(int(draw.random.integers(2**62)), size, size // 2, folder)
            player = _Player(replace(subject, cache=cache), tables, seed)
            for number, pair in enumerate(zip(player.play(), expected, strict=True)):
                assert_equal(*pair, err_msg=f"result {number}, with a cache of {size} bytes")
            counts = np.sum([shard.take_traffic() for shard in player.shards.values()], axis=0)
            traffic = CacheTraffic(*counts)
            assert size > _LARGEST_BATCH or (traffic.fetched_bytes and traffic.written_back_bytes)
            assert bool(traffic.disk_written_bytes) == bool(folder) or size > _LARGEST_BATCH


def caches_change_no_bit(subject: Subject, draw: Draw) -> None:
    if subject.core("caches").on_gpu:
        _compare(subject, draw, "")
    with tempfile.TemporaryDirectory() as folder:
        _compare(subject, draw, folder)
