"""Starts MPI behind the firewall. It needs no TensorFlow, so the converters can use it too."""

import os
from itertools import chain
from typing import TYPE_CHECKING

from densedemo.comm.firewall import addresses
from densedemo.comm.firewall.firewall import Firewall
from densedemo.comm.firewall.libraries import confining_mpi_and_gloo
from densedemo.errors import DenseDemoError
from densedemo.runtime.launch import Launch

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def join_mpi(launch: Launch, firewall: Firewall) -> "Intracomm":
    """Starts MPI, has the firewall admit the hosts of its ranks, and returns MPI's world."""
    if launch.launcher == "gloo":
        raise DenseDemoError(
            "this runner finds its peers through MPI, but was started by horovodrun --gloo. "
            "Start it with mpiexec, or use run_sok_horovod."
        )
    if not launch.is_on_one_host:  # Only MPI's own ports can bring the peers' addresses.
        firewall.admit(addresses.EVERYONE)
    world: Intracomm
    with firewall.covering("MPI", lambda: world.Iprobe()), confining_mpi_and_gloo(launch):
        world = _start_mpi()
    if world.size != launch.size:
        raise DenseDemoError(
            f"the launcher started {launch.size} processes, but mpi4py sees {world.size}: they "
            "belong to different MPI installations. Use the mpiexec of the MPI that mpi4py loads, "
            "or `srun --mpi=pmix`."
        )
    firewall.admit(chain(*world.allgather(addresses.of_this_host())))
    world.Barrier()  # Here MPI accepts the connections that were still waiting.
    firewall.drop_strangers()
    return world


def _start_mpi() -> "Intracomm":
    os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")  # A waiting rank frees its core.
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        raise DenseDemoError(
            f"MPI cannot be used from Python ({str(error).splitlines()[0]}). Run `make setup`, or "
            "install an MPI (Debian: openmpi-bin libopenmpi-dev) and `pip install mpi4py`."
        ) from error
    return MPI.COMM_WORLD
