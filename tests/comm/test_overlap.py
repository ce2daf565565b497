"""What a step waits for, and what it sends as the job grows. Results are in support/overlap_checks.py."""

import numpy as np
import pytest
import tensorflow as tf

import densedemo
from densedemo.comm.base import Communicator
from densedemo.embedding.lookup.exchange import KeyExchange
from densedemo.kernels.placement import RowWise
from densedemo.kernels.requests import Request
from densedemo.kernels.routing import Routing
from tests.support import inputs
from tests.support.inputs import EXACT
from tests.support.jobs import HOROVOD, MPI, MPI_OVER_TENSORFLOW
from tests.support.tiers import case, on_native_kernels

FLAGS = [*inputs.flags_for("growing", "adagrad", 0.3), EXACT]


@pytest.mark.parametrize(
    ("job", "plain"),
    [
        case(
            c.job("path", *FLAGS, traces=True),
            c.job("plain-path", *FLAGS, "--no_overlap", traces=True),
            release=c == HOROVOD,
        )
        for c in (MPI_OVER_TENSORFLOW, HOROVOD)
    ],
)
def test_two_collectives_stay_on_the_critical_path(launched, job, plain):
    assert [launched.record(each)["critical_path"] for each in (job, plain)] == [2, 5]


@pytest.mark.parametrize(
    ("job", "plain"),
    [
        case(
            c.job("overlapped", *FLAGS),
            c.job("plain", *FLAGS, "--no_overlap"),
            release=c != HOROVOD,
        )
        for c in (MPI, MPI_OVER_TENSORFLOW, HOROVOD)
    ],
)
def test_overlap_changes_no_bit(launched, job, plain):
    assert launched.record(job)["losses"] == launched.record(plain)["losses"]


@on_native_kernels
def test_headers_grow_no_faster_than_the_workers(engine):
    tables = [densedemo.Table(f"t{i}", 4) for i in range(26)]
    requests = [Request(table, tf.range(50, dtype=tf.int64)) for table in tables]

    def words(workers):
        route = engine.dense_kernels.route(
            requests, routing := Routing(dict.fromkeys(tables, RowWise(workers)))
        )
        comm = Communicator(engine.comm.devices, 0, workers)
        return np.size(KeyExchange(comm, requests, routing, 0).write_headers(route))

    assert words(1024) == 512 * words(2) == 1024 * (4 * len(tables) + 3)
