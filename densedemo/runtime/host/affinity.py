"""Pins a process to its share of the cores on one NUMA node."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from densedemo.runtime.host import machine, nvml
from densedemo.runtime.launch import Launch


def launchers_cores(launch: Launch) -> frozenset[int]:
    """Returns the cores that the launcher had to give out on this host."""
    mine = machine.allowed_cores()
    if launch.launcher and psutil.LINUX:
        with suppress(psutil.Error):
            return mine.union(psutil.Process(os.getppid()).cpu_affinity())
    return mine


def idle_cores_warning(launch: Launch, on_gpus: bool = False) -> str | None:
    """Returns a warning if the launcher's binding leaves half of this host's cores idle, or more."""
    used = machine.usable_cores() * launch.local_size
    total = len(launchers_cores(launch))
    if launch.launcher == "slurm":  # The rest of the node may be other jobs', and not idle.
        total = os.cpu_count() or total
        if launch.cpus_per_task or "SLURM_CPUS_PER_GPU" in os.environ or 2 * used > total:
            return None
        return (
            f"Slurm gave this host's workers {used} of its {total} cores; its default is one a "
            "task. Pass --cpus-per-task to sbatch and to srun."
        )
    if on_gpus or 2 * used > total:
        return None
    return (
        f"The launcher bound this host's workers to {used} of its {total} cores, and the rest stay "
        "idle. Pass --bind-to none to mpiexec."
    )


def read_nodes(system: Path = Path("/sys")) -> dict[int, list[int]]:
    """Returns each NUMA node's cores, with the threads of one physical core next to each other."""

    def cores_in(file: Path) -> list[int]:
        spans = [part.split("-") for part in file.read_text().strip().split(",") if part]
        return [core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)]

    def physical_order(core: int) -> tuple[int, int]:
        siblings = system / f"devices/system/cpu/cpu{core}/topology/thread_siblings_list"
        return min(cores_in(siblings)) if siblings.exists() else core, core

    folders = (system / "devices/system/node").glob("node[0-9]*")
    return {int(f.name[4:]): sorted(cores_in(f / "cpulist"), key=physical_order) for f in folders}


def read_gpu_nodes(system: Path = Path("/sys")) -> list[int]:
    """Returns the NUMA node of each visible GPU, or -1. It takes CUDA's order to be that of the bus."""
    gpus = nvml.gpus()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = [
            gpu
            for name in filter(None, map(str.strip, visible.split(",")))
            for index, gpu in enumerate(gpus)
            if name == str(index) or (gpu.uuid or "").startswith(name)
        ]
    # sysfs writes a PCI address in lower case, and its domain with four digits where NVML has eight.
    files = [system / f"bus/pci/devices/{str(gpu.bus_id)[-12:].lower()}/numa_node" for gpu in gpus]
    return [int(file.read_text()) if file.exists() else -1 for file in files]


def choose_cores(
    launch: Launch,
    bound: frozenset[int],
    available: frozenset[int],
    nodes: dict[int, list[int]],
    gpu_nodes: Sequence[int] = (),
) -> list[int]:
    """Returns this rank's cores. They lie within `bound`, which the launcher chose from `available`."""
    rank = launch.local_rank
    ranks = _ranks_with_this_binding(launch, bound, available, nodes)
    usable = {node: [core for core in nodes[node] if core in bound] for node in sorted(nodes)}
    usable = {node: cores for node, cores in usable.items() if cores} or {0: sorted(bound)}

    def node_of(other: int) -> int:
        if other < len(gpu_nodes) and gpu_nodes[other] in usable:
            return gpu_nodes[other]
        return list(usable)[ranks.index(other) * len(usable) // len(ranks)]

    neighbours = [other for other in ranks if node_of(other) == node_of(rank)]
    cores = usable[node_of(rank)]
    place = neighbours.index(rank)
    first = place * len(cores) // len(neighbours)
    return cores[first : max(first + 1, (place + 1) * len(cores) // len(neighbours))]


def _ranks_with_this_binding(
    launch: Launch, bound: frozenset[int], available: frozenset[int], nodes: dict[int, list[int]]
) -> list[int]:
    """Returns the local ranks that compete for the cores in `bound`.

    A launcher deals ranks out to its bindings either in turn or in blocks. The binding that this rank
    has got tells the two apart.
    """
    ranks = list(range(launch.local_size))
    bindings = len(available) // len(bound)
    if bindings <= 1:
        return ranks
    binding = sorted(available).index(min(bound)) * bindings // len(available)
    binding = next((node for node, cores in nodes.items() if set(cores) == bound), binding)
    if launch.local_rank % bindings == binding:
        return ranks[binding::bindings]
    block = math.ceil(len(ranks) / bindings)
    return [rank for rank in ranks if rank // block == launch.local_rank // block]


def pin(launch: Launch, gpu_nodes: Sequence[int], drives_all_gpus: bool) -> None:
    """Pins this process to its cores. `gpu_nodes` has the NUMA node of each local worker's GPU."""
    if drives_all_gpus and len(set(gpu_nodes)) > 1:
        return  # No one node is near them all.
    bound, available = machine.allowed_cores(), launchers_cores(launch)
    cores = choose_cores(launch, bound, available, read_nodes(), gpu_nodes)
    for thread in psutil.Process().threads():  # Linux pins threads, not processes.
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
