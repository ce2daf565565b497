"""The runners as a user starts them."""

import json
import os
import re
import sys

import pytest

from tests.support import data, processes
from tests.support.data import tool
from tests.support.fork_server import forked
from tests.support.processes import (
    PLAIN_START,
    ROOT,
    assert_one_clear_error,
    python,
    run,
    run_runner,
)
from tests.support.tiers import case

TINY = ["--dense_units=16", "--num_dense_layers=1"]


@pytest.fixture
def shards(here):
    tool("gen-data", "--global_batch_size=48", "--iter_num=5")
    tool("split-data")
    return here


@pytest.mark.release
def test_no_flags_at_all_learns(here):
    python(ROOT / "tools/gen_data.py", cwd=here)
    output = python("-m", "densedemo.run_sok_mirrored", cwd=here, **PLAIN_START).stdout
    lines = re.findall(r"^\[INFO\]: Iteration: (\d+), loss=(\S+)", output, re.M)
    assert [step for step, _ in lines] == ["0", "59"]
    assert float(lines[1][1]) < float(lines[0][1]) - 0.03
    assert all(line.startswith("[INFO]: ") for line in output.splitlines()), output


@pytest.mark.slow
@pytest.mark.parametrize("runner", [case("run_tf", release=True), "run_sok_horovod"])
def test_without_a_launcher_a_runner_is_one_worker(shards, runner):
    processes.launcher(runner, 1)  # skips if it is not installed
    output = python(
        "-m", f"densedemo.{runner}", *TINY, "--steps=7", "--output_dir=.", cwd=shards
    ).stdout
    record = json.loads((shards / "run.json").read_text())
    assert (record["workers"], len(record["losses"])) == (1, 7)
    assert all(line.startswith("[INFO]: ") for line in output.splitlines()), output


@pytest.mark.slow
def test_the_first_worker_alone_prints_and_writes_the_record(shards):
    flags = [
        "--data_filename=./data_",
        "--data_splited=1",
        "--eval_fraction=0.1",
        "--epochs=3",
        "--log_every=1",
    ]
    done = run_runner(
        "run_sok_mpi", 2, *TINY, *flags, "--stop_at_iter=9", "--output_dir=out", cwd=shards
    )
    lines, record = done.stdout.splitlines(), json.loads((shards / "out/run.json").read_text())
    assert all(line.startswith("[INFO]: ") for line in lines), done.stdout
    assert "sharded engine with native kernels on 2 CPU workers" in lines[0]
    assert "24 samples that fill no batch" in done.stdout
    expected = [
        f"[INFO]: Iteration: {i}, loss={loss:.6f}" for i, loss in enumerate(record["losses"])
    ]
    assert [line.partition(" (")[0] for line in lines if "Iteration" in line] == expected
    assert (len(expected), record["workers"], record["engine"]) == (9, 2, "sharded")
    assert (record["config"]["optimizer"], record["config"]["slot_num"]) == ("lazy_rmsprop", 10)
    assert 0 < record["step_ms"]["p10"] <= record["step_ms"]["median"] <= record["step_ms"]["p90"]
    assert record["samples_per_second"] > 0
    assert [peak > 100 for peak in record["peak_rss_mb"]] == [True, True]
    assert set(record["metrics"]) == {"auc", "accuracy", "logloss", "ne", "calibration"}
    assert record["versions"]["tensorflow"] and record["hardware"]["cpu"]


@pytest.mark.release
def test_horovod_over_gloo(shards):
    command = [*processes.launcher("run_sok_horovod", 2), "--gloo", sys.executable, "-m"]
    output = run(
        [*command, "densedemo.run_sok_horovod", *TINY, "--data_filename_prefix=data_"]
    ).stdout
    assert "on 2 CPU workers (Horovod" in output
    assert "Iteration: 4," in output


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["run_sok_mpi", case("run_sok_horovod", release=True)])
def test_one_workers_bad_shard_ends_the_whole_job(shards, runner):
    if runner == "run_sok_mpi":
        data.flip_bit("data_1.file", 5000)
    else:
        os.remove("data_1.file")
    flags = [*TINY, "--data_filename_prefix=data_", "--final_weights=w.npz", "--output_dir=."]
    before = set(shards.iterdir())
    assert_one_clear_error(
        run_runner(runner, 2, *flags, check=False, timeout=120, **forked()), "data_1.file is"
    )
    assert set(shards.iterdir()) - {shards / "run.toml"} == before


@pytest.mark.slow
def test_a_bad_flag_is_reported_once(shards):
    done = run_runner("run_sok_mpi", 2, "--learning_rate=-1", check=False, timeout=60)
    assert_one_clear_error(done, "--learning_rate", "above 0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runner", "package", "cure"),
    [("run_sok_mpi", "mpi4py", "make setup"), ("run_sok_horovod", "horovod", "install-horovod")],
)
def test_a_missing_package_names_the_cure(shards, runner, package, cure):
    (shards / f"{package}.py").write_text(f"raise ModuleNotFoundError('No module named {package}')")
    start = processes.launcher("run_sok_mpi", 1)
    done = run(
        [*start, sys.executable, "-m", f"densedemo.{runner}"], check=False, timeout=120, **forked()
    )
    assert_one_clear_error(done, cure)
