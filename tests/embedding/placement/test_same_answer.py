"""Placement never changes the answer. The property itself is in support/placed_models.py."""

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
        ([(MPI, 3), (MIRRORED, 2), (MIRRORED, 1)], range(4)),
        case([(MIRRORED, 1), (HOROVOD, 2), (MIRRORED, 3), (MPI, 3)], range(4, 15), release=True),
    ],
)
def test_mixed_placements_give_the_one_worker_answer_across_checkpoints(here, legs, cases):
    for leg, (runner, workers) in enumerate(legs):
        devices = {"DENSEDEMO_NUM_DEVICES": str(workers)} if runner == MIRRORED else {}
        script = [sys.executable, "-m", "tests.support.placed_models", here, leg, *cases]
        run([*launcher(runner, workers), *script], timeout=500, **devices)
    assert len(list(here.glob(f"case-*/step-*{3 * len(legs):03}"))) == len(cases)
