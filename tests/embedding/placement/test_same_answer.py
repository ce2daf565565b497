"""Placement never changes the answer. The property itself is in support/placed_models.py."""

import shutil
import sys

import pytest

from tests.embedding import programs
from tests.support.fork_server import forked
from tests.support.jobs import HOROVOD, MIRRORED, MPI, THREE
from tests.support.processes import launcher, run

CASES = range(2)
ON_THREE = THREE.job("placed-0", "{out}", 0, *CASES, program=programs.placed_leg)
ON_TWO = MIRRORED.job(
    "placed-1", "{out}", 1, *CASES, program=programs.placed_leg, continues=ON_THREE
)


@pytest.mark.parametrize(("first", "second"), [(ON_THREE, ON_TWO)])
def test_mixed_placements_give_the_one_worker_answer_across_checkpoints(
    launched, cluster, here, first, second
):
    """The last leg runs in this process, on one worker."""
    for job in (first, second):
        assert launched.records(job) == ["passed"] * job.cluster.processes
    folder = shutil.copytree(launched.output(second), here / "legs")
    programs.placed_leg([folder, 2, *CASES])
    assert len(list(folder.glob("case-*/step-*009"))) == len(CASES)


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.timeout(1200)
def test_more_cases_give_it_on_other_runners(here):
    legs = [(MIRRORED.runner, 1), (HOROVOD.runner, 2), (MIRRORED.runner, 3), (MPI.runner, 3)]
    cases = range(2, 10)
    for leg, (runner, workers) in enumerate(legs):
        devices = {"DENSEDEMO_NUM_DEVICES": str(workers)} if runner == MIRRORED.runner else {}
        script = [sys.executable, "-m", "tests.support.placed_models", here, leg, *cases]
        run([*launcher(runner, workers), *script], timeout=500, **devices, **forked())
    assert len(list(here.glob(f"case-*/step-*{3 * len(legs):03}"))) == len(cases)
