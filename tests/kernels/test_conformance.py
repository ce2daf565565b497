"""The conformance suite on every set of kernels, through TensorFlow and without it."""

from dataclasses import replace

import pytest

from densedemo.kernels import build, self_check
from densedemo.kernels.caches import CacheSpec
from densedemo.kernels.conformance.subject import NotApplicableError
from tests.support import internals
from tests.support.tiers import case
from tools.gpu_check import array_kernels, cases
from tools.gpu_check.ctypes_core import Call, Core

QUICK = cases.names(cases.Cost.QUICK)
USUAL_LARGE = [
    ("random_jobs", "portable"),
    *((name, "cuda") for name in ("random_jobs", "odd_widths", "many_tables", "growth_and_churn")),
]


def runs():
    """Yields each subject with each case and seed. A bare core is one without TensorFlow."""
    seeded = [(name, 0) for name in cases.names(cases.Cost.FULL)]
    seeded += [("random_jobs", seed) for seed in (1, 2, 3)]
    for subject in ("native", "cuda", "portable", "bare native", "bare cuda"):
        for name, seed in seeded:
            # The emulator and the portable kernels are slow, so large cases mostly wait for a release.
            is_usual = name in QUICK or "native" in subject or (name, subject) in USUAL_LARGE
            if seed > (1 if subject == "native" else 0) or not is_usual:
                marks = [pytest.mark.release]
            else:
                marks = [] if subject == "native" else [pytest.mark.slow]
            yield pytest.param(subject, name, seed, marks=marks)


@pytest.fixture
def subject(request, cluster):
    kernels = internals.choose_kernels(request.param.split()[-1], cluster)
    if "bare" not in request.param:
        return self_check.subject_of(kernels, "/device:CPU:0")
    library = build.native_for_this_cpu() if kernels.name == "native" else build.emulated()
    # On a stream of its own, the emulator lets the host run ahead, as a GPU does.
    return array_kernels.subject_of(Core(library.core.path, call=Call(stream=1, threads=3)), "bare")


@pytest.mark.parametrize(("subject", "name", "seed"), list(runs()), indirect=["subject"])
def test_conformance(subject, name, seed):
    try:
        cases.run(name, subject, seed)
    except NotApplicableError as reason:
        assert subject.kernels.name == "portable"
        pytest.skip(f"{name}: {reason}")


@pytest.mark.parametrize(
    ("subject", "behind"),
    [("native", "disk"), *(case("bare cuda", each, release=True) for each in ("host", "disk"))],
    indirect=["subject"],
)
def test_conformance_behind_the_smallest_cache(subject, behind, tmp_path):
    cache = CacheSpec(1, 0, 0, str(tmp_path) if behind == "disk" else "")
    for name in QUICK:
        cases.run(name, replace(subject, cache=cache))
