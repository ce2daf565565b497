"""`densedemo plan` against the memory that real jobs take."""

import json

import pytest

from tests.support.data import tool
from tests.support.processes import PLAIN_START, python, run_runner

CASES = {
    "fixed tables": (
        ["--table_sizes=300000", "--slot_num=8", "--global_batch_size=512", "--iter_num=4"],
        ["--model=dlrm", "--embedding_vec_size=128", "--optimizer=lazy_adam"],
    ),
    "a growing table": (
        [
            "--vocabulary_size=1000000000",
            "--slot_num=20",
            "--global_batch_size=1000",
            "--iter_num=60",
        ],
        [
            "--max_vocabulary_size_per_gpu=9000000",
            "--embedding_vec_size=96",
            "--dense_units=4",
            "--num_dense_layers=1",
        ],
    ),
    "activations": (
        ["--slot_num=100", "--nnz_per_slot=10", "--global_batch_size=32768", "--iter_num=3"],
        ["--embedding_vec_size=8", "--dense_units=32"],
    ),
}


CASES["a growing table that is copied to grow"] = (
    ["--vocabulary_size=1000000000", "--slot_num=20", "--global_batch_size=1000", "--iter_num=20"],
    [*CASES["a growing table"][1], "--kernels=portable"],
)


@pytest.fixture
def planned(cluster, capsys):
    def run(*flags):
        capsys.readouterr()
        assert tool("plan", "--json", *flags) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.release
@pytest.mark.parametrize("name", CASES)
def test_the_plan_is_within_a_quarter_of_measured_memory(here, name):
    data_flags, flags = CASES[name]
    tool("gen-data", *data_flags)
    plan = python("-m", "densedemo", "plan", "--json", "--workers=2", *flags).stdout
    memory = json.loads(plan)["memory_bytes"]
    run_runner("run_sok_mpi", 2, *flags, "--output_dir=.", **PLAIN_START)
    assert memory["total"] > 2 * memory["runtime"]  # so that the constant alone cannot pass
    for peak in json.loads((here / "run.json").read_text())["peak_rss_mb"]:
        assert memory["total"] / 2**20 == pytest.approx(peak, rel=0.25)


@pytest.mark.release
@pytest.mark.parametrize(
    "options", ["", "--table_dtype=bf16", "--admit_after=2 --table_capacity=4000000"]
)
def test_the_plan_of_ten_million_keys_is_within_a_tenth(here, options):
    shape = ["--slot_num=100", "--nnz_per_slot=1", "--global_batch_size=256", "--iter_num=400"]
    tool("gen-data", *shape, "--vocabulary_size=2000000000")
    flags = [
        "--max_vocabulary_size_per_gpu=20000000",
        "--embedding_vec_size=16",
        "--num_dense_layers=0",
    ]
    flags += ["--optimizer=rowwise_adagrad", *options.split()]
    plan = python("-m", "densedemo", "plan", "--json", "--workers=1", *flags).stdout
    run_runner("run_sok_mirrored", 1, *flags, "--output_dir=.", **PLAIN_START)
    (peak,) = json.loads((here / "run.json").read_text())["peak_rss_mb"]
    assert json.loads(plan)["memory_bytes"]["total"] / 2**20 == pytest.approx(peak, rel=0.1)


def test_a_plan_allocates_nothing_and_counts_traffic(here, planned):
    tool(
        "gen-data",
        "--slot_num=1",
        "--vocabulary_size=10",
        "--global_batch_size=4000",
        "--iter_num=1",
    )
    rows, flags = 2**40, ["--workers=4", "--num_dense_layers=0", "--optimizer=rowwise_adagrad"]
    plan = planned(*flags, f"--vocabulary_size={rows}")
    dense = 4 * (2 * 4 + 1)
    assert plan["memory_bytes"]["rows"] == rows // 4 * 16
    assert plan["memory_bytes"]["optimizer_state"] == rows // 4 * 4 + dense
    assert plan["one_host_bytes"] > plan["host_limit_bytes"]
    # Each worker has all 10 keys, and three quarters of them belong to others.
    expected = {
        "keys": 60,
        "vectors": 120,
        "embedding_gradients": 120,
        "dense_gradients": 1.5 * dense,
    }
    assert plan["sent_bytes"] == expected | {"total": sum(expected.values())}


def test_a_plan_for_gpus_says_what_lies_on_them(here, planned, refused):
    tool("gen-data", "--vocabulary_size=1000000000", "--iter_num=4")
    flags = ["--workers=2", "--device=gpu", "--max_vocabulary_size_per_gpu=9000000"]
    on_gpu, on_host = planned(*flags), planned(*flags, "--table_device=cpu")
    assert (on_gpu["kernels"], on_host["kernels"]) == ("cuda", "native")
    memory = on_gpu["memory_bytes"]
    assert on_gpu["gpu_bytes"] == memory["total"] - memory["runtime"]
    assert on_gpu["one_host_bytes"] == 2 * memory["runtime"] < on_host["one_host_bytes"]
    assert memory["rows"] > on_host["memory_bytes"]["rows"]  # it reserves for a step's keys
    for unsuited in (["--kernels=native"], ["--kernels=cuda", "--table_device=cpu"]):
        message = refused("plan", *flags, *unsuited)
        assert "do not suit this job" in message and "--table_device cpu" in message


def test_plan_sizes_a_tf32_job_without_a_gpu(planned):
    flags = ["--dense_units=8", "--num_dense_layers=1", "--use_synthetic_data", "--steps=3"]
    assert planned(*flags, "--precision=tf32") == planned(*flags)
