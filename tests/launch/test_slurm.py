"""launch/slurm.sbatch under a real Slurm of one node, on a host of its own."""

import json
import re
import shutil
import sys
import time
from pathlib import Path

import pytest

from tests.support import checkpoints
from tests.support.background import Job
from tests.support.data import tool
from tests.support.hosts import Hosts
from tests.support.processes import ROOT, require, run

CONFIG = """
ClusterName=test
SlurmctldHost=alpha
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
GresTypes=gpu
NodeName=alpha CPUs=8 Gres=gpu:8
PartitionName=normal Nodes=alpha Default=YES PriorityTier=1
PartitionName=urgent Nodes=alpha PriorityTier=2
"""
MODEL = ["--dense_units=8", "--num_dense_layers=1", "--steps=100000000", "--log_every=1"]
pytestmark = pytest.mark.release


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("slurm"))  # short, for its sockets' names
    with Hosts(folder) as hosts:
        require(shutil.which("sbatch"), "Slurm")
        Path("slurm.conf").write_text(CONFIG.format(folder=folder))
        Path("cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but looked for
        Path("spool").mkdir()
        for gpu in range(8):  # Slurm only needs the files to exist
            Path(f"gpu{gpu}").symlink_to("/dev/null")
        Path("gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
        env = {"SLURM_CONF": str(folder / "slurm.conf")}
        with Job(
            [*hosts.on("alpha"), "sh", "-c", "slurmctld -D & slurmd -D; wait"], **env
        ) as daemons:

            def call(*command):
                return run(
                    [*hosts.on("alpha"), *command],
                    timeout=60,
                    DENSEDEMO_TEST_JOB=daemons.token,
                    **env,
                ).stdout

            daemons.until(lambda: "idle" in call("sinfo"), timeout=40, pause=0.5)
            yield daemons, call


def test_the_job_saves_and_resumes_after_preemption_and_at_its_time_limit(slurm):
    daemons, call = slurm
    tool("gen-data", "--global_batch_size=32", "--iter_num=20")
    job = call(
        "sbatch", "--parsable", "--ntasks=2", "--output=log", ROOT / "launch/slurm.sbatch", *MODEL
    ).strip()

    def log():
        return Path("log").read_text() if Path("log").exists() else ""

    def until(condition):
        deadline = time.monotonic() + 150
        while not condition():
            assert time.monotonic() < deadline, log()[-3000:] + daemons.output[-3000:]
            time.sleep(0.5)

    def until_it_trains(starts):
        until(
            lambda: (
                len(parts := log().split("on 2 CPU workers")) > starts and "Iteration" in parts[-1]
            )
        )

    def start_again():
        until(lambda: call("squeue", "-h", "-j", job, "-o", "%T").strip() == "PENDING")
        time.sleep(2)  # a credential issued in the second that the last was revoked is refused
        call("scontrol", "update", f"JobId={job}", "StartTime=now")  # Slurm would wait two minutes

    until_it_trains(1)
    assert "cpu=8," in call("scontrol", "show", "step", f"{job}.0")  # four a worker
    call("sbatch", "--partition=urgent", "--ntasks=8", "--output=urgent", "--wrap=true")
    start_again()
    until_it_trains(2)
    call("scancel", "--batch", "--signal=USR1", job)  # what --signal sends before the time limit
    start_again()
    until_it_trains(3)
    call("scancel", job)
    until(lambda: not call("squeue", "-h").strip())

    saved = checkpoints.steps_in("checkpoints")
    assert len(saved) == 3, log()[-3000:]
    assert [
        int(s.replace(",", "")) for s in re.findall(r"Resumed from .* at step (\S+)", log())
    ] == saved[:2]
    assert list(map(int, re.findall(r"Iteration: (\d+),", log()))) == list(range(saved[-1]))


# What the choice of a GPU asks of libcuda. GPU n's UUID ends in n.
DRIVER = """
#include <cstdlib>
#include <cstring>
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetUuid_v2(char* uuid, int device) {
  std::memset(uuid, 0, 16);
  uuid[15] = std::getenv("CUDA_VISIBLE_DEVICES")[2 * device] - '0';
  return 0;
}
}
"""
TASK = """
import json, os
from densedemo.runtime import gpu_choice
from densedemo.runtime.launch import Launch
from densedemo.errors import DenseDemoError

launch, visible = Launch.detect(), os.environ["CUDA_VISIBLE_DEVICES"].split(",")
seen = gpu_choice.gather_on_host(launch, gpu_choice.read_uuids(len(visible)), 30)
try:
    taken = int(visible[gpu_choice.assign(seen)[launch.local_rank]])
except DenseDemoError as error:
    taken = str(error)
os.write(1, json.dumps([launch.local_rank, taken]).encode() + b"\\n")
"""


def test_eight_tasks_get_a_gpu_each_however_slurm_binds_them(slurm):
    """The GPUs are files and the driver is a stand-in. Slurm's binding is real."""
    _, call = slurm
    Path("driver.cc").write_text(DRIVER)
    run(["g++", "-shared", "-fPIC", "driver.cc", "-o", "libcuda.so.1"])

    def taken(binding):
        srun = ["srun", "--quiet", "--ntasks=8", "--gpus-per-node=8", f"--gpu-bind={binding}"]
        output = call(*srun, "env", f"LD_LIBRARY_PATH={Path.cwd()}", sys.executable, "-c", TASK)
        lines = [line for line in output.splitlines() if line.startswith("[")]
        return [gpu for _, gpu in sorted(map(json.loads, lines))]

    # The two layouts that `closest` gives on two sockets.
    assert taken("mask_gpu:0x0f*4,0xf0*4") == [0, 1, 2, 3, 4, 5, 6, 7]
    assert taken("mask_gpu:0x0f,0xf0") == [0, 4, 1, 5, 2, 6, 3, 7]
    assert taken("closest") == taken("per_task:1") == list(range(8))
    crowded = taken("mask_gpu:0x0f*5,0xf0*3")
    assert len(crowded) == 8
    assert all("local ranks 0, 1, 2, 3, 4 see 4 GPUs between them" in error for error in crowded)
