"""The conformance suite on every set of kernels, through TensorFlow and without it."""

import pytest

from densedemo.kernels import build, self_check
from densedemo.kernels.conformance import cases
from tests.support import internals
from tests.support.tiers import case
from tools.gpu_check import array_kernels
from tools.gpu_check.ctypes_core import Call, Core

CASES = cases.names(cases.Cost.FULL)
SUBJECTS = [
    "native",
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in ("cuda", "portable", "bare native", "bare cuda")
    ),
]


@pytest.fixture(scope="module", params=SUBJECTS)
def subject(request, cluster):
    kernels = internals.choose_kernels(request.param.split()[-1], cluster)
    if "bare" not in request.param:
        return self_check.subject_of(kernels, "/device:CPU:0")
    library = build.native_for_this_cpu() if kernels.name == "native" else build.emulated()
    # On a stream of its own, the emulator lets the host run ahead, as a GPU does.
    return array_kernels.subject_of(Core(library.core.path, call=Call(stream=1, threads=3)), "bare")


@pytest.mark.parametrize("name", CASES)
def test_conformance(subject, name):
    cases.run(name, subject)


@pytest.mark.parametrize("seed", [1, case(2, release=True), case(3, release=True)])
def test_more_random_jobs(subject, seed):
    cases.run("random_jobs", subject, seed)
