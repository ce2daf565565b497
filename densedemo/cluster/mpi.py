"""Starts MultiWorkerMirroredStrategy under mpiexec: hosts and ports are agreed through MPI."""

import os
import socket
from typing import Any

from densedemo.cluster.base import Cluster
from densedemo.cluster.devices import Devices
from densedemo.cluster.launch import Launch
from densedemo.cluster.mpi_transport import MpiTransportCluster
from densedemo.cluster.multiworker import MultiWorkerCluster
from densedemo.errors import DenseDemoError


def join(launch: Launch, devices: Devices, transport: str) -> Cluster:
    if transport == "mpi" and devices.gpus:
        raise DenseDemoError("--transport=mpi is for the CPU. Leave it out, or pass --device cpu.")
    world = _world(launch) if launch.launcher else None
    if world is None or launch.size == 1:
        return MultiWorkerCluster(devices, 0, [])
    if devices.gpus or transport == "tensorflow":
        return MultiWorkerCluster(devices, launch.rank, _agree_on_addresses(world))
    return MpiTransportCluster(devices, _agree_on_addresses(world), world)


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
            f"mpiexec started {launch.size} processes, but mpi4py sees {world.size}: they belong "
            "to different MPI installations. Use the mpiexec of the MPI that mpi4py loads."
        )
    return world


def _agree_on_addresses(world: Any) -> list[str]:
    # Each holds its port until all have one, so that no two on a host get the same.
    with socket.socket() as holder:
        holder.bind(("", 0))
        everyone = world.allgather((socket.gethostname(), holder.getsockname()[1]))
    hosts = {host for host, _ in everyone}
    if len(hosts) == 1:
        everyone, hosts = [("localhost", port) for _, port in everyone], {"localhost"}
    # gRPC would send even these connections to an HTTP proxy.
    unproxied = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy", "")  # noqa: SIM112
    os.environ["no_grpc_proxy"] = ",".join(filter(None, [unproxied, *sorted(hosts)]))  # noqa: SIM112
    return [f"{host}:{port}" for host, port in everyone]
