"""`--profile`, and the NVTX ranges that Nsight Systems reads."""

import csv
import json
import os
import shutil
import sqlite3
import sys

import numpy as np
import pytest

from tests.support import inputs
from tests.support.inputs import BATCH, NNZ, SLOTS, WIDTH
from tests.support.jobs import BASELINE, MPI, PAIRS
from tests.support.processes import ROOT, launcher, run
from tests.support.tiers import case

OWN_WORK = {"input_wait", "lookup", "dense_forward_backward", "embedding_update", "dense_update"}
PHASES = OWN_WORK | {"key_exchange", "vector_exchange", "all_reduce"}
TINY = ["--dense_units=8", "--num_dense_layers=1", "--use_synthetic_data", "--steps=3"]
SLOW_MODEL = ["--model=tests.support.user_models:slow_on_worker_1", "--data_filename=fixed.file"]


@pytest.mark.parametrize(
    ("job", "in_bf16"),
    [case(*(inputs.switched(c, s) for s in ("profile", "bf16")), release=c != MPI) for c in PAIRS],
)
def test_the_profile_has_every_phase_and_counts_the_traffic(launched, job, in_bf16):
    phases, profile = (launched.record(job)[part] for part in ("phases_ms", "profile"))
    assert phases.keys() == PHASES | {"other"}
    assert all(len(times) == 2 and min(times) > 0 for times in phases.values())
    own_work = np.sum([phases[phase] for phase in OWN_WORK], axis=0)
    np.testing.assert_allclose(profile["own_work_ms"], own_work)
    assert profile["slowest_worker"] == np.argmax(own_work) and profile["overhead_ms"] > 0
    # Steps after the warm-up, then workers.
    distinct = [
        [np.unique(half) for half in np.split(keys, 2)]
        for keys, _ in inputs.dataset("fixed").batches()[2:]
    ]
    sizes = np.mean([[len(keys) for keys in step] for step in distinct], axis=0)
    np.testing.assert_allclose(profile["distinct_key_share"], sizes / (BATCH / 2 * SLOTS * NNZ))
    sent, halved = profile["bytes_sent"], launched.record(in_bf16)["profile"]["bytes_sent"]
    assert min(sent["vector"]) > 0
    np.testing.assert_allclose(halved["vector"], np.divide(sent["vector"], 2))
    if job.cluster != BASELINE:
        away = np.mean(
            [[np.sum(keys % 2 != rank) for rank, keys in enumerate(step)] for step in distinct], 0
        )
        np.testing.assert_allclose(sent["key"], 8 * away)
        np.testing.assert_allclose(sent["vector"], [4 * WIDTH * away.sum()] * 2)


@pytest.mark.parametrize(
    "job", [MPI.job("slow_worker", *SLOW_MODEL, f"--global_batch_size={BATCH}", "--profile")]
)
def test_the_slowest_worker_is_the_one_that_works_and_not_the_one_that_waits(launched, job):
    """Worker 1 sleeps for 400 ms in each step."""
    profile = launched.record(job)["profile"]
    assert profile["slowest_worker"] == 1
    assert profile["own_work_ms"][0] < 400 <= profile["own_work_ms"][1]


@pytest.mark.slow
def test_nsys_reads_the_phases_of_two_pinned_ranks(here):
    nsys = os.environ.get("NSYS") or shutil.which("nsys")
    if not nsys:
        pytest.skip("nsys was not found; `make nsys` fetches it")
    command = [*launcher("run_sok_mpi", 2), sys.executable, "-m", "densedemo.run_sok_mpi"]
    run([ROOT / "launch/profile.sh", *command, *TINY, "--output_dir=.", "--dgx_a100"], NSYS=nsys)
    stats = run(
        [nsys, "stats", "--report=nvtx_sum", "--format=csv", "-q", "profile.nsys-rep"]
    ).stdout
    counts = {
        row["Range"].lstrip(":"): int(row["Instances"])
        for row in csv.DictReader(stats.strip().splitlines())
    }
    assert [counts[f"Iteration_{i}"] for i in range(3)] == [2, 2, 2]

    ranges = (
        sqlite3.connect("profile.sqlite")
        .execute(
            "select globalTid >> 24, coalesce(text, value), start, end from NVTX_EVENTS "
            "left join StringIds on textId = id where end is not null"
        )
        .fetchall()
    )
    for process, _, start, end in (r for r in ranges if r[1].startswith("Iteration")):
        assert {r[1] for r in ranges if r[0] == process and start < r[2] and r[3] < end} >= PHASES
    first, second = json.loads((here / "run.json").read_text())["hardware"]["cores_by_process"]
    assert not set(first) & set(second) or len(os.sched_getaffinity(0)) == 1
