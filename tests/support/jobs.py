"""Many training jobs in one launch, because starting TensorFlow costs more than a small job does.

A test takes `Job`s as parameters, and asks the `launched` fixture for their records. The jobs of all
selected tests that name the same `Cluster` run in one launch, whichever files they come from.

A new cluster costs each of its processes some seconds before its first job, so give a new case to
one that `make test` launches already. Each launch leaves `<cluster>.seconds` in pytest's temporary
folder, with the processor time of its start and of each job.
"""

import json
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from filelock import FileLock

from densedemo.runtime.host import nvml
from tests.gpu.standin import log
from tests.gpu.standin.environment import Machine
from tests.support.fork_server import forked
from tests.support.processes import DEVICE, RUNNERS, launcher, run


@dataclass(frozen=True)
class Cluster:
    """The workers of one launch."""

    runner: str
    workers: int
    transport: str = "auto"
    table_device: str = "auto"
    standin: bool = False  # each worker has a stand-in GPU; see tests/gpu/README.md

    def __str__(self):
        options = [value for value in (self.transport, self.table_device) if value != "auto"]
        if self.standin:
            options.append("standin")
        return "-".join([self.runner, str(self.workers), *options])

    @property
    def processes(self):
        return 1 if self.runner == "run_sok_mirrored" else self.workers

    @property
    def device(self):
        return "gpu" if self.standin else DEVICE

    def job(self, name, *flags, **options):
        return Job(self, name, tuple(map(str, flags)), **options)


BASELINE, MIRRORED, MPI, HOROVOD = (Cluster(runner, 2) for runner in RUNNERS)
ALONE, THREE = Cluster("run_sok_mirrored", 1), Cluster("run_sok_mpi", 3)
MPI_OVER_TENSORFLOW = Cluster("run_sok_mpi", 2, transport="tensorflow")
MPI_OVER_NCCL = Cluster("run_sok_mpi", 3, transport="nccl")  # on CPUs, a stand-in for it
# Every way for two workers to exchange data.
PAIRS = [BASELINE, MIRRORED, MPI, MPI_OVER_TENSORFLOW, HOROVOD]


@dataclass(frozen=True)
class Job:
    """One run on a cluster. In `flags`, `{out}` stands for a folder of the job's own."""

    cluster: Cluster
    name: str
    flags: tuple
    traces: bool = False  # it describes the step's graph, and does not train
    program: Callable | None = None  # runs in place of training: takes the flags, returns a record
    continues: "Job | None" = None  # its folder starts as a copy of that job's

    def __str__(self):
        return f"{self.cluster}/{self.name}"

    @property
    def launch(self):
        """Its cluster, and which of that cluster's launches it runs in.

        Two clusters may each go on from a job of the other. So clusters have an order, and a job that
        goes on from a later cluster waits for the next round.
        """
        if not self.continues:
            return self.cluster, 0
        earlier, number = self.continues.launch
        is_later = (earlier.workers, str(earlier)) > (self.cluster.workers, str(self.cluster))
        return self.cluster, number + is_later


def jobs_of(tests, fixture="launched"):
    """The jobs among the parameters of those collected tests that use this fixture, in order."""
    users = [test for test in tests if fixture in test.fixturenames and hasattr(test, "callspec")]
    values = [value for test in users for value in test.callspec.params.values()]
    jobs = [value for value in values if isinstance(value, Job)]
    return [each for job in jobs for each in (job.continues, job) if each]


@dataclass
class Launches:
    """Launches each cluster when it is first needed. pytest's workers can share `folder`."""

    folder: Path  # the jobs' working directory
    jobs: list
    env: dict = field(default_factory=dict)

    def records(self, job):
        """One from each process. That of a job which was refused has only its "error"."""
        self._launch(*job.launch)
        paths = [self.folder / str(job) / f"record_{i}" for i in range(job.cluster.processes)]
        return [json.loads(path.read_text()) for path in paths]

    def record(self, job):
        return self.records(job)[0]

    def output(self, job):
        """The job's own folder."""
        self._launch(*job.launch)
        return self.folder / str(job)

    def logs(self, job):
        """What each process asked of its stand-in GPUs during this job."""
        self._launch(*job.launch)
        return [each.section(f"job {job}") for each in log.read(self._log_folder(job.cluster))]

    def _log_folder(self, cluster):
        return self.folder / f"{cluster}.logs"

    def _environment(self, cluster):
        if not cluster.standin:
            return forked() | self.env
        machine = Machine(cluster.workers, horovod=cluster.runner == "run_sok_horovod")
        return machine.environment(self._log_folder(cluster)) | self.env

    def _launch(self, cluster, number):
        if DEVICE == "gpu" and not cluster.standin and cluster.workers > max(len(nvml.gpus()), 1):
            pytest.skip(f"it needs {cluster.workers} GPUs")
        start = launcher(cluster.runner, cluster.workers)
        jobs = [job for job in dict.fromkeys(self.jobs) if job.launch == (cluster, number)]
        for other in {job.continues.launch for job in jobs if job.continues} - {(cluster, number)}:
            self._launch(*other)
        order, failure = (
            self.folder / f"{cluster}.{number}.{kind}" for kind in ("jobs", "failure")
        )
        with FileLock(self.folder / f"{cluster}.lock"):
            if not order.exists():
                order.write_bytes(pickle.dumps(jobs))
                failure.write_text("the launch was interrupted")
                command = [*start, sys.executable, "-m", "tests.support.run_jobs", order]
                timeout = (300 + 20 * len(jobs)) * (2 if cluster.standin else 1)
                try:
                    run(command, cwd=self.folder, timeout=timeout, **self._environment(cluster))
                    failure.unlink()
                except AssertionError as error:
                    failure.write_text(str(error))
        if failure.exists():
            pytest.fail(f"{cluster} failed:\n{failure.read_text()[-8000:]}", pytrace=False)
