"""A dead, frozen or hanging worker ends a real job in time, and is named."""

import re
import signal
import sys

import pytest

from tests.support import checkpoints
from tests.support.background import Job
from tests.support.fork_server import forked
from tests.support.processes import (
    launcher,
    runner_command,
)
from tests.support.tiers import case

SMALL = ["--dense_units=8", "--num_dense_layers=1", "--optimizer=adam", "--log_every=1"]
ENDLESS = [*SMALL, "--steps=100000000"]
TIMEOUT = 10
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_data")]


@pytest.mark.parametrize(
    ("runner", "rank", "number", "verb"),
    [
        ("run_sok_mpi", 1, signal.SIGKILL, "died"),
        case("run_sok_horovod", 0, signal.SIGKILL, "died", release=True),
        case("run_sok_horovod", 1, signal.SIGSTOP, "is frozen", release=True),
        case("run_tf", 0, signal.SIGSTOP, "is frozen", release=True),
        ("run_sok_mirrored", 0, signal.SIGSTOP, "is frozen"),
    ],
)
def test_a_lost_worker_ends_the_job_in_time_and_is_named(runner, rank, number, verb):
    command = runner_command(runner, 2, *ENDLESS, f"--timeout={TIMEOUT}")
    with Job([*launcher(runner, 2), *command], **forked()) as job:
        job.until("Iteration: 30,")
        job.workers()[rank].send_signal(number)
        assert job.wait(TIMEOUT) != 0
        assert re.search(rf'worker {rank} {verb} at step \d+, in phase "', job.errors), job.output[
            -3000:
        ]


@pytest.mark.release
def test_a_worker_that_never_arrives_is_named():
    command = runner_command("run_sok_mpi", 2, *ENDLESS, f"--timeout={TIMEOUT}")
    with Job([*launcher("run_sok_mpi", 1), *command, ":", "-n", "1", "sleep", "600"]) as job:
        assert job.wait(TIMEOUT + 45) != 0  # the time counts from when TensorFlow has loaded
        assert "worker 1 never arrived" in job.errors and "to join" in job.errors


@pytest.mark.release
def test_a_hanging_step_ends_the_job_and_a_slow_first_step_does_not():
    flags = [
        "--model=tests.support.user_models:sleepy",
        "--timeout=10",
        "--steps=6",
        "--log_every=1",
    ]
    with Job([*launcher("run_sok_mpi", 2), *runner_command("run_sok_mpi", 2, *flags)]) as job:
        job.until("Iteration: 2,")
        assert job.wait(12) != 0
        assert re.search(
            'no progress: workers 0, 1 at step 3, in phase "training step"', job.errors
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


@pytest.mark.release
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
        assert "worker 1 is frozen" in job.errors
