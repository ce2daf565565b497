"""A signal stops a real job, which saves first."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.support import checkpoints
from tests.support.background import Job
from tests.support.data import tool
from tests.support.fork_server import forked
from tests.support.processes import (
    launcher,
    project_launcher,
    run,
    runner_command,
)
from tests.support.tiers import case

SMALL = ["--dense_units=8", "--num_dense_layers=1", "--optimizer=adam", "--log_every=1"]
ENDLESS = [*SMALL, "--steps=100000000"]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_data")]


@pytest.mark.parametrize(
    ("runner", "whom", "number"),
    [
        case("run_sok_mirrored", "terminal", signal.SIGINT, release=True),
        case("run_sok_mpi", "terminal", signal.SIGINT, release=True),
        ("run_sok_mpi", "one worker", signal.SIGINT),
        case("run_sok_horovod", "launcher", signal.SIGTERM, release=True),
        case("run_sok_horovod", "one worker", signal.SIGINT, release=True),
        case("run_tf", "one worker", signal.SIGTERM, release=True),
    ],
)
def test_a_signal_stops_all_workers_at_one_step_and_saves_it(runner, whom, number):
    command = runner_command(runner, 2, *ENDLESS, "--checkpoint_dir=ckpt", "--output_dir=out")
    start = forked() if whom == "one worker" else {}  # Other signals pass through the launcher.
    with Job([*project_launcher(runner, 2), *command], **start) as job:
        job.until("Iteration: 30,")
        if whom == "terminal":
            os.killpg(job.process.pid, number)
        else:
            (job.process if whom == "launcher" else job.workers()[1]).send_signal(number)
        assert job.wait() == 128 + number, job.output[-3000:]
        assert not job.errors and "Traceback" not in job.output
    record = json.loads(Path("out/run.json").read_text())
    steps = len(record["losses"])
    assert record["interrupted"] and checkpoints.steps_in("ckpt") == [steps]
    if whom == "one worker":  # had they stopped at different steps, the parts would disagree
        straight = runner_command(
            runner, 2, *SMALL, f"--steps={steps}", "--checkpoint_dir=straight"
        )
        run([*launcher(runner, 2), *straight], **forked())
        checkpoints.assert_identical(checkpoints.newest("ckpt"), checkpoints.newest("straight"))


def test_ctrl_c_saves_a_job_that_starts_with_sigint_ignored_and_loses_its_tee():
    """A script starts its background jobs so. The next two tests repeat each half on two workers."""
    command = runner_command("run_sok_mirrored", 1, *ENDLESS, "--checkpoint_dir=ckpt")
    script = """(trap '' INT; "$@" 2>&1; echo $? >status) | tee log"""
    with Job(["bash", "-c", script, "-", *command]) as job:
        job.until("Iteration: 30,")
        os.killpg(job.process.pid, signal.SIGINT)
        job.wait()
    (step,) = checkpoints.steps_in("ckpt")
    assert step > 30 and Path("status").read_text() == "130\n"


@pytest.mark.release
@pytest.mark.parametrize("runner", ["run_sok_mirrored", "run_sok_mpi"])
def test_ctrl_c_saves_though_it_ends_the_tee_behind_the_job(runner):
    command = [
        *project_launcher(runner, 2),
        *runner_command(runner, 2, *ENDLESS, "--checkpoint_dir=ckpt"),
    ]
    with Job(["bash", "-c", '"$@" 2>&1 | tee log', "-", *command]) as job:
        job.until("Iteration: 30,")
        os.killpg(job.process.pid, signal.SIGINT)
        job.wait()
    (step,) = checkpoints.steps_in("ckpt")
    assert step > 30


@pytest.mark.release
@pytest.mark.parametrize("runner", ["run_sok_mirrored", "run_sok_mpi"])
def test_sigint_saves_a_job_that_a_script_put_in_the_background(runner):
    command = [
        *project_launcher(runner, 2),
        *runner_command(runner, 2, *ENDLESS, "--checkpoint_dir=ckpt"),
    ]
    with Job(["bash", "-c", '"$@" & echo $! >pid; wait $!', "-", *command]) as job:
        job.until("Iteration: 30,")
        os.kill(int(Path("pid").read_text()), signal.SIGINT)
        assert job.wait(60) == 130, job.output[-3000:]
    (step,) = checkpoints.steps_in("ckpt")
    assert step > 30


@pytest.mark.release
def test_a_signal_cuts_a_long_evaluation_short():
    tool(
        "gen-data", "--filename=long.file", "--global_batch_size=32", "--iter_num=50000", "--seed=1"
    )
    flags = [*SMALL, "--eval_filename=long.file", "--eval_batch_size=2", "--eval_every=5"]
    with Job(
        [
            *launcher("run_sok_mpi", 2),
            *runner_command("run_sok_mpi", 2, *flags, "--checkpoint_dir=ckpt"),
        ]
    ) as job:
        job.until("Iteration: 4,")
        job.workers()[1].terminate()
        assert job.wait() == 143, job.output
    assert checkpoints.steps_in("ckpt") == [5]
