"""What the launcher, if any, told this process through its environment."""

import json
import os
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import TypeAlias

import msgspec
import psutil

from densedemo.errors import DenseDemoError

# The variables in which each launcher gives the rank, size, local rank and local size.
_VARIABLES = {
    "gloo": ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    "openmpi": tuple(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "mpich": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}
# Over MPI, horovodrun sets no variable of its own, but always hands mpirun these options.
_HOROVODRUN_OPTIONS = {
    "OMPI_MCA_orte_tag_output": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^openib",
}
_JOB_NAMES = ("HOROVOD_GLOO_RENDEZVOUS_PORT", "PMIX_NAMESPACE", "SLURM_JOB_ID")
# It takes TF_CONFIG's addresses by role, and this task's role and index.
ClusterReader: TypeAlias = Callable[[dict[str, list[str]], str, int], "Launch"]


@dataclass(frozen=True)
class Launch:
    """This process's place among those that a launcher has started.

    Attributes:
        launcher: "openmpi", "mpich", "gloo", "slurm", "tf_config", or None for a lone process.
        rank, size: its number among the workers, and their count.
        local_rank, local_size: the same among the processes on its host.
        addresses: the workers' `host:port` by rank, if they come from TF_CONFIG.
    """

    launcher: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    addresses: tuple[str, ...] = ()

    @classmethod
    def detect(cls, with_servers: ClusterReader | None = None) -> "Launch":
        """Reads the environment. An MPI or Gloo launcher wins over TF_CONFIG, and that over Slurm.

        A TF_CONFIG that lists parameter servers is refused, unless `with_servers` is given to read it.
        """
        for launcher, names in _VARIABLES.items():
            if names[0] in os.environ and names[1] in os.environ:
                if launcher == "mpich" and names[2] not in os.environ and _in_slurm_step():
                    break  # These are the variables of `srun --mpi=pmi2`.
                rank, size, *local = (int(os.environ[n]) for n in names if n in os.environ)
                local_rank, local_size = local if len(local) == 2 else (0, 1)
                return cls(launcher, rank, size, local_rank, local_size)
        if os.environ.get("TF_CONFIG", "").strip() not in ("", "{}"):
            return _from_tf_config(os.environ["TF_CONFIG"], with_servers)
        return _from_slurm() if _in_slurm_step() else cls()

    @property
    def has_peers(self) -> bool:
        """Whether the job has other processes."""
        return self.size > 1

    @property
    def is_on_one_host(self) -> bool:
        return self.local_size == self.size

    @property
    def by_horovodrun(self) -> bool:
        options = _HOROVODRUN_OPTIONS.items()
        return self.launcher == "gloo" or all(os.environ.get(k) == v for k, v in options)

    @property
    def shares_output(self) -> bool:
        """Whether all workers print to one place. A Kubernetes operator gives each its own log."""
        return self.launcher != "tf_config"

    @property
    def name(self) -> str:
        """What messages call this process."""
        return f"worker {self.rank}"

    @property
    def leads(self) -> bool:
        """Whether this process reports the mistakes that all processes meet."""
        return self.rank == 0

    @property
    def job(self) -> str | None:
        """A name that the job's processes share, if their launcher gives one."""
        return next(filter(None, map(os.environ.get, _JOB_NAMES)), None) if self.launcher else None

    @property
    def cpus_per_task(self) -> int | None:
        """The cores that Slurm was asked to give each worker. It may not hold the workers to them."""
        stated = os.environ.get("SLURM_CPUS_PER_TASK", "") if self.launcher == "slurm" else ""
        return int(stated) if stated.isdecimal() else None

    @property
    def binds_gpus(self) -> bool:
        """Whether Slurm or a wrapper chose the GPUs that this process sees. Others may see them too."""
        if self.launcher == "slurm":
            binding = os.environ.get("SLURM_GPU_BIND") or os.environ.get("SLURM_TRES_BIND", "")
            one_task_a_gpu = os.environ.get("SLURM_NTASKS_PER_GPU") == "1"
            per_task = os.environ.get("SLURM_GPUS_PER_TASK") or one_task_a_gpu
            return bool(per_task or binding) and not binding.endswith("none")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if self.launcher and visible and "," not in visible:
            with suppress(psutil.Error):  # A wrapper has set it, unless the parent has the same.
                return psutil.Process(os.getppid()).environ().get("CUDA_VISIBLE_DEVICES") != visible
        return False

    def own_host(self) -> str:
        """Returns the name or address at which the other workers reach this one."""
        if self.addresses:
            return split_address(self.addresses[self.rank])[0]
        if not (interface := os.environ.get("DENSEDEMO_INTERFACE")):
            return socket.gethostname()
        for address in psutil.net_if_addrs().get(interface, []):
            if address.family == socket.AF_INET:
                return address.address
        raise DenseDemoError(
            f"DENSEDEMO_INTERFACE is {interface!r}, but {socket.gethostname()} has no such interface "
            f"with an IPv4 address. It has {', '.join(name for _, name in socket.if_nameindex())}."
        )


def split_address(address: str) -> tuple[str, int]:
    """Returns the host and the port of `host:port`. An IPv6 address loses its brackets."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise ValueError(f"{address!r} is not host:port")
    return host.strip("[]"), int(port)


def _in_slurm_step() -> bool:
    """Whether srun has started several tasks. SLURM_PROCID cannot tell, as a batch script has it too."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1


def _from_slurm() -> Launch:
    # "2(x3),1" stands for three nodes with two tasks each, and a node with one.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    rank, size, local_rank, node = (
        int(os.environ[f"SLURM_{name}"])
        for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID")
    )
    return Launch("slurm", rank, size, local_rank, by_node[node])


class _ClusterOnly(msgspec.Struct):
    """The part of TF_CONFIG that is read first. If it lists no task, the rest does not matter."""

    cluster: dict[str, object] = {}


class _Cluster(msgspec.Struct):
    chief: list[str] = []
    master: list[str] = []
    worker: list[str] = []


class _Task(msgspec.Struct):
    type: str
    index: int | float | str | bool = 0  # A template may have quoted it.


class _TfConfig(msgspec.Struct):
    cluster: _Cluster
    task: _Task


def _from_tf_config(text: str, with_servers: ClusterReader | None) -> Launch:
    try:
        fields = json.loads(text)
        listed = msgspec.convert(fields, _ClusterOnly).cluster
        if not (jobs := {role: tasks for role, tasks in listed.items() if tasks}):
            return Launch()
        config = msgspec.convert(fields | {"cluster": jobs}, _TfConfig)
        role, index = config.task.type, int(config.task.index)
        if "ps" not in jobs:
            return _without_servers(msgspec.structs.asdict(config.cluster), role, index)
        if not with_servers:
            raise DenseDemoError(
                "TF_CONFIG lists parameter servers, which this program cannot use: its workers hold the "
                "tables' rows themselves. Remove the ps replicas."
            )
        return with_servers(msgspec.convert(jobs, dict[str, list[str]]), role, index)
    except (ValueError, msgspec.ValidationError) as error:
        raise DenseDemoError(
            f"TF_CONFIG cannot be used ({type(error).__name__}: {error}). It should look like "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from error


def _without_servers(jobs: dict[str, list[str]], role: str, index: int) -> Launch:
    """Returns a worker's place. The chief, if there is one, is worker 0 and trains like the others."""
    if role == "evaluator":
        raise DenseDemoError(
            "TF_CONFIG makes this process an evaluator, but the workers evaluate together, as "
            "each holds a part of the tables. Remove the evaluator, and use --eval_every."
        )
    if index not in range(len(jobs.get(role, ()))):
        raise ValueError(f"its cluster has no {role} {index}")
    addresses = tuple(chain(*jobs.values()))
    address = jobs[role][index]
    local_rank, local_size = place_on_host(addresses, address)
    return Launch(
        "tf_config", addresses.index(address), len(addresses), local_rank, local_size, addresses
    )


def place_on_host(addresses: tuple[str, ...], address: str) -> tuple[int, int]:
    """Returns the local rank and local size of the task at `address`, among all tasks' `addresses`."""
    if len(set(addresses)) < len(addresses):
        raise ValueError("two tasks have one address")
    host = split_address(address)[0]
    on_host = [other for other in addresses if split_address(other)[0] == host]
    return on_host.index(address), len(on_host)
