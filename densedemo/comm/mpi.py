"""The `mpi` back end: MultiWorkerMirroredStrategy, whose workers meet through MPI or TF_CONFIG."""

from itertools import chain
from typing import TYPE_CHECKING

import tensorflow as tf

from densedemo import console
from densedemo.comm.base import Communicator
from densedemo.comm.firewall import addresses
from densedemo.comm.firewall.firewall import Firewall
from densedemo.comm.firewall.follower import following
from densedemo.comm.mpi_transport import MpiTransportCommunicator
from densedemo.comm.mpi_world import join_mpi
from densedemo.comm.multiworker import MultiWorkerCommunicator, start_strategy
from densedemo.comm.nccl import library
from densedemo.comm.nccl.communicator import NcclCommunicator
from densedemo.comm.ports import unproxied
from densedemo.errors import DenseDemoError, SharedError
from densedemo.runtime import watchdog
from densedemo.runtime.devices import Devices
from densedemo.runtime.launch import Launch, split_address
from densedemo.runtime.settings import Settings

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def join(launch: Launch, devices: Devices, settings: Settings) -> Communicator:
    """Starts the strategy behind the firewall, and returns the communicator."""
    transport = settings.transport
    if launch.addresses and transport == "mpi":
        raise DenseDemoError("--transport=mpi needs mpiexec or srun, not TF_CONFIG. Leave it out.")
    firewall = Firewall()
    world = join_mpi(launch, firewall) if launch.launcher and not launch.addresses else None
    if launch.size == 1:
        return MultiWorkerCommunicator(devices, start_strategy(devices, 0, []))
    if world is None:
        return _join_by_tf_config(launch, devices, transport, firewall)
    with firewall.grpc_port() as port:
        strategy = start_strategy(devices, launch.rank, _gather_addresses(launch, world, port))
    return _for_transport(devices, strategy, transport, world)


def _join_by_tf_config(
    launch: Launch, devices: Devices, transport: str, firewall: Firewall
) -> Communicator:
    """Joins without MPI. The firewall goes by the workers' names until they have told their addresses."""
    _, port = split_address(launch.addresses[launch.rank])
    with firewall.grpc_port(port), following(firewall, launch.addresses, watchdog.timeout() / 2):
        strategy = start_strategy(devices, launch.rank, unproxied(launch.addresses))
        comm = _for_transport(devices, strategy, transport, world=None)
        peers = comm.gather(addresses.of_this_host)
    firewall.admit(chain(*peers))
    return comm


def _for_transport(
    devices: Devices, strategy: tf.distribute.Strategy, transport: str, world: "Intracomm | None"
) -> Communicator:
    """Returns the communicator that moves data as `transport` says."""
    if transport == "nccl" or (transport == "auto" and devices.gpus):
        hosts = MultiWorkerCommunicator(devices, strategy, hosts_only=True)
        if comm := _over_nccl(hosts, is_required=transport == "nccl"):
            return comm
    if world is None or transport == "tensorflow":
        return MultiWorkerCommunicator(devices, strategy)
    return MpiTransportCommunicator(devices, strategy, world)


def _over_nccl(hosts: MultiWorkerCommunicator, is_required: bool) -> Communicator | None:
    """Returns the NCCL communicator, or None if its ops cannot be had and are not required.

    An NCCL that is there and fails is an error in any case.
    """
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


def _gather_addresses(launch: Launch, world: "Intracomm", own_port: int) -> list[str]:
    """Returns the `host:port` of every worker's gRPC server."""
    everyone = world.allgather((launch.own_host(), own_port))
    local = len({host for host, _ in everyone}) == 1
    return unproxied([f"{'localhost' if local else host}:{port}" for host, port in everyone])
