"""Chooses the back end, and connects this process to the others."""

import importlib
import importlib.util
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from densedemo import console
from densedemo.comm.firewall.libraries import confine_nccl
from densedemo.errors import DenseDemoError
from densedemo.runtime import gpu_choice, loading, watchdog
from densedemo.runtime.launch import Launch
from densedemo.runtime.process import current_launch, this_process
from densedemo.runtime.settings import TRANSPORTS, Settings

if TYPE_CHECKING:
    from densedemo.comm.base import Communicator

# Each is a module of densedemo with a function `join(launch, devices, settings)`.
BACKENDS = {
    "mirrored": "comm.mirrored",
    "mpi": "comm.mpi",
    "horovod": "comm.horovod",
}


def join(settings: Settings, more_backends: Mapping[str, str] | None = None) -> "Communicator":
    """Loads TensorFlow, sets up this process's devices, and returns its connection to the job.

    TensorFlow's devices can be set up only once. So a later call returns the same communicator, and
    takes only the memory limit from its settings. `more_backends` adds to `BACKENDS`.
    """
    process = this_process()
    if not process.group:
        process.group = _connect(settings, {**BACKENDS, **(more_backends or {})})
    from densedemo.comm.base import Communicator  # It imports TensorFlow, which is loaded by now.

    comm = process.group
    assert isinstance(comm, Communicator)
    comm.devices = replace(comm.devices, memory_limit_gb=settings.memory_limit_gb)
    return comm


def _connect(settings: Settings, backends: Mapping[str, str]) -> "Communicator":
    launch = current_launch()
    backend = _choose_backend(launch, settings, backends)
    loading.load_tensorflow(settings.verbose)
    from densedemo.runtime import devices, ptx

    module = importlib.import_module(f"densedemo.{backends[backend]}")
    with watchdog.phase("waiting for the other workers to join", watchdog.Pace.BRIEF):
        with nullcontext() if settings.verbose else console.held_stderr():
            chosen = devices.configure(launch, settings, mirrored=backend == "mirrored")
        if chosen.gpus:
            confine_nccl(launch)
        if from_ptx := ptx.without_binaries(chosen.gpus):
            watchdog.extend_long_phases(ptx.COMPILE_SECONDS)
        # Joining is the first use of the GPU, so the driver may already compile there.
        with watchdog.phase("starting the GPUs, and joining") if from_ptx else nullcontext():
            comm: Communicator = module.join(launch, chosen, settings)
        if comm.process_count > 1 and (sentinel := this_process().sentinel):
            sentinel.link(comm)
        # Some workers, such as pods on one node, could not compare their GPUs before they joined.
        gpu_choice.check_distinct(comm.gather(lambda: chosen.gpu_uuid))
        slow_gpus = [gpu for gpus in comm.gather(lambda: from_ptx) for gpu in gpus]
    if slow_gpus and comm.is_first:
        console.warn(f"{ptx.describe(min(slow_gpus))}. To wait only once, {ptx.CURE}.")
    return comm


def _choose_backend(launch: Launch, settings: Settings, backends: Mapping[str, str]) -> str:
    """Returns the name of the back end, and refuses settings that do not go with it or the launcher."""
    backend = settings.backend
    if backend == "auto":
        if launch.by_horovodrun and importlib.util.find_spec("horovod"):
            backend = "horovod"
        else:
            backend = "mpi" if launch.launcher else "mirrored"
    if backend not in backends:
        raise DenseDemoError(f"unknown backend {backend!r}; choose from {', '.join(backends)}.")
    if settings.transport not in TRANSPORTS:
        raise DenseDemoError(
            f"unknown transport {settings.transport!r}; choose from {', '.join(TRANSPORTS)}."
        )
    if backend == "mirrored" and launch.size > 1:
        raise DenseDemoError(
            f"MirroredStrategy drives all devices from one process, but {launch.size} were "
            "launched. Start it without a launcher, or use run_sok_mpi or run_sok_horovod."
        )
    if backend != "mirrored" and settings.num_devices not in (None, 1):
        raise DenseDemoError(
            f"the {backend} backend has one device a process. Leave out --num_devices and "
            f"launch {settings.num_devices} processes, or use run_sok_mirrored."
        )
    return backend
