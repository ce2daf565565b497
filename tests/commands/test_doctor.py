"""`densedemo doctor` on one host."""

import re
import sys
from pathlib import Path

import pytest

from densedemo.install import doctor
from densedemo.runtime import ptx
from densedemo.runtime.host import cuda_toolkits
from tests.support.cuda import pretend_gpus
from tests.support.processes import ROOT, launcher, python


def test_doctor_names_the_cures_for_a_gpu_too_old_and_one_too_new(cluster, here, monkeypatch):
    cuda_13 = cuda_toolkits.Toolkit(here, (13, 0, 88), (75, 80, 90, 120))
    monkeypatch.setattr(doctor.compilers, "toolkits", lambda: [cuda_13])
    monkeypatch.setattr(cuda_toolkits, "driver_version", lambda: (13, 0))
    monkeypatch.setattr(ptx, "tensorflows_capabilities", lambda: [50, 90])
    pretend_gpus(monkeypatch, 52)
    nvcc = doctor._nvcc(1)
    assert not nvcc.works and "no code for sm_52); run `densedemo install-nvcc`" in nvcc.text
    kernels = doctor._cuda_kernels(1, nvcc)
    assert kernels.stops_gpu_jobs and "see nvcc above" in kernels.text
    assert not doctor._tensorflow_binaries(1)
    pretend_gpus(monkeypatch, 120)
    assert doctor._nvcc(1).works
    assert "CUDA_CACHE_PATH" in doctor._tensorflow_binaries(1)["TF binaries"].cure


@pytest.mark.slow
def test_doctor_names_each_lack_with_its_cure(here):
    launcher("run_sok_horovod", 2)
    for module, error in {
        "horovod": "undefined symbol: abc",
        "mpi4py": "cannot load MPI library",
    }.items():
        Path(f"{module}.py").write_text(f"raise ImportError({error!r})")
    lacking = python(
        "-m", "densedemo", "doctor", PATH=str(Path(sys.executable).parent), CXX=""
    ).stdout
    for pattern in [
        r"ok  TensorFlow +2\.\d+",
        r"--  compiler +no C\+\+ compiler.*\n +mend: sudo apt-get install g\+\+",
        r"--  MPI .*\n +mend: sudo apt-get install openmpi-bin",
        r"--  Horovod +ImportError: undefined symbol: abc\n +mend: densedemo install-horovod",
        r"--  CuPy +not installed\n +mend: pip install cupy",
        r"--  SOK +not installed\n +mend: ",
        r"run_sok_mirrored +yes\n +run_sok_mpi +as one worker",
        r"run_sok_horovod +no",
    ]:
        assert re.search(pattern, lacking), lacking


@pytest.mark.release
def test_doctor_finds_every_runner_after_a_whole_set_up():
    launcher("run_sok_horovod", 2)
    whole = python("-m", "densedemo", "doctor", cwd=ROOT).stdout
    assert re.search(r"ok  Horovod +0\.28\.1, with mpi, gloo", whole), whole
    assert len(re.findall(r"run_\w+ +yes", whole)) == 4
