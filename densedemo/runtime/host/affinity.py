"""Pins a process to its share of the cores on one NUMA node."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from densedemo.runtime.host import machine
from densedemo.runtime.launch import Launch


def launchers_cores(launch: Launch) -> frozenset[int]:
    """The cores that the launcher had to give out on this host."""
    mine = machine.allowed_cores()
    if launch.launcher and hasattr(os, "sched_getaffinity"):
        with suppress(OSError):
            return mine | os.sched_getaffinity(os.getppid())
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
    query = ["nvidia-smi", "--query-gpu=index,uuid,pci.bus_id", "--format=csv,noheader"]
    try:
        listing = subprocess.run(
            query, capture_output=True, text=True, timeout=20, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    gpus = [[cell.strip() for cell in line.split(",")] for line in listing.splitlines()]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = filter(None, map(str.strip, visible.split(",")))
        gpus = [gpu for name in names for gpu in gpus if gpu[0] == name or gpu[1].startswith(name)]
    files = [system / "bus/pci/devices" / gpu[2][-12:].lower() / "numa_node" for gpu in gpus]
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
    groups = len(available) // len(bound)
    if groups > 1:  # the ranks with the same binding were dealt out in turn, or else in blocks
        group = sorted(available).index(min(bound)) * groups // len(available)
        group = next((n for n, cores in nodes.items() if set(cores) == bound), group)
        in_turn, block = rank % groups == group, -(-len(ranks) // groups)
        ranks = (
            ranks[rank % groups :: groups] if in_turn else ranks[rank // block * block :][:block]
        )
    usable = {
        node: [core for core in cores if core in bound] for node, cores in sorted(nodes.items())
    }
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
    cores = choose_cores(
        launch, machine.allowed_cores(), launchers_cores(launch), read_nodes(), gpu_nodes
    )
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)
