"""Cores, allocators and oneDNN."""

import ctypes.util
import json
import os
import sys

import pytest
import yaml

from densedemo.runtime.host import affinity, onednn
from densedemo.runtime.launch import Launch
from tests.support import processes
from tests.support.data import TINY
from tests.support.processes import run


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


def test_slurms_default_of_one_cpu_is_reported_and_a_stated_count_is_not(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr("densedemo.runtime.host.machine.allowed_cores", lambda: frozenset([0]))
    launch = Launch("slurm", 0, 8, 0, 8)
    warning = affinity.idle_cores_warning(launch, on_gpus=True)
    assert "8 of its 64 cores" in warning and "--cpus-per-task" in warning
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert affinity.idle_cores_warning(launch) is None


@pytest.mark.slow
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
    ("flags", "users", "warning"),
    [
        ("avx2 avx512f", None, onednn.SLOW_BFLOAT16),
        ("avx2 avx512f", "0", onednn.SLOWER_THAN_FLOAT32),
        ("avx2 avx512f avx512_bf16", None, None),
        ("avx2", None, onednn.SLOWER_THAN_FLOAT32),
    ],
)
def test_onednn_is_on_and_a_model_in_emulated_bfloat16_is_warned(
    monkeypatch, flags, users, warning
):
    environment = {"TF_ENABLE_ONEDNN_OPTS": users} if users else {}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("densedemo.runtime.host.machine.cpu_field", lambda *_: flags)
    onednn.choose()
    assert environment["TF_ENABLE_ONEDNN_OPTS"] == (users or "1")
    assert onednn.bfloat16_warning() == warning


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
