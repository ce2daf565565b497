"""The queue, the calls between pods, and the flags, without a job."""

import json

import numpy as np
import pytest

from densedemo.comm.ports import reserved_port
from densedemo.errors import DenseDemoError, UnreachableError
from densedemo.runtime.host import machine
from densedemo.runtime.launch import Launch
from densedemo.training.config import RUNNERS
from densedemo.training.parser import parse
from densedemo.training.servers.queue import Queue, Ticket
from tests.support import checkpoints


def queue_of(batches, is_there=lambda _: True, max_staleness=None):
    queue = Queue(is_there, patience=100, workers=3)
    queue.max_staleness = max_staleness
    queue.add([Ticket(batch, 0, 1, 8, {}, None) for batch in range(batches)])
    queue.set_open(True)
    return queue


def done(batch):
    return {"batch": batch, "part": 0}


def test_a_lost_workers_batch_goes_to_another_and_counts_once():
    there = {0, 1}
    queue = queue_of(3, there.__contains__)
    assert [queue.take(worker, None, False).batch for worker in (0, 1)] == [0, 1]
    there.remove(0)
    assert queue.take(1, done(1), False).batch == 0
    assert queue.take(1, done(0), False).batch == 2
    there.add(0)
    assert queue.take(0, done(0), False) is None  # it was only frozen
    results = iter(lambda: queue.collect(0), None)
    assert [(worker, result.batch) for worker, result in results] == [(1, 1), (1, 0)]


def test_a_slow_batch_holds_the_others_back_only_under_a_bound():
    for bound, expected in ((None, [1, 2, 3, 4]), (2, [1, 2])):
        queue, taken = queue_of(5, max_staleness=bound), []
        queue.take(0, None, False)
        while ticket := queue.take(1, done(taken[-1]) if taken else None, False):
            taken.append(ticket.batch)
            queue.count_applied()
        assert taken == expected


def test_calls_carry_long_arrays_and_errors_and_outlive_tensorflows_caches(cluster):
    import tensorflow as tf

    from densedemo.comm.cluster.rpc import Peer, Service

    def refuse():
        raise DenseDemoError("not this")

    with reserved_port() as port:
        peer = Peer(f"127.0.0.1:{port}", "the server", 30)
        with pytest.raises(
            UnreachableError, match=f"the server at 127.0.0.1:{port} does not answer"
        ):
            peer.call("echo")
        service = Service(peer.address, {"echo": lambda *given: given, "refuse": refuse})
        tf.random.set_seed(0)
        arrays = (
            np.random.default_rng(0).random((3, 500_000)),
            np.zeros((0, 2), np.int64),
            np.array([b"a", b""]),
        )
        for sent, back in zip(arrays, peer.call("echo", *arrays), strict=True):
            np.testing.assert_array_equal(back, sent)
        before = machine.rss_mb()
        for _ in range(200):
            peer.call("echo", arrays[0][0, :250_000])
        assert machine.rss_mb() - before < 150  # of the 400 MB that went each way
        with pytest.raises(DenseDemoError, match="not this"):
            peer.call("refuse")
        with pytest.raises(DenseDemoError, match="cannot listen on"):
            Service(peer.address, {})
        service.close()


@pytest.mark.parametrize(
    ("runner", "flags", "phrase"),
    [
        ("run_ps", "--protocol=star_server", "star_server is DeepRec's own"),
        ("run_ps", "--protocol=grpc++", r"grpc\+\+ is DeepRec's own"),
        ("run_ps", "--num_workers=2", "Give --num_ps"),
        ("run_ps", "--num_ps=1 --accumulation_steps=2", "do not take --accumulation_steps"),
        ("run_ps", "--num_ps=1 --tf --sync", "do not take --sync with --tf"),
        ("run_ps", "--num_ps=1 --sync --max_staleness=1", "--sync.*--max_staleness"),
        ("run_sok_mpi", "--num_ps=1", "is for run_ps"),
        (
            "run_sok_mpi",
            "--batch_size=1 --global_batch_size=2",
            "--batch_size.*--global_batch_size",
        ),
        ("run_tf", "--bf16 --precision=fp16", "--bf16 contradicts"),
    ],
)
def test_flags_that_cannot_work_are_refused_by_name(runner, flags, phrase):
    with pytest.raises(DenseDemoError, match=phrase):
        parse(RUNNERS[runner], flags.split())


@pytest.mark.parametrize(
    ("cluster", "phrase"),
    [
        ({"ps": ["a:1"], "worker": ["b:1"]}, "needs one chief"),
        ({"ps": ["a:1"], "chief": ["b:1"]}, "at least one worker"),
        ({"ps": ["a:1"], "chief": ["b:1"], "worker": ["a:1"]}, "two tasks have one address"),
    ],
)
def test_clusters_that_cannot_work_are_refused(monkeypatch, cluster, phrase):
    monkeypatch.setenv(
        "TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "ps", "index": 0}})
    )
    with pytest.raises(DenseDemoError, match=phrase):
        Launch.detect()


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "adam"])
def test_a_deeprec_command_line_saves_resumes_and_matches_the_stock_ops(trained, optimizer):
    flags = [
        "--batch_size=16",
        "--no_eval",
        "--eval_fraction=0.1",
        "--protocol=grpc",
        "--save_steps=4",
    ]
    flags += [
        "--input_layer_partitioner=8",
        "--dense_layer_partitioner=16",
        "--dense_units=8",
        "--num_dense_layers=1",
    ]
    flags += [f"--optimizer={optimizer}", "--learning_rate=0.05"]
    trained(*flags, "--steps=9", "--output_dir=ours", runner="run_ps")
    trained(*flags, "--steps=5", "--output_dir=stock", "--tf", runner="run_ps")
    record = trained(*flags, "--steps=9", "--output_dir=stock", "--tf", runner="run_ps")
    assert (record["engine"], record["first_step"], record["metrics"]) == ("plain", 5, {})
    assert record["config"]["global_batch_size"] == 16
    checkpoints.assert_close(
        *(checkpoints.newest(f"{name}/checkpoints") for name in ("stock", "ours"))
    )
