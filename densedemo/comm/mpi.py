"""Starts MultiWorkerMirroredStrategy, with hosts and ports agreed through MPI or from TF_CONFIG."""

import os
from typing import Any

from densedemo import console
from densedemo.comm.base import Communicator
from densedemo.comm.mpi_transport import MpiTransportCommunicator
from densedemo.comm.multiworker import MultiWorkerCommunicator, start_strategy
from densedemo.comm.nccl import library
from densedemo.comm.nccl.communicator import NcclCommunicator
from densedemo.comm.ports import reserved_port, unproxied
from densedemo.errors import DenseDemoError, SharedError
from densedemo.runtime import watchdog
from densedemo.runtime.devices import Devices
from densedemo.runtime.launch import Launch
from densedemo.runtime.settings import Settings


def join(launch: Launch, devices: Devices, settings: Settings) -> Communicator:
    transport = settings.transport
    if launch.addresses and transport == "mpi":
        raise DenseDemoError("--transport=mpi needs mpiexec or srun, not TF_CONFIG. Leave it out.")
    world = _world(launch) if launch.launcher and not launch.addresses else None
    strategy = _connect(launch, devices, world)
    if launch.size == 1:
        return MultiWorkerCommunicator(devices, strategy)
    if transport == "nccl" or (transport == "auto" and devices.gpus):
        hosts = MultiWorkerCommunicator(devices, strategy, hosts_only=True)
        if comm := _over_nccl(hosts, is_required=transport == "nccl"):
            return comm
    if world is None or transport == "tensorflow":
        return MultiWorkerCommunicator(devices, strategy)
    return MpiTransportCommunicator(devices, strategy, world)


def _connect(launch: Launch, devices: Devices, world: Any) -> Any:
    if launch.size == 1:
        return start_strategy(devices, 0, [])
    if launch.addresses:
        return start_strategy(devices, launch.rank, unproxied(launch.addresses))
    with reserved_port() as port:  # until the strategy's gRPC server listens on it
        addresses = _gather_addresses(launch, world, port)
        return start_strategy(devices, launch.rank, unproxied(addresses))


def _over_nccl(hosts: MultiWorkerCommunicator, is_required: bool) -> Communicator | None:
    """None if the ops cannot be had. An NCCL that is there and fails is an error in any case."""
    announce = console.info if hosts.is_first else lambda _: None
    try:
        with watchdog.phase("building the NCCL ops"):
            ops = hosts.collectively(lambda: library.load(hosts.devices, announce))
    except SharedError as error:
        if is_required:
            raise SharedError(
                f"the nccl transport is not available: {error}. Leave it out."
            ) from error
        announce(f"Keys and vectors go through the hosts, for want of the NCCL ops: {error}.")
        return None
    try:
        return NcclCommunicator(hosts, ops)
    except SharedError as error:
        raise SharedError(
            f"the GPUs cannot exchange data: {error}. --transport=mpi goes through the hosts, and "
            "so does --transport=tensorflow under TF_CONFIG."
        ) from error


def _world(launch: Launch) -> Any:
    if launch.launcher == "gloo":
        raise DenseDemoError(
            "this runner finds its peers through MPI, but was started by horovodrun --gloo. "
            "Start it with mpiexec, or use run_sok_horovod."
        )
    os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")  # a waiting rank frees its core
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        raise DenseDemoError(
            f"MPI cannot be used from Python ({str(error).splitlines()[0]}). Run `make setup`, or "
            "install an MPI (Debian: openmpi-bin libopenmpi-dev) and `pip install mpi4py`."
        ) from error
    world = MPI.COMM_WORLD
    if world.size != launch.size:
        raise DenseDemoError(
            f"the launcher started {launch.size} processes, but mpi4py sees {world.size}: they "
            "belong to different MPI installations. Use the mpiexec of the MPI that mpi4py loads, "
            "or `srun --mpi=pmix`."
        )
    return world


def _gather_addresses(launch: Launch, world: Any, own_port: int) -> list[str]:
    everyone = world.allgather((launch.own_host(), own_port))
    local = len({host for host, _ in everyone}) == 1
    return [f"{'localhost' if local else host}:{port}" for host, port in everyone]
