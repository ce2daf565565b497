"""The queue, the roles and the flags, without a job."""

import json

import pytest

from densedemo.errors import DenseDemoError
from densedemo.ps.idleness import Idleness
from densedemo.ps.queue import Queue, Ticket
from densedemo.runner.config import RUNNERS
from densedemo.runner.parser import parse
from densedemo.runtime.launch import Launch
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


def test_a_held_batch_is_the_only_one_out_until_it_is_counted():
    queue = queue_of(0)
    queue.add([Ticket(batch, 0, 1, 8, {}, None, is_held=batch == 1) for batch in range(4)])
    assert queue.take(0, None, False).batch == 0
    assert queue.take(0, done(0), False) is None
    queue.count_applied()
    assert queue.take(0, None, False).batch == 1
    assert queue.take(0, done(1), False) is None
    queue.count_applied()
    assert [queue.take(worker, None, False).batch for worker in (0, 1)] == [2, 3]


@pytest.mark.parametrize(("slowest", "share"), [(1.5, None), (5, "53%")])
def test_waiting_for_a_slow_worker_names_async_once(capsys, slowest, share):
    idleness = Idleness()
    idleness.note_step([(0, 1000), (1, 1), (2, 1)])  # which traces the graph
    for _ in range(300):
        idleness.note_step([(0, 1), (1, 1), (2, slowest)])
    said = "".join(capsys.readouterr())
    assert said.count("--async") == said.count(f"spent {share} of their time") == bool(share)


@pytest.mark.parametrize(
    ("flags", "arguments", "is_synchronous"),
    [
        ("", {}, True),
        ("--sync", {"sync": True}, True),
        ("--tf", {}, True),
        ("--async", {"sync": False}, False),
        ("--max_staleness=0", {"max_staleness": 0}, False),
        ("--async --max_staleness=2", {"sync": False, "max_staleness": 2}, False),
    ],
)
def test_training_is_synchronous_unless_told_otherwise(cluster, flags, arguments, is_synchronous):
    from densedemo.ps.dispatch import Options

    config = parse(RUNNERS["run_ps"], ["--num_ps=1", *flags.split()])
    assert config.servers.is_synchronous is Options(**arguments).sync is is_synchronous


@pytest.mark.parametrize(
    ("runner", "flags", "phrase"),
    [
        ("run_ps", "--protocol=star_server", "star_server is DeepRec's own"),
        ("run_ps", "--protocol=grpc++", r"grpc\+\+ is DeepRec's own"),
        ("run_ps", "--num_workers=2", "Give --num_ps"),
        ("run_ps", "--num_ps=1 --accumulation_steps=2", "do not take --accumulation_steps"),
        ("run_ps", "--num_ps=1 --tf --max_staleness=1", "do not take --max_staleness with --tf"),
        ("run_ps", "--num_ps=1 --sync --async", "--sync and --async"),
        ("run_sok_mpi", "--async", "--async is for run_ps"),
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
        ({"ps": ["a:1"], "worker": ["b:1"]}, "first worker is one, so list two or more"),
        ({"ps": ["a:1"], "chief": ["b:1", "c:1"], "worker": ["d:1"]}, "needs one chief"),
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


def test_without_a_chief_the_first_worker_is_one(monkeypatch):
    def pod(role, index):
        cluster = {"ps": ["a:1"], "worker": ["b:1", "c:1", "d:1"], "chief": []}
        task = {"type": role, "index": index}
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))
        return Launch.detect().pod

    pods = [pod("ps", 0), *(pod("worker", index) for index in range(3))]
    assert [f"{each} at {each.address}" for each in pods] == [
        "server 0 at a:1",
        "the chief at b:1",
        "worker 0 at c:1",
        "worker 1 at d:1",
    ]
    assert all(each.addresses == pod("evaluator", 0).addresses for each in pods)
    for role, index in (("worker", 3), ("worker", -1), ("chief", 0)):
        with pytest.raises(DenseDemoError, match=f"has no {role} {index}"):
            pod(role, index)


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
