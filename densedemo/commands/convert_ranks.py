"""Shares one conversion among the ranks of an MPI job."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from typing import cast

import psutil

from densedemo.comm.firewall.firewall import Firewall
from densedemo.comm.mpi_world import join_mpi
from densedemo.data.converters.workers import Workers
from densedemo.runtime.launch import Launch

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK")


@contextmanager
def converting_workers(command: str) -> Iterator[Workers | None]:
    """Yields who converts. Under `mpiexec` the first rank has all others work, and they then get None.

    Ranks that were given different commands each convert by themselves.
    """
    launch = Launch.detect() if _was_started_by_mpi() else Launch()
    if launch.size == 1:
        yield Workers()
        return
    world = join_mpi(launch, Firewall())
    if len(set(world.allgather(command))) > 1:
        yield Workers()
        return
    from mpi4py.futures import MPICommExecutor

    with MPICommExecutor(world) as entered:
        if not (ranks := cast(Executor | None, entered)):
            yield None
            return
        try:
            yield Workers(ranks=ranks)
        finally:
            ranks.shutdown(cancel_futures=True)


def _was_started_by_mpi() -> bool:
    """Returns whether this process is a rank itself. One that a rank has started would wait for ever."""
    if "mpi4py.MPI" in sys.modules or not any(name in os.environ for name in _RANK_VARIABLES):
        return False
    with suppress(psutil.Error):
        return not any(name in psutil.Process(os.getppid()).environ() for name in _RANK_VARIABLES)
    return True  # The parent is a launcher that runs as another user.
