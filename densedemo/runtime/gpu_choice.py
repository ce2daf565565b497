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
from typing import Any

from densedemo.errors import DenseDemoError, SharedError
from densedemo.runtime.launch import Launch

_CURE = (
    "Start no more workers than GPUs, bind them so that each can have its own (under Slurm, see "
    "--gpu-bind), or pass --device cpu."
)
_SECONDS_BETWEEN_TRIES = 0.05


def read_uuids(count: int) -> list[str] | None:
    """Of the first `count` GPUs that CUDA shows this process; None if the driver cannot say.

    It creates no context, so it takes no memory on any GPU.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        read = driver.cuDeviceGetUuid_v2  # the first version gives all MIG slices their card's
    except (OSError, AttributeError):
        return None
    uuids = []
    for ordinal in range(count):
        device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
        if (
            driver.cuInit(0)
            or driver.cuDeviceGet(ctypes.byref(device), ordinal)
            or read(raw, device)
        ):
            return None
        uuids.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return uuids


def assign(seen: Sequence[Sequence[str]]) -> list[int]:
    """From the GPUs that each worker sees, the position of its own among them.

    In turn, each takes the first that is free. If none is, earlier workers move aside.
    """
    owners: dict[str, int] = {}

    def place(worker: int, tried: set[str]) -> bool:
        for gpu in sorted(seen[worker], key=lambda gpu: gpu in owners):
            if gpu not in tried:
                tried.add(gpu)
                if gpu not in owners or place(owners[gpu], tried):
                    owners[gpu] = worker
                    return True
        return False

    for worker in range(len(seen)):
        contested: set[str] = set()
        if not place(worker, contested):
            raise _too_few(seen, contested)
    own = {worker: gpu for gpu, worker in owners.items()}
    return [gpus.index(own[worker]) for worker, gpus in enumerate(seen)]


def _too_few(seen: Sequence[Sequence[str]], contested: set[str]) -> DenseDemoError:
    ranks = [str(rank) for rank, gpus in enumerate(seen) if contested.issuperset(gpus)]
    gpus = f"{len(contested)} GPU{'s' * (len(contested) != 1)}"
    if len(ranks) == len(seen):
        cause = f"this host has {gpus} for {len(seen)} workers"
    elif len(ranks) == 1:
        cause = f"the worker of local rank {ranks[0]} sees no GPU, but others on its host do"
    else:
        cause = f"the workers of local ranks {', '.join(ranks)} see {gpus} between them"
    return DenseDemoError(f"{cause}. {_CURE}")


def check_distinct(uuids: Sequence[str | None]) -> None:
    """Takes each worker's GPU, where it is known. Every worker has the same list."""
    for rank, gpu in enumerate(uuids):
        if gpu and (first := uuids.index(gpu)) != rank:
            raise SharedError(f"workers {first} and {rank} both took {gpu}. {_CURE}")


def gather_on_host(launch: Launch, value: Any, seconds: float) -> list[Any] | None:
    """The JSON `value` of each of this host's workers, by local rank.

    None if they do not all meet in time, as when each has a network namespace of its own.
    """
    if launch.local_size == 1:
        return [value]
    if not (launch.job or launch.addresses):
        return None
    job = os.getuid(), launch.job, os.environ.get("SLURM_STEP_ID"), launch.addresses
    host = launch.own_host() if launch.addresses else None
    address = f"\0densedemo-gpus-{hashlib.sha256(repr((job, host)).encode()).hexdigest()[:32]}"
    meet = _ask if launch.local_rank else _collect
    try:
        return meet(address, launch, value, time.monotonic() + seconds)
    except (OSError, ValueError):  # a timeout, or a worker that left without a word
        return None


def _collect(address: str, launch: Launch, value: Any, deadline: float) -> list[Any]:
    values, guests = {0: value}, []
    with ExitStack() as stack:
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(address)
        server.listen(launch.local_size)
        while len(values) < launch.local_size:
            server.settimeout(_seconds_until(deadline))
            guests.append(guest := stack.enter_context(server.accept()[0]))
            rank, values[rank] = _receive(guest, deadline)
        everyone = [values[rank] for rank in range(launch.local_size)]
        for guest in guests:
            with suppress(OSError):  # one that gave up must not keep the answer from the rest
                _send(guest, everyone)
    return everyone


def _ask(address: str, launch: Launch, value: Any, deadline: float) -> list[Any]:
    with socket.socket(socket.AF_UNIX) as connection:
        while connection.connect_ex(address):
            time.sleep(min(_SECONDS_BETWEEN_TRIES, _seconds_until(deadline)))
        _send(connection, [launch.local_rank, value])
        return _receive(connection, deadline)


def _send(connection: socket.socket, message: list[Any]) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket, deadline: float) -> list[Any]:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    if struct.unpack("iII", peer)[1] != os.geteuid():  # an abstract socket has no permissions
        raise PermissionError("the peer is another user's process")
    connection.settimeout(_seconds_until(deadline))
    with connection.makefile("rb") as stream:
        return list(json.loads(stream.readline()))


def _seconds_until(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds
