"""Gives a process its GPU, or its share of the cores."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from densedemo.errors import DenseDemoError
from densedemo.runtime import gpu_choice, watchdog
from densedemo.runtime.host import affinity, machine, nvml
from densedemo.runtime.launch import Launch
from densedemo.runtime.settings import Settings
from densedemo.tiers import TIER_FLAGS

HOST = "/device:CPU:0"


@dataclass(frozen=True)
class Devices:
    """What this process computes on.

    Attributes:
        gpus: its GPUs, by their place among those that TensorFlow lists. It is empty on the CPU.
        count: the number of its workers, each of which has one device.
        threads: the threads that one op may use.
        warning: what the user should be told about this set-up.
        table_device: "cpu" keeps the tables of GPU workers in host memory, with no cache on the GPUs.
        cpu_requested: whether the user asked for the CPU, as against getting it for want of a GPU.
        gpu_uuid: the GPU of a process that is one worker, if the driver tells it.
        memory_limit_gb: what the user allows all workers of this host together, if they have said so.
    """

    gpus: tuple[int, ...]
    count: int
    threads: int
    processes_on_host: int = 1
    warning: str | None = None
    table_device: str = "auto"
    cpu_requested: bool = False
    gpu_uuid: str | None = None
    memory_limit_gb: float | None = None

    @property
    def tables_on_host(self) -> bool:
        return self.table_device == "cpu" or not self.gpus

    @property
    def names(self) -> list[str]:
        """The device on which each of this process's workers computes."""
        return [f"/device:{'GPU' if self.gpus else 'CPU'}:{i}" for i in range(self.count)]

    @property
    def table_names(self) -> list[str]:
        """The device on which each of this process's workers keeps its rows."""
        return [HOST] * self.count if self.table_device == "cpu" else self.names


def configure(launch: Launch, settings: Settings, mirrored: bool) -> Devices:
    """Chooses this process's devices and threads, and sets TensorFlow up to use them.

    Under MirroredStrategy a process takes several devices, and otherwise one.
    """
    settings.tiers.check_values(TIER_FLAGS)
    device = settings.device
    physical = tf.config.list_physical_devices("GPU")
    uuids = None if mirrored or device == "cpu" else gpu_choice.read_uuids(len(physical))
    nodes = affinity.read_gpu_nodes() if settings.affinity and physical and device != "cpu" else []
    uuids_by_rank, nodes_by_rank = _exchange_on_host(launch, uuids, nodes)
    gpus = choose_gpus(launch, device, len(physical), settings.num_devices, mirrored, uuids_by_rank)
    count = len(gpus) or settings.num_devices or 1

    # These two go by the cores that the launcher gave, so they come before the process is pinned.
    warning = _gpu_warning(launch, device, gpus, uuids) or affinity.idle_cores_warning(
        launch, on_gpus=bool(gpus)
    )
    share = launch.cpus_per_task or len(affinity.launchers_cores(launch)) // launch.local_size
    if settings.affinity:
        if mirrored:
            nodes = nodes[:count]
        elif any(uuids_by_rank):
            taken = zip(nodes_by_rank, gpu_choice.assign(uuids_by_rank), strict=True)
            nodes = [visible[gpu] if gpu < len(visible) else -1 for visible, gpu in taken]
        elif nodes:
            nodes = [nodes[rank % len(nodes)] for rank in range(launch.local_size)]
        affinity.pin(launch, nodes, drives_all_gpus=mirrored)

    try:
        _set_up_devices(physical, gpus, count)
        threads = _set_up_threads(settings, max(share, 1))
    except RuntimeError as error:
        raise started_too_early() from error
    return Devices(
        gpus,
        count,
        threads,
        processes_on_host=launch.local_size,
        warning=warning,
        table_device=settings.rows_stepped_on,
        cpu_requested=device == "cpu",
        gpu_uuid=uuids[gpus[0]] if uuids else None,
        memory_limit_gb=settings.memory_limit_gb,
    )


def choose_gpus(
    launch: Launch,
    device: str,
    usable: int,
    num_devices: int | None,
    mirrored: bool,
    uuids_by_rank: Sequence[Sequence[str]] = (),
) -> tuple[int, ...]:
    """Returns which of the `usable` GPUs this process takes.

    `uuids_by_rank` has the GPUs that each worker of this host sees. Without it, local ranks decide.
    """
    if device not in ("auto", "cpu", "gpu"):
        raise DenseDemoError(f"unknown device {device!r}; choose auto, cpu or gpu.")
    if device != "cpu" and any(uuids_by_rank):
        return (gpu_choice.assign(uuids_by_rank)[launch.local_rank],)
    if device == "gpu" and not usable:
        raise DenseDemoError(
            "--device gpu was asked for, but TensorFlow can use no GPU here. Install "
            "tensorflow[and-cuda] and NVIDIA's driver, or pass --device cpu."
        )
    if device == "cpu" or not usable:
        return ()
    if not mirrored and launch.binds_gpus:
        return (launch.local_rank % usable,)
    wanted = (num_devices or usable) if mirrored else launch.local_size
    if wanted > usable:
        raise DenseDemoError(
            f"this host has {gpu_choice.count_gpus(usable)} for {wanted} workers. Start no more "
            "workers than GPUs, or pass --device cpu."
        )
    return tuple(range(wanted)) if mirrored else (launch.local_rank,)


def started_too_early() -> DenseDemoError:
    """Returns the error for a program that has used TensorFlow before `densedemo.init`."""
    return DenseDemoError(
        "TensorFlow has already started, so its devices can no longer be set up. Call "
        "densedemo.init() before creating any tensor, dataset or model."
    )


def _exchange_on_host(
    launch: Launch, uuids: list[str] | None, nodes: list[int]
) -> tuple[list[list[str]], list[list[int]]]:
    """Returns the UUIDs and the NUMA nodes of the GPUs that each local rank sees, if they are known."""
    if uuids is None:
        return [], []
    # The other half of the timeout is left for joining, should the workers not meet here.
    everyone = gpu_choice.gather_on_host(launch, (uuids, nodes), watchdog.timeout() / 2) or []
    return [theirs[0] for theirs in everyone], [theirs[1] for theirs in everyone]


def _set_up_devices(
    physical: list[tf.config.PhysicalDevice], gpus: tuple[int, ...], count: int
) -> None:
    """Shows TensorFlow only these GPUs. Without any, it divides the CPU into `count` devices."""
    if physical:
        tf.config.set_visible_devices([physical[gpu] for gpu in gpus], "GPU")
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(physical[gpu], True)
    if count > 1 and not gpus:
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration() for _ in range(count)],
        )


def _set_up_threads(settings: Settings, share_of_cores: int) -> int:
    """Sizes TensorFlow's thread pools, and returns the threads of one op. The user's choice wins."""
    threading = tf.config.threading
    stated = threading.get_intra_op_parallelism_threads() or os.getenv("TF_NUM_INTRAOP_THREADS")
    threads = settings.intra or int(stated or 0) or min(share_of_cores, machine.usable_cores())
    if threads != machine.usable_cores() or settings.intra:
        threading.set_intra_op_parallelism_threads(threads)
    if settings.inter:
        threading.set_inter_op_parallelism_threads(settings.inter)
    return threads


def _gpu_warning(
    launch: Launch, device: str, gpus: tuple[int, ...], uuids: list[str] | None
) -> str | None:
    if gpus and uuids is None and launch.local_size > 1 and launch.binds_gpus:
        return (
            "NVIDIA's driver gave no UUIDs, so nothing has checked that the launcher's binding "
            "leaves each worker a GPU of its own. Update the driver, or show all GPUs to all workers."
        )
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if device == "auto" and not gpus and not hidden and nvml.gpus():
        return (
            "This host has an NVIDIA GPU that TensorFlow cannot use, so training runs on the CPU. "
            "Install tensorflow[and-cuda] (--verbose shows what is missing), or pass --device cpu."
        )
    return None
