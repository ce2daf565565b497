"""Workers, servers and chiefs that are killed or frozen."""

import re
import signal
import time
from pathlib import Path

import pytest

from densedemo.ps.cluster.errors import LOST
from tests.support import checkpoints
from tests.support.background import Job
from tests.support.data import tool
from tests.support.fork_server import forked
from tests.support.pods import (
    COUNTING,
    MODEL,
    RUN_PS,
    Pods,
    counts_in,
    last_step,
    on_this_host,
    pod_of,
    run_on_servers,
    take_steps,
)
from tests.support.tiers import case

pytestmark = pytest.mark.slow
TIMEOUT = 30
FLAGS = [*MODEL, *COUNTING, f"--timeout={TIMEOUT}", "--steps=100000000", "--log_every=1"]


@pytest.fixture(autouse=True)
def data(here):
    tool("gen-data", "--global_batch_size=8", "--iter_num=50", "--vocabulary_size=900")


def interrupt_and_compare(job, train):
    """Its last checkpoint must have seen each batch once, as one worker's does after as many steps."""
    job.process.terminate()
    assert job.wait() == 143, job.output[-3000:]
    step = checkpoints.steps_in("ckpt")[-1]
    assert step == last_step(job) + 1
    train(*FLAGS, f"--stop_at_iter={step}", "--checkpoint_dir=alone")
    assert counts_in("ckpt") == counts_in("alone")


def made_up_secret(job):
    """Also checks that the job's processes keep it and their ports to themselves.

    It reads the secret from each pod's only child, which is its sentinel.
    """
    (secret,) = {pod.children()[0].environ()["DENSEDEMO_JOB_SECRET"] for pod in job.workers()}
    hosts = set()
    for process in job.processes():
        assert secret not in " ".join(process.cmdline())
        hosts |= {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"} and len(secret) >= 32
    return secret


@pytest.mark.parametrize(
    ("mode", "fork"), [case("--async", True), case("--sync", False, release=True)]
)
def test_frozen_and_killed_workers_cost_no_batch_and_come_back(train, mode, fork):
    flags = [*FLAGS, mode, "--checkpoint_dir=ckpt", "--save_steps=100", "--output_dir=out"]
    flags += ["--timeout=300"]  # after which a frozen worker is killed
    with Job(on_this_host(2, 2, *flags), **(forked() if fork else {})) as job:
        job.until("Iteration: 20,")
        job.until(lambda: len(job.workers()) == 5)
        secret = made_up_secret(job)
        first, second = (pod_of(job, "worker", i) for i in range(2))
        first.suspend()
        take_steps(job, 150)  # past a save, which needs the batch that it holds
        first.resume()
        second.kill()
        take_steps(job, 150)
        job.until("Worker 1 was lost, and is started again")
        first.terminate()  # only the one that came back can go on at once
        take_steps(job, 150)
        assert "Starting the job again" not in job.output
        interrupt_and_compare(job, train)
        written = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
        assert not any(secret.encode() in each for each in (job.output.encode(), *written))


@pytest.mark.parametrize(
    ("role", "how"),
    [
        case("ps", signal.SIGKILL),
        case("chief", signal.SIGKILL),
        case("ps", signal.SIGSTOP, release=True),
        case("chief", signal.SIGSTOP, release=True),
    ],
)
def test_a_job_that_loses_a_server_or_its_chief_resumes_in_time(train, role, how):
    flags = [*FLAGS, "--checkpoint_dir=ckpt", "--save_steps=25", "--full_every=3"]
    with Job(on_this_host(1, 2, *flags), **forked()) as job:
        job.until("Saved ckpt/step-000000050")
        pod_of(job, role).send_signal(how)
        job.until("Starting the job again", timeout=TIMEOUT)
        job.until("Resumed from")
        assert (
            int(re.search(r"Resumed from .* at step (\d+)", job.output)[1].replace(",", "")) >= 50
        )
        job.until(lambda: "Iteration" in job.output.partition("Resumed from")[2])
        interrupt_and_compare(job, train)


def test_a_server_that_comes_back_empty_is_never_trained_on(cluster):
    from densedemo.ps.cluster.membership import is_refused

    command = [*RUN_PS, *FLAGS, "--timeout=120"]
    with Pods(chief=1, worker=1, ps=1) as pods:
        chief, worker, server = pods.start_all(command).values()
        chief.until("Iteration: 20,")
        others = [process for pod in (chief, worker) for process in pod.processes()]
        for process in others:  # so that they do not see it go
            process.suspend()
        server.kill_all()
        time.sleep(1)
        step, server = last_step(chief), pods.start("ps", 0, command)
        server.until(lambda: not is_refused(pods.cluster["ps"][0]))
        for process in others:
            process.resume()
        assert [pod.wait(60) for pod in (chief, worker)] == [LOST, LOST], chief.output[-3000:]
        assert "server 0" in chief.errors and last_step(chief) <= step + 2


@pytest.mark.release
@pytest.mark.timeout(3600)
def test_a_hundred_starts_in_a_row():
    for _ in range(100):
        output = run_on_servers(1, 2, *MODEL, "--steps=6").stdout
        assert "Trained 6 steps" in output and not re.search("WARN|ERROR|Traceback", output), output
