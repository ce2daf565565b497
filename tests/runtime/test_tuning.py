"""Precision, cores, allocators and profiling."""

import csv
import ctypes.util
import json
import os
import shutil
import sqlite3
import sys
from pathlib import Path

import pytest
import yaml

from densedemo.errors import DenseDemoError
from densedemo.runtime.host import affinity, onednn
from densedemo.runtime.launch import Launch
from tests.support import checkpoints, processes
from tests.support.processes import ROOT, run

TINY = [
    "--dense_units=8",
    "--num_dense_layers=1",
    "--use_synthetic_data",
    "--steps=3",
    "--output_dir=.",
]
PHASES = {
    "input_wait",
    "key_exchange",
    "lookup",
    "vector_exchange",
    "dense_forward_backward",
    "all_reduce",
    "embedding_update",
    "dense_update",
}


@pytest.fixture
def pretend_gpus(here, monkeypatch):
    """Sets the compute capabilities that the choice of precision sees. Training stays on the CPU."""
    import tensorflow as tf

    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    yield lambda *gpus: monkeypatch.setattr(
        "densedemo.runtime.precision.gpu_capabilities", lambda: list(gpus)
    )
    tf.config.experimental.enable_tensor_float_32_execution(True)


def test_the_precision_that_is_recorded_is_what_tensorflow_is_set_to(
    train, pretend_gpus, monkeypatch
):
    import tensorflow as tf

    def outcome(*flags):
        train(*TINY, "--steps=0", *flags)
        used = json.loads(Path("run.json").read_text())["precision"]
        return used, tf.config.experimental.tensor_float_32_execution_enabled()

    assert outcome() == ("fp32", False)
    pretend_gpus((8, 0), (7, 5))
    assert outcome() == ("fp32", False)
    pretend_gpus((8, 0), (9, 0))
    assert outcome() == ("tf32", True)
    assert outcome("--precision=fp32") == ("fp32", False)
    assert outcome("--precision=tf32") == ("tf32", True)
    assert outcome("--precision=fp16") == ("fp16", True)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert outcome() == ("fp32", False)


@pytest.mark.parametrize(
    ("gpus", "override", "stated", "message"),
    [
        ([], "", "tf32", "runs on the CPU. Leave the flag out"),
        ([(7, 0)], "", "tf32", "has compute capability 7.0"),
        ([(9, 0)], "0", "tf32", "NVIDIA_TF32_OVERRIDE=0 forbids"),
        ([(9, 0)], "1", "fp32", "NVIDIA_TF32_OVERRIDE=1 .* Unset it"),
    ],
)
def test_a_precision_that_cannot_be_had_is_refused(
    train, pretend_gpus, monkeypatch, gpus, override, stated, message
):
    pretend_gpus(*gpus)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    with pytest.raises(DenseDemoError, match=message):
        train(*TINY, f"--precision={stated}")


def test_plan_sizes_a_tf32_job_without_a_gpu():
    command = ["-m", "densedemo", "plan", "--json", *TINY[:4]]
    tf32, unstated = (processes.python(*command, *f).stdout for f in (["--precision=tf32"], []))
    assert json.loads(tf32) == json.loads(unstated)


def test_resuming_lists_a_precision_only_if_another_is_used(train, pretend_gpus, capsys):
    def warnings(*flags):
        capsys.readouterr()
        train(*TINY, "--checkpoint_dir=ck", "--resume", *flags)
        return "".join(capsys.readouterr())

    pretend_gpus((9, 0))
    warnings()
    assert checkpoints.manifest_of(checkpoints.newest("ck"))["notes"]["run"]["precision"] == "tf32"
    assert "--precision" not in warnings("--precision=tf32")
    assert "--precision from tf32 to fp32" in warnings("--precision=fp32")
    pretend_gpus()
    assert "--precision from tf32 to fp32" in warnings()


@pytest.mark.parametrize(
    ("gpus", "stated", "used", "warning"),
    [
        ([], "auto", "fp32", None),
        ([], "fp32", "fp32", None),
        ([(9, 0)], "auto", "tf32", None),
        ([(9, 0)], "fp32", "fp32", "--precision=fp32 meant TF32"),
        ([], "fp16", "fp16", "--precision from fp32 to fp16"),
    ],
)
def test_a_checkpoint_from_before_tf32_resumes_as_it_ran(
    train, pretend_gpus, capsys, gpus, stated, used, warning
):
    shutil.copytree(ROOT / "tests/golden/v1", "ck")
    pretend_gpus(*gpus)
    model = ["--model=dlrm", "--bottom_mlp=2", "--top_mlp=3,1", "--global_batch_size=4"]
    files = ["--data_filename=ck/data.file", "--checkpoint_dir=ck", "--resume"]
    record = train(*model, *files, "--steps=3", f"--precision={stated}")
    output = "".join(capsys.readouterr())
    assert (record["first_step"], record["precision"]) == (3, used)
    assert warning in output if warning else "--precision" not in output


@pytest.fixture
def two_nodes(here):
    """Node 0 has cores 0 and 1, node 1 has 2 and 3; core n's second thread is n + 4."""
    files = {
        f"devices/system/node/node{n}/cpulist": f"{2 * n}-{2 * n + 1},{2 * n + 4}-{2 * n + 5}"
        for n in (0, 1)
    }
    files |= {
        f"devices/system/cpu/cpu{c}/topology/thread_siblings_list": f"{c % 4},{c % 4 + 4}"
        for c in range(8)
    }
    files |= {
        "bus/pci/devices/0000:0a:00.0/numa_node": "1",
        "bus/pci/devices/0000:bd:00.0/numa_node": "0",
    }
    for name, text in files.items():
        (here / name).parent.mkdir(parents=True, exist_ok=True)
        (here / name).write_text(f"{text}\n")
    return affinity.read_nodes(here)


def shares(nodes, ranks, bound=lambda rank: range(8), gpu_nodes=()):
    launches = [Launch("openmpi", r, ranks, r, ranks) for r in range(ranks)]
    everything = frozenset(range(8))
    return [
        affinity.choose_cores(x, frozenset(bound(x.rank)), everything, nodes, gpu_nodes)
        for x in launches
    ]


def test_workers_get_whole_cores_on_one_node(two_nodes):
    assert shares(two_nodes, 1) == [[0, 4, 1, 5]]
    assert shares(two_nodes, 3) == [[0, 4], [1, 5], [2, 6, 3, 7]]
    assert shares(two_nodes, 4) == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert all(len(cores) == 1 for cores in shares(two_nodes, 20))


def test_the_launchers_binding_is_respected(two_nodes):
    assert shares(two_nodes, 4, lambda rank: two_nodes[rank % 2]) == [
        [0, 4],
        [2, 6],
        [1, 5],
        [3, 7],
    ]
    assert shares(two_nodes, 2, lambda rank: [rank, rank + 4]) == [[0, 4], [1, 5]]


def test_a_worker_goes_to_its_gpus_node(two_nodes, here, monkeypatch):
    (here / "nvidia-smi").write_text(
        "#!/bin/sh\necho '0, GPU-a, 00000000:0A:00.0'\necho '1, GPU-b, 00000000:BD:00.0'"
    )
    (here / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(here))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b,0")
    assert affinity.read_gpu_nodes(here) == [0, 1]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert shares(two_nodes, 2, gpu_nodes=affinity.read_gpu_nodes(here)) == [
        [2, 6, 3, 7],
        [0, 4, 1, 5],
    ]


def test_slurms_default_of_one_cpu_is_reported_and_a_stated_count_is_not(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr("densedemo.runtime.host.machine.allowed_cores", lambda: frozenset([0]))
    launch = Launch("slurm", 0, 8, 0, 8)
    warning = affinity.idle_cores_warning(launch, on_gpus=True)
    assert "8 of its 64 cores" in warning and "--cpus-per-task" in warning
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert affinity.idle_cores_warning(launch) is None


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_binding_that_idles_cores_is_reported_and_flags_take_effect(here):
    processes.launcher("run_sok_mpi", 1)
    allocator = "jemalloc" if ctypes.util.find_library("jemalloc") else "system"
    command = [
        "mpiexec",
        "-n",
        1,
        "--bind-to",
        "hwthread",
        sys.executable,
        "-m",
        "densedemo.run_sok_mpi",
    ]
    assert (
        "--bind-to none"
        in run([*command, *TINY, "--intra=3", "--inter=2", f"--allocator={allocator}"]).stdout
    )
    record = json.loads((here / "run.json").read_text())
    assert (record["hardware"]["threads_per_process"], record["config"]["allocator"]) == (
        3,
        allocator,
    )
    results = {r["key"]: r for r in yaml.safe_load((here / "results.yaml").read_text())["results"]}
    assert results["throughput"]["value"] == pytest.approx(record["samples_per_second"])
    assert (results["latency"]["unit"], results["accuracy"]["value"]) == ("ms", None)


@pytest.mark.parametrize(
    ("flags", "bfloat16", "users", "chosen", "slow"),
    [
        ("avx2 avx512f", True, None, "0", False),
        ("avx2 avx512f", True, "1", "1", True),
        ("avx2 avx512f", False, None, "1", True),
        ("avx2 avx512f avx512_bf16", True, None, "1", False),
        ("avx2", True, None, "1", False),
    ],
)
def test_onednn_is_left_out_where_it_would_emulate_bfloat16(
    monkeypatch, flags, bfloat16, users, chosen, slow
):
    environment = {"TF_ENABLE_ONEDNN_OPTS": users} if users else {}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("densedemo.runtime.host.machine.cpu_field", lambda _: flags)
    onednn.choose(bfloat16)
    assert (environment["TF_ENABLE_ONEDNN_OPTS"], onednn.emulates_bfloat16()) == (chosen, slow)


def test_a_runner_avoids_emulated_bfloat16_or_warns(here, monkeypatch):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    cpu = Path("/proc/cpuinfo").read_text().split()
    job = ["run_sok_mirrored", 1, *TINY, "--precision=bf16"]
    assert "no bfloat16 instructions" not in processes.run_runner(*job).stdout
    forced = processes.run_runner(*job, TF_ENABLE_ONEDNN_OPTS="1").stdout
    assert ("no bfloat16 instructions" in forced) == ("avx512f" in cpu and "avx512_bf16" not in cpu)


@pytest.mark.parametrize("name", ["jemalloc", "tcmalloc"])
def test_an_allocator_is_really_loaded(name):
    processes.require(
        ctypes.util.find_library({"tcmalloc": "tcmalloc_minimal"}.get(name, name)), name
    )
    code = (
        f"from densedemo.runtime.host.allocator import use_allocator as use; print(use({name!r}));"
        f"print({name!r} in open('/proc/self/maps').read())"
    )
    assert processes.python("-c", code).stdout.split() == [name, "True"]
    assert processes.python(
        "-c", code.replace(f"use({name!r})", "use()"), MALLOC_ARENA_MAX="2"
    ).stdout.split() == ["system", "False"]


def test_nsys_reads_the_phases_of_two_pinned_ranks(here):
    nsys = os.environ.get("NSYS") or shutil.which("nsys")
    if not nsys:
        pytest.skip("nsys was not found; `make nsys` fetches it")
    command = [*processes.launcher("run_sok_mpi", 2), sys.executable, "-m", "densedemo.run_sok_mpi"]
    run([ROOT / "launch/profile.sh", *command, *TINY, "--dgx_a100"], NSYS=nsys)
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
