"""The Horovod installer and the choice of devices. `make setup` runs the installer's real build."""

import shutil

import pytest

from densedemo.cluster.launch import Launch
from densedemo.errors import DenseDemoError
from densedemo.install import horovod
from tests.support import processes


def test_a_source_with_another_hash_is_refused(here, refused):
    (here / "horovod.tar.gz").write_bytes(b"something else")
    assert horovod.SHA256 in refused("install-horovod", "--source=horovod.tar.gz")


def test_missing_build_tools_are_named_with_their_packages(here, refused, monkeypatch):
    monkeypatch.setenv("PATH", str(here))
    assert "apt-get install cmake make g++ openmpi-bin libopenmpi-dev" in refused("install-horovod")


def test_nccl_is_built_only_where_there_is_a_gpu_and_cuda(here, monkeypatch):
    monkeypatch.setenv("PATH", str(here))
    monkeypatch.setenv("HOROVOD_CUDA_HOME", str(here))
    monkeypatch.setenv("HOROVOD_NCCL_HOME", str(here))
    assert "HOROVOD_GPU_OPERATIONS" not in horovod.build_settings("auto")
    for tool in ("nvidia-smi", "nvcc"):
        (here / tool).write_text("#!/bin/sh\necho 'GPU 0: Made up'\n")
    (here / "nvidia-smi").chmod(0o755)
    with pytest.raises(DenseDemoError, match="the CUDA toolkit"):
        horovod.build_settings("auto")
    (here / "nvcc").chmod(0o755)
    assert horovod.build_settings("auto")["HOROVOD_GPU_OPERATIONS"] == "NCCL"
    assert "HOROVOD_GPU_OPERATIONS" not in horovod.build_settings("none")


def test_without_apt_the_exact_command_is_printed(here):
    (here / "id").symlink_to(shutil.which("id"))
    script = processes.ROOT / "tools/install_system_packages.sh"
    done = processes.run([shutil.which("bash"), script], check=False, PATH=str(here))
    assert done.returncode == 1
    assert "apt-get install openmpi-bin libopenmpi-dev g++ cmake" in done.stdout


def test_each_process_takes_the_gpu_of_its_local_rank():
    from densedemo.cluster.devices import choose_gpus

    launch = Launch("openmpi", rank=6, size=8, local_rank=2, local_size=4)
    assert choose_gpus(launch, "auto", 4, None, mirrored=False) == (2,)
    assert choose_gpus(launch, "cpu", 4, None, mirrored=False) == ()
    assert choose_gpus(Launch(), "auto", 4, None, mirrored=True) == (0, 1, 2, 3)
    assert choose_gpus(Launch(), "auto", 4, 2, mirrored=True) == (0, 1)
    for arguments in [
        (launch, "auto", 3, None, False),
        (Launch(), "auto", 1, 2, True),
        (launch, "gpu", 0, None, False),
    ]:
        with pytest.raises(DenseDemoError, match="--device cpu"):
            choose_gpus(*arguments)
