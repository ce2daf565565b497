"""The same rows on any worker count, and after any resume. The property is in support/long_lived.py."""

import sys

import pytest

from tests.embedding import programs
from tests.support.fork_server import forked
from tests.support.jobs import ALONE, HOROVOD, MIRRORED, MPI
from tests.support.processes import launcher, run

CASES = (1, 2)  # Between them they have both kernels, both ways to evict, and micro-batches.


def legs_on(*clusters):
    jobs = [None]
    for leg, cluster in enumerate(clusters):
        options = {"program": programs.long_lived_leg, "continues": jobs[-1]}
        jobs.append(cluster.job(f"long-lived-{leg}", "{out}", leg, *CASES, **options))
    return jobs[1:]


@pytest.mark.parametrize(("first", "second", "last"), [legs_on(ALONE, MPI, MIRRORED)])
def test_rows_state_and_counts_follow_the_definitions_across_saves(launched, first, second, last):
    for job in (first, second, last):
        assert launched.records(job) == ["passed"] * job.cluster.processes
    assert len(list(launched.output(last).glob("case-*/step-*045"))) == len(CASES)


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.timeout(1200)
def test_more_cases_follow_them_on_other_runners(here):
    legs = [(HOROVOD.runner, 2), (MIRRORED.runner, 3), (MIRRORED.runner, 1), (MPI.runner, 2)]
    cases = [0, *range(3, 8)]
    for leg, (runner, workers) in enumerate(legs):
        devices = {"DENSEDEMO_NUM_DEVICES": str(workers)} if runner == MIRRORED.runner else {}
        script = [sys.executable, "-m", "tests.support.long_lived", here, leg, *cases]
        run([*launcher(runner, workers), *script], timeout=500, **devices, **forked())
    assert len(list(here.glob(f"case-*/step-*{15 * len(legs):03}"))) == len(cases)
