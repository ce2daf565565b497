"""`densedemo doctor` on one host."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT, launcher, python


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
    whole = python("-m", "densedemo", "doctor", cwd=ROOT).stdout
    assert re.search(r"ok  Horovod +0\.28\.1, with mpi, gloo", whole), whole
    assert len(re.findall(r"run_\w+ +yes", whole)) == 4
