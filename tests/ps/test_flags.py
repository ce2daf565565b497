"""The flags for parameter servers, without a job."""

import pytest

from densedemo.errors import DenseDemoError
from densedemo.ps.flags import ServerConfig
from densedemo.runner.config import RUNNERS
from densedemo.runner.parser import parse
from tests.support import checkpoints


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
    from densedemo.ps.chief.dispatcher import DispatchOptions
    from densedemo.training.driver import DriverOptions

    config = parse(RUNNERS["run_ps"], ["--num_ps=1", *flags.split()])
    assert config.group(ServerConfig).is_synchronous is is_synchronous
    assert DispatchOptions.of(DriverOptions(**arguments)).sync is is_synchronous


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


def test_the_partitioner_gives_small_tables_few_servers_and_evens_out_the_load(cluster):
    from densedemo.embedding.placement.registry import Placements
    from densedemo.embedding.table import Table
    from densedemo.ps.pod_programs import partition_tables

    sizes = {"small": 1, "middle": 25, "large": 40, "growing": None}
    tables, placements = [Table(name, 1, rows=rows) for name, rows in sizes.items()], Placements(3)
    partition_tables(placements, tables, slice_bytes=40)
    assert [list(placements[table].owners) for table in tables] == [
        [2],
        [0, 1],
        [0, 1, 2],
        [0, 1, 2],
    ]
