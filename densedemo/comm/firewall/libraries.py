"""Settings under which Open MPI, Gloo and NCCL open no port to other hosts, for a job on one host."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from densedemo.runtime.launch import Launch

_WHILE_STARTING = {
    "OMPI_MCA_btl": "self,vader",  # This is shared memory. TCP would listen on all interfaces.
    "OMPI_MCA_pml": "ob1",  # UCX and libfabric have listeners of their own.
    "OMPI_MCA_ess_singleton_isolated": "1",  # A lone rank would start a daemon that listens.
    "HOROVOD_GLOO_IFACE": "lo",
}


def confine_nccl(launch: Launch) -> None:
    """Keeps NCCL on loopback. The setting stays, because NCCL reads it only at its first collective."""
    if launch.is_on_one_host:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"


def confining_mpi_and_gloo(launch: Launch) -> AbstractContextManager[None]:
    """Returns the block in which to start MPI or Gloo.

    The launcher's own values come back after it, because `Launch` recognises horovodrun by them.
    """
    return environment(_WHILE_STARTING if launch.is_on_one_host else {})


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets these variables inside the block, so that no later child process inherits them."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
