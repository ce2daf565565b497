"""A worker's side of `sentinel.py`: starts the sentinel, reports to it, and links it to the others."""

import json
import mmap
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import IO

from densedemo import console
from densedemo.runtime import sentinel
from densedemo.runtime.group import ProcessGroup
from densedemo.runtime.launch import Launch, split_address
from densedemo.runtime.sentinel import STATUS, Pace

_CONNECT_SECONDS = 10
_RANK_DIGITS = 8  # in the greeting with which a worker connects to the first


class SentinelClient:
    """Starts a sentinel beside this process, and keeps its status in memory that the two share."""

    def __init__(self, launch: Launch, timeout: float, phase: str, pace: Pace) -> None:
        self.pid = os.getpid()
        self.timeout = timeout
        self.step = -1
        self.allowance = 0
        self._launch = launch
        self._reports = 0
        self._control, sentinels_end = socket.socketpair()
        settings = sentinel.Settings(
            self.pid,
            launch.rank,
            launch.size,
            timeout,
            launch.shares_output,
            _launcher_pid(launch),
            _peer_addresses(launch),
            launch.name,
        )
        with sentinels_end, _anonymous_file() as file:
            file.truncate(STATUS.size)
            self.memory = mmap.mmap(file.fileno(), STATUS.size)
            self.report(phase, pace)
            shared = file.fileno(), sentinels_end.fileno()
            script = [sys.executable, "-I", "-S", sentinel.__file__, json.dumps(asdict(settings))]
            self._process = subprocess.Popen(
                [*script, *map(str, shared)], stdin=subprocess.DEVNULL, pass_fds=shared
            )
        threading.Thread(target=self._exit_when_told, name="densedemo-watch", daemon=True).start()

    def report(self, phase: str, pace: Pace) -> None:
        """Tells the sentinel which phase this process is in. Every report counts as progress."""
        self._reports += 1
        self.phase, self.pace = phase, pace
        self.memory[:] = STATUS.pack(self._reports, self.step, pace, phase.encode(), self.allowance)

    def close(self, failed: bool) -> None:
        """Tells the sentinel that this process is about to leave on purpose, and lets it end."""
        self.report(self.phase, Pace.FAILED if failed else Pace.ENDED)
        with suppress(OSError, subprocess.TimeoutExpired):
            self._control.shutdown(socket.SHUT_WR)
            self._process.wait(1)

    def link(self, group: ProcessGroup) -> None:
        """Connects every sentinel to the first one, through a port that is open only meanwhile.

        It is a collective. The workers make the connections, and hand them to their sentinels.
        """
        hosts = group.gather(self._launch.own_host)
        on_one_host = len(set(hosts)) == 1
        with ExitStack() as stack:
            invitation = None
            if group.is_first:
                address = "127.0.0.1" if on_one_host else "", 0
                server = stack.enter_context(socket.create_server(address, backlog=len(hosts) + 16))
                invitation = server.getsockname()[1], secrets.token_hex(8)
            port, token = group.on_first(lambda: invitation)

            peers: dict[int, socket.socket] = {}
            failure = None
            if not group.is_first:
                try:
                    address = "127.0.0.1" if on_one_host else hosts[0], port
                    peers[0] = socket.create_connection(address, _CONNECT_SECONDS)
                    stack.enter_context(peers[0])
                    peers[0].sendall(f"{token}{group.process_index:0{_RANK_DIGITS}d}".encode())
                except OSError as error:
                    failure = (
                        f"worker {group.process_index} cannot reach {hosts[0]}:{port} ({error})"
                    )
            if failures := list(filter(None, group.gather(lambda: failure))):
                if group.is_first:
                    console.warn(
                        "Each worker keeps the timeout alone, and cannot tell a slow peer from a lost "
                        f"one: {failures[0]}. Set DENSEDEMO_INTERFACE to the hosts' common network."
                    )
                return

            while group.is_first and len(peers) < len(hosts) - 1:
                connection = stack.enter_context(server.accept()[0])
                connection.settimeout(_CONNECT_SECONDS)
                with suppress(OSError):
                    greeting = connection.recv(len(token) + _RANK_DIGITS)
                    if greeting.startswith(token.encode()):
                        peers[int(greeting[len(token) :])] = connection
            group.barrier()  # No heartbeat may arrive before its greeting has been read.
            for rank, connection in peers.items():
                socket.send_fds(self._control, [rank.to_bytes(4, "little")], [connection.fileno()])

    def _exit_when_told(self) -> None:
        with suppress(OSError):
            if self._control.recv(1):
                os._exit(1)


def _launcher_pid(launch: Launch) -> int | None:
    """Returns the id of the Open MPI process that started this one, perhaps through wrappers."""
    pid = os.getppid()
    with suppress(OSError):
        while launch.launcher == "openmpi" and pid > 1:
            name, parent = sentinel.name_and_parent(pid)
            if name in sentinel.LAUNCHERS:
                return pid
            pid = parent
    return None


def _peer_addresses(launch: Launch) -> list[sentinel.Address]:
    """Returns where each worker accepts connections once it has started, if that can be known."""
    if launch.addresses:
        return list(map(split_address, launch.addresses))
    if launch.job and launch.is_on_one_host:
        return [f"\0densedemo-{launch.job[-60:]}-{rank}" for rank in range(launch.size)]
    return []


def _anonymous_file() -> IO[bytes]:
    """Returns a file without a name. It lies in memory if it can, so that a full disk does no harm."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("densedemo"), "r+b")
    return tempfile.TemporaryFile()
