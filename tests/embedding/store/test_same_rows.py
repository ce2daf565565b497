"""The same rows on any worker count, and after any resume. The property is in support/long_lived.py."""

import sys

import pytest

from tests.support.processes import launcher, run
from tests.support.tiers import case

MIRRORED, MPI, HOROVOD = "run_sok_mirrored", "run_sok_mpi", "run_sok_horovod"


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("legs", "cases"),
    [
        ([(MIRRORED, 1), (MPI, 3), (MIRRORED, 2)], range(4)),
        case([(HOROVOD, 2), (MIRRORED, 3), (MIRRORED, 1), (MPI, 2)], range(4, 12), release=True),
    ],
)
def test_rows_state_and_counts_follow_the_definitions_across_saves(here, legs, cases):
    for leg, (runner, workers) in enumerate(legs):
        devices = {"DENSEDEMO_NUM_DEVICES": str(workers)} if runner == MIRRORED else {}
        script = [sys.executable, "-m", "tests.support.long_lived", here, leg, *cases]
        run([*launcher(runner, workers), *script], timeout=500, **devices)
    assert len(list(here.glob(f"case-*/step-*{15 * len(legs):03}"))) == len(cases)
