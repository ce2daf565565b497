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
    """The cores that the launcher had to give out on this host."""
    mine = machine.allowed_cores()
    if launch.launcher and psutil.LINUX:
        with suppress(psutil.Error):
            return mine.union(psutil.Process(os.getppid()).cpu_affinity())
    return mine


def idle_cores_warning(launch: Launch, on_gpus: bool = False) -> str | None:
    used, total = machine.usable_cores() * launch.local_size, len(launchers_cores(launch))
    if launch.launcher == "slurm":  # the rest of the node may be other jobs', and not idle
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
    """Each NUMA node's cores, with the threads of one physical core next to each other."""

    def listed(file: Path) -> list[int]:
        spans = [part.split("-") for part in file.read_text().strip().split(",") if part]
        return [core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)]

    def place(core: int) -> tuple[int, int]:
        siblings = system / f"devices/system/cpu/cpu{core}/topology/thread_siblings_list"
        return min(listed(siblings)) if siblings.exists() else core, core

    folders = (system / "devices/system/node").glob("node[0-9]*")
    return {int(f.name[4:]): sorted(listed(f / "cpulist"), key=place) for f in folders}


def read_gpu_nodes(system: Path = Path("/sys")) -> list[int]:
    """The NUMA node (-1 if unknown) of each visible GPU, taking CUDA's order to be the bus's."""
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
    """This rank's cores. They always lie within `bound`, which the launcher chose from `available`."""
    rank, ranks = launch.local_rank, list(range(launch.local_size))
    bindings = len(available) // len(bound)
    if bindings > 1:
        # Only the ranks with this binding compete for its cores. A launcher deals ranks out to its
        # bindings either in turn or in blocks, and which binding this rank got tells the two apart.
        own = sorted(available).index(min(bound)) * bindings // len(available)
        own = next((node for node, cores in nodes.items() if set(cores) == bound), own)
        if rank % bindings == own:
            ranks = ranks[own::bindings]
        else:
            block = math.ceil(len(ranks) / bindings)
            ranks = [other for other in ranks if other // block == rank // block]
    usable = {node: [core for core in nodes[node] if core in bound] for node in sorted(nodes)}
    usable = {node: cores for node, cores in usable.items() if cores} or {0: sorted(bound)}

    def node_of(other: int) -> int:
        if other < len(gpu_nodes) and gpu_nodes[other] in usable:
            return gpu_nodes[other]
        return list(usable)[ranks.index(other) * len(usable) // len(ranks)]

    neighbours = [other for other in ranks if node_of(other) == node_of(rank)]
    cores, place = usable[node_of(rank)], neighbours.index(rank)
    first = place * len(cores) // len(neighbours)
    return cores[first : max(first + 1, (place + 1) * len(cores) // len(neighbours))]


def pin(launch: Launch, gpu_nodes: Sequence[int], drives_all_gpus: bool) -> None:
    """`gpu_nodes` has the NUMA node of the GPU of each of this host's workers."""
    if drives_all_gpus and len(set(gpu_nodes)) > 1:
        return  # no one node is near them all
    bound, available = machine.allowed_cores(), launchers_cores(launch)
    cores = choose_cores(launch, bound, available, read_nodes(), gpu_nodes)
    for thread in psutil.Process().threads():  # Linux pins threads, not processes
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
