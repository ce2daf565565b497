"""The NCCL transport, on the stand-in library of support/nccl. None of this runs on a GPU."""

import sys

import numpy as np
import pytest

from densedemo.comm import mpi
from densedemo.comm.nccl import library
from densedemo.errors import DenseDemoError
from densedemo.runtime.host import nvml
from tests.support import inputs, internals
from tests.support.fork_server import forked
from tests.support.inputs import EXACT
from tests.support.jobs import MPI_OVER_NCCL
from tests.support.processes import launcher, run
from tests.support.tiers import case

pytestmark = pytest.mark.slow


def job_on(name, *flags, **options):
    label = "".join([name, *flags, *options])
    return MPI_OVER_NCCL.job(label, *inputs.flags_for(name, "adagrad", 0.3), *flags, **options)


@pytest.mark.parametrize(
    ("job", "name", "tolerance"),
    [
        (job_on("growing", EXACT), "growing", 2e-5),
        (job_on("two_rows", EXACT), "two_rows", 2e-5),  # one worker is sent nothing
        case(job_on("fixed", "--precision=bf16"), "fixed", 2e-2, release=True),
        case(job_on("fixed", EXACT, "--run_eagerly"), "fixed", 2e-5, release=True),
        case(job_on("fixed", EXACT, "--kernels=portable"), "fixed", 2e-5, release=True),
    ],
)
def test_training_matches_the_reference(launched, job, name, tolerance):
    _, losses = inputs.dataset(name).train_reference("adagrad", 0.3)
    for record in launched.records(job):
        assert "data by NCCL" in record["backend"]
        np.testing.assert_allclose(record["losses"], losses, rtol=tolerance)


@pytest.mark.parametrize(
    ("job", "plain"), [(job_on("growing", EXACT), job_on("growing", EXACT, "--no_overlap"))]
)
def test_overlap_changes_no_bit(launched, job, plain):
    assert launched.record(job)["losses"] == launched.record(plain)["losses"]


@pytest.mark.parametrize("job", [job_on("growing", traces=True)])
def test_a_step_has_one_order_and_no_python(launched, job):
    first, *others = launched.records(job)
    assert all(other["collectives"] == first["collectives"] for other in others)
    kinds, are_chained = first["collectives"]
    assert first["critical_path"] == len(kinds) - 1 and not are_chained  # all but the headers
    assert [kind.removeprefix("DenseDemoNccl") for kind in kinds] == [
        "CollectiveAllToAllV2",  # the next batch's headers, between the hosts
        *("StartAllToAll", "Finish"),  # vectors
        "StartAllToAll",  # the next batch's keys
        "StartAllToAll",  # gradients
        *("StartAllReduce", "Finish"),
        *("Finish", "Finish"),
    ]


def test_a_wrong_answer_at_start_up_stops_every_worker(here):
    program = "from tests.support import internals; internals.join('run_sok_mpi', transport='nccl')"
    (here / "join.py").write_text(program)
    command = [*launcher("run_sok_mpi", 2), sys.executable, "join.py"]
    done = run(command, check=False, STAND_IN_FLIPS_A_BIT="1", **forked())
    assert done.returncode
    assert "gave a wrong answer. --transport=mpi goes through the hosts" in done.stdout


def test_without_gpus_it_is_refused_if_chosen_and_else_passed_over(cluster, capsys):
    with pytest.raises(DenseDemoError, match="transport is not available: the workers are not"):
        mpi._over_nccl(cluster, is_required=True)
    assert mpi._over_nccl(cluster, is_required=False) is None
    assert "go through the hosts" in capsys.readouterr().out


@pytest.mark.release
@pytest.mark.skipif(bool(nvml.gpus()), reason="NCCL is there")
def test_the_real_library_builds_and_loads_and_misses_nccl(cluster):
    with pytest.raises(DenseDemoError, match="TensorFlow finds no NCCL"):
        library.load(internals.pretended_cluster(gpus=(0,)).devices, print)
