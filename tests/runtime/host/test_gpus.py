"""What the driver says of GPUs, and what follows from it."""

import json

import pytest

from densedemo.runtime.host import affinity, nvml
from densedemo.runtime.launch import Launch
from tests.runtime.host.fake_nvml import fake_driver
from tests.support import processes

ASK = """
import json
from densedemo.runtime.host import nvml
print(json.dumps([nvml.gpus(), nvml.driver_version(), nvml.least_memory_bytes() / 2**30]))
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return fake_driver(tmp_path_factory.mktemp("driver"))


def test_a_forbidden_gpu_is_left_out_and_one_with_a_fact_missing_is_not(driver):
    gpus = [["GPU-0", "00000000:0A:00.0", [8, 0]], ["GPU-2", None, [8, 6]]]
    assert json.loads(processes.python("-c", ASK, **driver).stdout) == [gpus, "580.1", 24]


def test_without_a_loaded_driver_there_are_no_gpus(driver):
    assert json.loads(processes.python("-c", ASK, NO_DRIVER="1", **driver).stdout) == [[], "", 0]


def test_a_worker_goes_to_its_gpus_node(here, monkeypatch):
    for address, node in {"0000:0a:00.0": 1, "0000:bd:00.0": 0}.items():
        (here / "bus/pci/devices" / address).mkdir(parents=True)
        (here / "bus/pci/devices" / address / "numa_node").write_text(f"{node}\n")
    gpus = [("GPU-a", "00000000:0A:00.0"), ("GPU-b", "00000000:BD:00.0"), (None, None)]
    monkeypatch.setattr(nvml, "gpus", lambda: [nvml.Gpu(*gpu, (9, 0)) for gpu in gpus])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b,0")
    assert affinity.read_gpu_nodes(here) == [0, 1]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    gpu_nodes = affinity.read_gpu_nodes(here)
    assert gpu_nodes == [1, 0, -1]
    nodes, cores = {0: [0, 4, 1, 5], 1: [2, 6, 3, 7]}, frozenset(range(8))
    launches = [Launch("openmpi", rank, 2, rank, 2) for rank in range(2)]
    shares = [affinity.choose_cores(x, cores, cores, nodes, gpu_nodes) for x in launches]
    assert shares == [nodes[1], nodes[0]]


@pytest.mark.slow
def test_an_unusable_gpu_and_a_missing_compiler_are_announced(here, driver):
    tiny = ["--use_synthetic_data", "--dense_units=8", "--num_dense_layers=1", "--steps=1"]
    env = {"CUDA_VISIBLE_DEVICES": "99", "CXX": "no-such-compiler", "DENSEDEMO_CACHE": "cache"}
    output = processes.run_runner("run_sok_mirrored", 1, *tiny, **env, **driver).stdout
    assert output.count("GPU that TensorFlow cannot use") == 1
    assert output.count("no C++ compiler") == 1
    assert "with portable kernels" in output
