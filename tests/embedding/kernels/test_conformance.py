"""The conformance suite on every set of kernels, through TensorFlow and without it."""

import pytest

from densedemo.embedding.kernels import build, self_check
from densedemo.embedding.kernels.choice import choose_kernels
from densedemo.embedding.kernels.conformance import array_kernels, cases
from densedemo.embedding.kernels.ctypes_core import Call, Core

CASES = cases.names(cases.Cost.FULL)


@pytest.fixture(scope="module", params=["native", "cuda", "portable", "bare native", "bare cuda"])
def subject(request, cluster):
    kernels = choose_kernels(request.param.split()[-1], cluster, print)
    if "bare" not in request.param:
        return self_check.subject_of(kernels, "/device:CPU:0")
    library = build.native_for_this_cpu() if kernels.name == "native" else build.emulated()
    # On a stream of its own, the emulator lets the host run ahead, as a GPU does.
    return array_kernels.subject_of(Core(library.core.path, call=Call(stream=1, threads=3)), "bare")


@pytest.mark.parametrize("name", CASES)
def test_conformance(subject, name):
    cases.run(name, subject)


@pytest.mark.parametrize("seed", range(1, 4))
def test_more_random_jobs(subject, seed):
    cases.run("random_jobs", subject, seed)
