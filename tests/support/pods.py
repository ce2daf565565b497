"""Jobs with parameter servers: on this host, and as pods that a test starts one by one."""

import contextlib
import json
import re
import sys
from pathlib import Path

from densedemo.comm.ports import reserved_port
from tests.support import checkpoints
from tests.support.background import Job
from tests.support.fork_server import forked
from tests.support.processes import run

RUN_PS = [sys.executable, "-m", "densedemo.run_ps"]
MODEL = ["--dense_units=8", "--num_dense_layers=1", "--learning_rate=0.01"]
# With these a table grows, and counts the steps that have seen each key.
COUNTING = ["--max_vocabulary_size_per_gpu=100000", "--expire_after=1000000"]
SECRET = "what the pods of a test share"


def on_this_host(servers, workers, *flags):
    return [*RUN_PS, f"--num_ps={servers}", f"--num_workers={workers}", *flags]


def run_on_servers(servers, workers, *flags, check=True):
    return run(on_this_host(servers, workers, *flags), check=check, **forked())


def train_on_servers(servers, workers, *flags, output="out"):
    run_on_servers(servers, workers, *flags, f"--output_dir={output}")
    return json.loads(Path(output, "run.json").read_text())


def pod_of(job, role, index=0):
    """Its process, in a job that --num_ps has started. Its sentinel has inherited its TF_CONFIG."""
    (found,) = (
        process.parent()
        for process in job.processes()
        if "sentinel.py" in " ".join(process.cmdline())
        if json.loads(process.environ()["TF_CONFIG"])["task"] == {"type": role, "index": index}
    )
    return found


def last_step(job):
    return int(["-1", *re.findall(r"Iteration: (\d+),", job.output)][-1])


def take_steps(job, count):
    goal = last_step(job) + count
    job.until(lambda: last_step(job) >= goal, pause=0.1)


def counts_in(folder):
    arrays = checkpoints.contents(checkpoints.newest(folder))
    keys, counts = arrays["embedding/keys"], arrays["embedding/marks"][:, 1]
    return dict(zip(keys.tolist(), counts.tolist(), strict=True))


class Pods(contextlib.ExitStack):
    """Does the operator's part. Without `cluster`, all addresses are on loopback and pods may be forked."""

    def __init__(self, cluster=None, fork=True, **counts):
        super().__init__()
        self._env = {"DENSEDEMO_JOB_SECRET": SECRET} | (forked() if fork and not cluster else {})
        self.cluster = cluster or {
            role: [f"127.0.0.1:{self.enter_context(reserved_port())}" for _ in range(count)]
            for role, count in counts.items()
        }

    def start(self, role, index, command, **env):
        config = json.dumps({"cluster": self.cluster, "task": {"type": role, "index": index}})
        return self.enter_context(Job(command, TF_CONFIG=config, **self._env | env))

    def start_all(self, command):
        """By role and index."""
        names = [
            (role, i) for role, addresses in self.cluster.items() for i in range(len(addresses))
        ]
        return {name: self.start(*name, command) for name in names}
