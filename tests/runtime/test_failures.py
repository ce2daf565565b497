"""Signals, dead and frozen workers and full disks, in real jobs."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests import faults
from tests.support import checkpoints
from tests.support.background import Job
from tests.support.data import tool
from tests.support.hosts import require_root
from tests.support.processes import (
    assert_one_clear_error,
    launcher,
    project_launcher,
    run,
    run_runner,
    runner_command,
)

SMALL = ["--dense_units=8", "--num_dense_layers=1", "--optimizer=adam"]
ENDLESS = [*SMALL, "--steps=100000000"]
TIMEOUT = 15


@pytest.fixture(autouse=True)
def data_file(here):
    tool("gen-data", "--global_batch_size=32", "--iter_num=20")


def errors_of(job):
    return " ".join(line for line in job.output.splitlines() if "[ERROR]" in line)


@pytest.mark.parametrize(
    ("runner", "whom", "number"),
    [
        ("run_sok_mirrored", "terminal", signal.SIGINT),
        ("run_sok_mpi", "terminal", signal.SIGINT),
        ("run_sok_horovod", "launcher", signal.SIGTERM),
        ("run_sok_horovod", "one worker", signal.SIGINT),
        ("run_tf", "one worker", signal.SIGTERM),
    ],
)
def test_a_signal_stops_all_workers_at_one_step_and_saves_it(runner, whom, number):
    command = runner_command(runner, 2, *ENDLESS, "--checkpoint_dir=ckpt", "--output_dir=out")
    with Job([*project_launcher(runner, 2), *command]) as job:
        job.until("Iteration: 30,")
        if whom == "terminal":
            os.killpg(job.process.pid, number)
        else:
            (job.process if whom == "launcher" else job.workers()[1]).send_signal(number)
        assert job.wait() == 128 + number, job.output[-3000:]
        assert not errors_of(job) and "Traceback" not in job.output
    record = json.loads(Path("out/run.json").read_text())
    steps = len(record["losses"])
    assert record["interrupted"] and checkpoints.steps_in("ckpt") == [steps]
    if whom == "one worker":  # had they stopped at different steps, the parts would disagree
        run_runner(runner, 2, *SMALL, f"--steps={steps}", "--checkpoint_dir=straight")
        checkpoints.assert_identical(checkpoints.newest("ckpt"), checkpoints.newest("straight"))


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


def test_a_signal_cuts_a_long_evaluation_short():
    tool("gen-data", "--filename=long.file", "--global_batch_size=32", "--iter_num=50000")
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


@pytest.mark.parametrize(
    ("runner", "rank", "number", "verb"),
    [
        ("run_sok_mpi", 1, signal.SIGKILL, "died"),
        ("run_sok_horovod", 0, signal.SIGKILL, "died"),
        ("run_sok_horovod", 1, signal.SIGSTOP, "is frozen"),
        ("run_tf", 0, signal.SIGSTOP, "is frozen"),
        ("run_sok_mirrored", 0, signal.SIGSTOP, "is frozen"),
    ],
)
def test_a_lost_worker_ends_the_job_in_time_and_is_named(runner, rank, number, verb):
    command = runner_command(runner, 2, *ENDLESS, f"--timeout={TIMEOUT}")
    with Job([*launcher(runner, 2), *command]) as job:
        job.until("Iteration: 30,")
        job.workers()[rank].send_signal(number)
        assert job.wait(TIMEOUT) != 0
        assert re.search(rf'worker {rank} {verb} at step \d+, in phase "', errors_of(job)), (
            job.output[-3000:]
        )


def test_a_worker_that_never_arrives_is_named():
    command = runner_command("run_sok_mpi", 2, *ENDLESS, f"--timeout={TIMEOUT}")
    with Job([*launcher("run_sok_mpi", 1), *command, ":", "-n", "1", "sleep", "600"]) as job:
        assert job.wait(TIMEOUT + 45) != 0  # the time counts from when TensorFlow has loaded
        assert "worker 1 never arrived" in errors_of(job) and "to join" in errors_of(job)


def test_a_hanging_step_ends_the_job_and_a_slow_first_step_does_not():
    flags = ["--model=tests.support.user_models:sleepy", "--timeout=10", "--steps=6"]
    with Job([*launcher("run_sok_mpi", 2), *runner_command("run_sok_mpi", 2, *flags)]) as job:
        job.until("Iteration: 2,")
        assert job.wait(12) != 0
        assert re.search(
            'no progress: workers 0, 1 at step 3, in phase "training step"', errors_of(job)
        )


OWN_PROGRAM = """
import sys, time, keras, densedemo
cluster = densedemo.init(timeout=10)
data = densedemo.Reader("data.file")
keys = keras.Input((10, 2), dtype="int64", name="keys")
vectors = keras.layers.Flatten()(densedemo.Embedding(densedemo.Table("t", 2))(keys))
model, optimizer = keras.Model(keys, keras.layers.Dense(1)(vectors)), densedemo.Optimizer()
start = densedemo.restore("ckpt", model, optimizer, data=data, missing_ok=True).step
if cluster.is_first and not start:
    time.sleep(12)  # its own work, which is no hang
with densedemo.StopSignals() as stop:
    for _ in densedemo.Trainer(model, optimizer, "mse").train(data.train(10**6, start=start)):
        print(f"from {start} on", flush=True)
        if stop.received():
            break
    densedemo.save("ckpt", model, optimizer, data=data)
"""


def test_the_library_saves_on_a_signal_and_ends_on_a_frozen_worker():
    command = [*launcher("run_sok_mpi", 2), sys.executable, "-c", OWN_PROGRAM]
    with Job(command) as job:
        job.until("from 0 on")
        job.workers()[1].terminate()
        assert job.wait() == 143, job.output[-3000:]
    (step,) = checkpoints.steps_in("ckpt")
    with Job(command) as job:
        job.until(f"from {step} on")
        job.workers()[1].suspend()
        assert job.wait(10) != 0
        assert "worker 1 is frozen" in errors_of(job)


def test_a_full_disk_is_an_error_and_earlier_checkpoints_stay_whole():
    require_root()
    Path("ckpt").mkdir()
    script = 'mount -t tmpfs -o size=1100k none ckpt && { "$@"; status=$?; cp -a ckpt copy; exit $status; }'
    command = runner_command("run_sok_mpi", 2, *SMALL, "--checkpoint_dir=ckpt", "--save_steps=2")
    done = run(
        ["unshare", "--mount", "sh", "-c", script, "-", *launcher("run_sok_mpi", 2), *command],
        check=False,
    )
    assert_one_clear_error(done, "No space left on device", "ckpt/")
    assert checkpoints.steps_in("copy") == [2, 4] and not any(Path("copy").glob(".unfinished*"))
    assert checkpoints.contents("copy/step-000000004")["optimizer/iterations"] == 4


def test_a_folder_that_the_workers_do_not_share_is_refused_before_training(here):
    command = runner_command(
        "run_sok_mpi", 2, *SMALL, f"--data_filename={here}/data.file", "--checkpoint_dir=ckpt"
    )
    Path("elsewhere/ckpt").mkdir(parents=True)
    second = [":", "-n", "1", "--wdir", here / "elsewhere", *command]
    done = run([*launcher("run_sok_mpi", 1), *command, *second], check=False)
    assert_one_clear_error(done, "on worker 1", "ckpt is not the folder that worker 0 sees")
    assert "Iteration" not in done.stdout


def test_killed_jobs_resume_to_the_uninterrupted_weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    faults.prepare(folder)
    torn = [faults.trial(folder, number)[1] for number in (2, 3, 5, 6)]
    assert any(torn)
