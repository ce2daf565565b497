"""A process's role in a job with parameter servers, as TF_CONFIG gives it."""

import os
from dataclasses import dataclass, field
from itertools import chain

from densedemo.errors import DenseDemoError
from densedemo.runtime.launch import Launch, place_on_host

LOCAL_CLUSTER = "DENSEDEMO_LOCAL_CLUSTER"  # This variable is set for the pods that --num_ps starts.
_ROLES = {"chief", "worker", "ps", "evaluator"}


@dataclass(frozen=True, kw_only=True)
class Pod(Launch):
    """One process of the job. Pods share no collectives, so each is a launch of size 1.

    Attributes:
        role: "chief", "worker", "ps" or "evaluator".
        index: its number among the pods of that role.
        cluster: the addresses of all pods, by role.
    """

    role: str
    index: int = 0
    cluster: dict[str, list[str]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        if self.role == "chief":
            return "the chief"
        return f"{'server' if self.role == 'ps' else self.role} {self.index}"

    @property
    def has_peers(self) -> bool:
        return True

    @property
    def leads(self) -> bool:
        return self.role == "chief"

    @property
    def shares_output(self) -> bool:
        return LOCAL_CLUSTER in os.environ

    @property
    def address(self) -> str:
        return self.cluster[self.role][self.index]

    def count(self, role: str) -> int:
        return len(self.cluster.get(role, ()))


def detect_pod() -> Pod | None:
    """Returns this process's role, or None if TF_CONFIG lists no parameter server."""
    launch = Launch.detect(with_servers=_from_tf_config)
    return launch if isinstance(launch, Pod) else None


def _from_tf_config(jobs: dict[str, list[str]], role: str, index: int) -> Pod:
    """Returns the pod of a task. Where no chief is listed, the first worker is the chief, as in DeepRec."""
    cluster = {"chief" if job == "master" else job: tasks for job, tasks in jobs.items()}
    if "chief" not in cluster and "worker" in cluster:
        workers = cluster["worker"]
        cluster |= {"chief": workers[:1], "worker": workers[1:]}
        if role == "worker" and index in range(len(workers)):
            role, index = ("worker", index - 1) if index else ("chief", 0)
        elif role not in ("ps", "evaluator"):
            raise ValueError(f"its cluster has no {role} {index}")
    if role == "master":
        role = "chief"
    if len(cluster.get("chief", ())) != 1 or not cluster.get("worker"):
        raise DenseDemoError(
            "with parameter servers, TF_CONFIG needs one chief, which hands out the batches, and at least "
            "one worker, which trains on them. Where it lists no chief, the first worker is one, so list two "
            "or more."
        )
    if unknown := {*cluster, role} - _ROLES:
        raise ValueError(f"it has the unknown role {min(unknown)}")
    local_rank, local_size = 0, 1
    if role != "evaluator":  # An operator may leave the evaluator out of the cluster.
        if index not in range(len(cluster[role])):
            raise ValueError(f"its cluster has no {role} {index}")
        addresses = tuple(chain(*cluster.values()))
        local_rank, local_size = place_on_host(addresses, cluster[role][index])
    return Pod("tf_config", 0, 1, local_rank, local_size, role=role, index=index, cluster=cluster)
