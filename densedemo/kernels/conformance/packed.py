"""The cases of `cases.py` that hold a `PackedRequest` to the list of requests that it stands for."""

from typing import Any

import numpy as np
from numpy.testing import assert_array_equal

from densedemo.embedding.request import PackedRequest, Request, tables_in
from densedemo.embedding.table import Table
from densedemo.kernels.conformance import reference
from densedemo.kernels.conformance.inputs import Draw
from densedemo.kernels.conformance.job import RATE, SCALE, Job, Subject, alone, assert_close
from densedemo.kernels.interface import Local, Received


def as_a_list(subject: Subject, draw: Draw) -> None:
    """With a table that stands twice, and rows that start at odd places of the output."""
    growing, fixed = Table("growing", 16), Table("fixed", 5, rows=20)
    for samples, combiner in ((7, "sum"), (0, "sum"), (6, "mean"), (3, "sqrtn")):
        _check(subject, draw, [growing, fixed, growing], [1, 3, 2], samples, combiner)


def many_samples_packed(subject: Subject, draw: Draw) -> None:
    """Enough for the CPU's threads and tiles."""
    tables = [Table(f"t{i}", 32, rows=3000 if i % 2 else None) for i in range(5)]
    _check(subject, draw, tables, [1, 1, 7, 1, 2], 5000, "sum")


def _check(
    subject: Subject, draw: Draw, tables: list[Table], sizes: list[int], samples: int, combiner: str
) -> None:
    if not subject.kernels.packs:  # the layer then takes the features apart
        return
    keys = [
        draw.random.integers(0, t.rows or 3 * samples + 1, (samples, n))
        for t, n in zip(tables, sizes, strict=True)
    ]
    listed = [
        Request(table, own.ravel(), np.arange(samples + 1) * own.shape[1], None, combiner)
        for table, own in zip(tables, keys, strict=True)
    ]
    unpacked = subject.kernels.unpack_keys(subject.to_device(np.hstack(keys)), sizes)
    assert_array_equal(subject.to_host(unpacked).ravel(), np.concatenate([r.keys for r in listed]))
    request = PackedRequest(tables, sizes, unpacked, combiner)
    slopes = [draw.quarters((samples, table.width)) for table in tables]
    for step in (_local_step, _routed_step):
        job = Job(subject, tables_in(listed), 0, "rowwise_adagrad")
        expected = [reference.pool(r, job.whole[r.table].vectors(r.keys)) for r in listed]
        output, lookup = step(job, request, subject.to_device(np.hstack(slopes)))
        assert_close(subject.to_host(output), np.hstack(expected), "the packed output")
        job.update([lookup])
        for table, whole in job.whole.items():
            own = [(r, g) for r, g in zip(listed, slopes, strict=True) if r.table is table]
            asked = np.concatenate([r.keys for r, _ in own])
            whole.add(np.setdiff1d(asked, whole.keys))
            whole.step(
                asked, SCALE * np.concatenate([reference.unpool(*pair) for pair in own]), RATE
            )
        job.check_rows()


def _local_step(job: Job, request: PackedRequest, gradient: Any) -> tuple[Any, Any]:
    """The output, and what `update` takes."""
    asked = Local([shard for (shard,) in job.shards.values()], list(job.shards), [request])
    (output,), found, _ = job.kernels.serve_locally(asked)
    return output, (asked, job.kernels.claim(asked, found)[0], [gradient])


def _routed_step(job: Job, request: PackedRequest, gradient: Any) -> tuple[Any, Any]:
    route = job.kernels.route([request], alone(list(job.shards)))
    shards = [shard for (shard,) in job.shards.values()]
    asked = Received(shards, route.keys(route.counts), route.counts)
    vectors, found = job.kernels.serve(asked)
    sums = route.collapse([gradient], route.counts)
    return route.expand(vectors)[0], (asked, job.kernels.claim(asked, found)[0], sums)
