"""Cases that hold a `PackedRequest` to the list of requests that it stands for."""

import numpy as np
from numpy.testing import assert_array_equal

from densedemo.arrays import Tensor
from densedemo.kernels.conformance import reference
from densedemo.kernels.conformance.inputs import Draw, Table
from densedemo.kernels.conformance.job import Job, alone
from densedemo.kernels.conformance.subject import Subject, assert_close
from densedemo.kernels.interface import LocalRequests, ReceivedKeys
from densedemo.kernels.requests import PackedRequest, Request, tables_in


def as_a_list(subject: Subject, draw: Draw) -> None:
    """One table stands twice, and rows start at odd places of the output."""
    growing, fixed = Table("growing", 16), Table("fixed", 5, rows=20)
    for samples, combiner in ((7, "sum"), (0, "sum"), (6, "mean"), (3, "sqrtn")):
        check_packed(subject, draw, [growing, fixed, growing], [1, 3, 2], samples, combiner)


def check_packed(
    subject: Subject, draw: Draw, tables: list[Table], sizes: list[int], samples: int, combiner: str
) -> None:
    kernels = subject.core("packed requests; the layer takes the features apart for them")
    keys = [
        draw.random.integers(0, table.rows or 3 * samples + 1, (samples, size))
        for table, size in zip(tables, sizes, strict=True)
    ]
    listed = [
        Request(table, own.ravel(), np.arange(samples + 1) * own.shape[1], None, combiner)
        for table, own in zip(tables, keys, strict=True)
    ]
    unpacked = kernels.unpack_keys(subject.to_device(np.hstack(keys)), sizes)
    assert_array_equal(subject.to_host(unpacked).ravel(), np.concatenate([r.keys for r in listed]))
    request = PackedRequest(tables, sizes, unpacked, combiner)
    gradients = [draw.quarters((samples, table.width)) for table in tables]
    for step in (_local_step, _routed_step):
        job = Job(subject, tables_in(listed), 0, "rowwise_adagrad")
        expected = [reference.pool(r, job.whole[r.table].vectors(r.keys)) for r in listed]
        output = step(job, request, subject.to_device(np.hstack(gradients)))
        assert_close(subject.to_host(output), np.hstack(expected), "the packed output")
        for each in listed:
            whole = job.whole[each.table]
            whole.add(np.setdiff1d(each.keys, whole.keys))
        job.step_reference(listed, gradients)
        job.check_rows()


def _local_step(job: Job, request: PackedRequest, gradient: Tensor) -> Tensor:
    asked = LocalRequests([shard for (shard,) in job.shards.values()], list(job.shards), [request])
    (output,), found, _ = job.core.lookup_local(asked)
    job.insert_and_update(asked, found, [gradient])
    return output


def _routed_step(job: Job, request: PackedRequest, gradient: Tensor) -> Tensor:
    route = job.kernels.route([request], alone(job.shards))
    shards = [shard for (shard,) in job.shards.values()]
    asked = ReceivedKeys(shards, route.keys(route.counts), route.counts)
    vectors, found = job.kernels.lookup(asked)
    job.insert_and_update(asked, found, route.reduce_gradients([gradient], route.counts))
    return route.expand(vectors)[0]
