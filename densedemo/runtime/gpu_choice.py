"""Gives each worker of a host a GPU of its own. Nothing here imports TensorFlow.

A GPU's number says nothing about which one it is: under control groups, every task's first GPU is
number 0. Nor does a local rank say who else sees it. So the workers of a host tell each other the
UUIDs that they see, and all work out the same assignment. They do so over a local socket, because
TensorFlow's and Horovod's collectives start only once the devices are fixed.
"""

import ctypes
import hashlib
import json
import os
import socket
import struct
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from densedemo.errors import DenseDemoError, SharedError
from densedemo.runtime.launch import Launch

T = TypeVar("T")
_CURE = (
    "Start no more workers than GPUs, bind them so that each can have its own (under Slurm, see "
    "--gpu-bind), or pass --device cpu."
)
_SECONDS_BETWEEN_TRIES = 0.05


def read_uuids(count: int) -> list[str] | None:
    """Returns the UUIDs of the first `count` GPUs that CUDA shows, or None if the driver cannot say.

    It creates no CUDA context, so it takes no memory on any GPU.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        read = driver.cuDeviceGetUuid_v2  # Version 1 gives all MIG slices their card's UUID.
    except (OSError, AttributeError):
        return None
    uuids = []
    for ordinal in range(count):
        device = ctypes.c_int()
        raw = ctypes.create_string_buffer(16)
        if (
            driver.cuInit(0)
            or driver.cuDeviceGet(ctypes.byref(device), ordinal)
            or read(raw, device)
        ):
            return None
        uuids.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return uuids


def assign(visible: Sequence[Sequence[str]]) -> list[int]:
    """Returns each worker's GPU, as a position among the `visible` ones of that worker.

    In turn, each worker takes the first that is free. If none is, earlier workers move aside.
    """
    owners: dict[str, int] = {}

    def place(worker: int, tried: set[str]) -> bool:
        for gpu in sorted(visible[worker], key=lambda gpu: gpu in owners):
            if gpu not in tried:
                tried.add(gpu)
                if gpu not in owners or place(owners[gpu], tried):
                    owners[gpu] = worker
                    return True
        return False

    for worker in range(len(visible)):
        contested: set[str] = set()
        if not place(worker, contested):
            raise _too_few(visible, contested)
    assigned = {worker: gpu for gpu, worker in owners.items()}
    return [gpus.index(assigned[worker]) for worker, gpus in enumerate(visible)]


def count_gpus(count: int) -> str:
    """Returns a count for a message, such as "1 GPU" or "4 GPUs"."""
    return "1 GPU" if count == 1 else f"{count} GPUs"


def _too_few(visible: Sequence[Sequence[str]], contested: set[str]) -> DenseDemoError:
    """Returns the error that names the workers which have only the `contested` GPUs between them."""
    ranks = [str(rank) for rank, gpus in enumerate(visible) if contested.issuperset(gpus)]
    gpus = count_gpus(len(contested))
    if len(ranks) == len(visible):
        cause = f"this host has {gpus} for {len(visible)} workers"
    elif len(ranks) == 1:
        cause = f"the worker of local rank {ranks[0]} sees no GPU, but others on its host do"
    else:
        cause = f"the workers of local ranks {', '.join(ranks)} see {gpus} between them"
    return DenseDemoError(f"{cause}. {_CURE}")


def check_distinct(uuids: Sequence[str | None]) -> None:
    """Refuses two workers on one GPU. All workers pass the same list, with None for an unknown GPU."""
    for rank, gpu in enumerate(uuids):
        if gpu and (first := uuids.index(gpu)) != rank:
            raise SharedError(f"workers {first} and {rank} both took {gpu}. {_CURE}")


def gather_on_host(launch: Launch, value: T, seconds: float) -> list[T] | None:
    """Returns the `value` of each of this host's workers, by local rank. Values travel as JSON.

    It returns None if they do not all meet in time, as when each has a network namespace of its own.
    """
    if launch.local_size == 1:
        return [value]
    if not (launch.job or launch.addresses):
        return None
    job = os.getuid(), launch.job, os.environ.get("SLURM_STEP_ID"), launch.addresses
    host = launch.own_host() if launch.addresses else None
    address = f"\0densedemo-gpus-{hashlib.sha256(repr((job, host)).encode()).hexdigest()[:32]}"
    meet = _send_to_first if launch.local_rank else _collect_on_first
    try:
        return meet(address, launch, value, time.monotonic() + seconds)
    except (OSError, ValueError):  # The time is up, or a worker has left without a word.
        return None


def _collect_on_first(address: str, launch: Launch, value: T, deadline: float) -> list[T]:
    values = {0: value}
    connections = []
    with ExitStack() as stack:
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(address)
        server.listen(launch.local_size)
        while len(values) < launch.local_size:
            server.settimeout(_seconds_until(deadline))
            connection = stack.enter_context(server.accept()[0])
            connections.append(connection)
            rank, values[rank] = _receive(connection, deadline)
        everyone = [values[rank] for rank in range(launch.local_size)]
        for connection in connections:
            with suppress(OSError):  # A worker that gave up must not hold up the rest.
                _send(connection, everyone)
    return everyone


def _send_to_first(address: str, launch: Launch, value: T, deadline: float) -> list[T]:
    with socket.socket(socket.AF_UNIX) as connection:
        while connection.connect_ex(address):
            time.sleep(min(_SECONDS_BETWEEN_TRIES, _seconds_until(deadline)))
        _send(connection, [launch.local_rank, value])
        return _receive(connection, deadline)


def _send(connection: socket.socket, message: object) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket, deadline: float) -> list[Any]:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    if struct.unpack("iII", peer)[1] != os.geteuid():  # An abstract socket has no permissions.
        raise PermissionError("the peer is another user's process")
    connection.settimeout(_seconds_until(deadline))
    with connection.makefile("rb") as stream:
        return list(json.loads(stream.readline()))


def _seconds_until(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds
