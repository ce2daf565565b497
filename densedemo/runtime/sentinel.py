"""The small process beside each worker that ends the job when a worker dies, freezes or hangs.

A thread could not do this: it stops with its process, and with any call that holds Python's lock.
The worker keeps its step and phase in shared memory. The first worker's sentinel hears from all the
others, and judges the whole job. `sentinel_client.py` starts this file as a script, without site
packages, so it imports only the standard library.
"""

import enum
import json
import mmap
import os
import selectors
import signal
import socket
import struct
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

Address = str | tuple[str, int]  # of a local socket, or a host and a port
STATUS = struct.Struct("<QqB120sI")  # a `Status` in shared memory
LAUNCHERS = ("mpiexec", "mpirun", "orterun", "orted", "prterun", "prted")
_LONG_PHASE_TIMEOUTS = 10
_LONG_PHASE_LEAST_SECONDS = 600.0
# A launcher or a terminal sends these to a whole job. The sentinel must outlive its worker.
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT)


class Pace(enum.IntEnum):
    """How long a phase may last before the job counts as hung."""

    BRIEF = 0  # must end within the timeout
    LONG = 1  # may take much longer, while all workers are alive
    FREE = 2  # the user's own code: no limit, unless another worker waits for it
    LEAVING = 3  # waits for the others to end too
    ENDED = 4
    FAILED = 5  # has failed, and has printed why
    SUSPECTS_PEER = 6  # a collective has failed, so a peer that seems lost need not be waited for


class Status(NamedTuple):
    """Where a worker is, as it last reported."""

    reports: int  # counts the worker's reports of progress
    step: int  # -1 outside training
    pace: int
    phase: str
    allowance: int  # seconds that a long phase may take beyond its usual limit

    def __str__(self) -> str:
        return (f"at step {self.step}, " if self.step >= 0 else "") + f'in phase "{self.phase}"'


@dataclass
class Settings:
    """What a worker tells its sentinel as it starts it."""

    pid: int
    rank: int
    size: int
    timeout: float
    shares_output: bool  # whether the workers print to one place, so that only one should report
    launcher: int | None  # the id of mpiexec, or of its daemon on this host
    addresses: list[Address]  # by rank, where a worker that has started accepts a connection
    name: str  # of this process, in messages


@dataclass
class Peer:
    """The sentinel of another worker, and the last that was heard from it."""

    rank: int
    connection: socket.socket
    heard_at: float
    status: Status | None = None
    unread: bytes = b""


class Sentinel:
    """Watches one worker through `memory`, and talks to it through the socket `control`."""

    def __init__(self, settings: Settings, memory: mmap.mmap, control: socket.socket) -> None:
        self.settings, self.memory, self.control = settings, memory, control
        # This is early enough for the launcher to have ended the job when the timeout is up.
        self.stall_limit = max(settings.timeout - 3, 0.6 * settings.timeout)
        self.tick = min(1.0, settings.timeout / 20)
        self.peers: dict[int, Peer] = {}
        self.now = self.running_at = self.progressed_at = self.reported_at = 0.0
        self.reports = 0
        self.was_signalled = False
        self.selector = selectors.DefaultSelector()
        self.selector.register(control, selectors.EVENT_READ)

    def run(self) -> NoReturn:
        for number in _ENDING_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "was_signalled", True))
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        while True:
            started = time.monotonic()
            events = self.selector.select(self.tick)
            # The clock stands still while the whole job is suspended.
            self.now += min(time.monotonic() - started, 2 * self.tick)
            for key, _ in events:
                if key.data:
                    self.read_peer(key.data)
                else:
                    self.read_worker()
            if self.now - self.reported_at >= self.tick / 2:
                self.reported_at = self.now
                self.broadcast({"status": self.status()})
                self.check_worker()
                self.check_peers()
                self.check_progress()

    def status(self) -> Status:
        reports, step, pace, phase, allowance = STATUS.unpack(self.memory[: STATUS.size])
        return Status(reports, step, pace, phase.rstrip(b"\0").decode(errors="replace"), allowance)

    def read_worker(self) -> None:
        """Takes over a connection to a peer. The worker sends nothing else, and closes its end as it goes."""
        try:
            message, descriptors, _, _ = socket.recv_fds(self.control, 4, 1)
        except OSError:
            message = b""
        if not message:
            self.worker_has_gone()
        rank = int.from_bytes(message, "little")
        peer = Peer(rank, socket.socket(fileno=descriptors[0]), self.now)
        peer.connection.setblocking(False)
        self.peers[peer.rank] = peer
        self.selector.register(peer.connection, selectors.EVENT_READ, peer)

    def worker_has_gone(self) -> NoReturn:
        """Tells the peers how the worker has left, and exits."""
        status = self.status()
        name = self.settings.name
        if status.pace == Pace.ENDED:
            self.broadcast({"status": status})
        elif status.pace == Pace.FAILED:
            self.broadcast({"end": f"{name} failed {status}; its log says why.", "grace": 2})
        else:
            verdict = f"{name} died {status}. It crashed or was killed, perhaps for lack of memory."
            if not self.was_signalled:  # Otherwise the launcher or the user is ending the job.
                _print_error(verdict)
            self.broadcast({"end": verdict, "grace": 0})
        if self.peers:
            time.sleep(0.05)  # Closing with unread data would reset the connections.
        sys.exit(0)

    def read_peer(self, peer: Peer) -> None:
        """Reads a peer's messages, each of which is a status or the verdict that ends the job."""
        try:
            data = peer.connection.recv(1 << 16)
        except OSError:
            data = b""
        *lines, peer.unread = (peer.unread + data).split(b"\n")
        peer.heard_at = self.now
        for message in map(json.loads, lines):
            if "end" in message:
                self.end_job(message["end"], message["grace"], announces=False)
            peer.status = Status(*message["status"])
        if peer.status and peer.status.pace == Pace.ENDED:
            self.selector.unregister(self.peers.pop(peer.rank).connection)
        elif not data:
            self.end_job(
                f"worker {peer.rank} is gone{_last_seen(peer)}.", announces=self.settings.rank < 2
            )

    def broadcast(self, message: dict[str, object]) -> None:
        for peer in self.peers.values():
            with suppress(OSError):
                peer.connection.send(json.dumps(message).encode() + b"\n")

    def check_worker(self) -> None:
        """Notices if the worker has died, or has been stopped for too long."""
        if os.getppid() != self.settings.pid:  # A child of it may still hold its end open.
            self.worker_has_gone()
        if not self.worker_is_stopped():
            self.running_at = self.now
        elif self.now - self.running_at >= self.silence_limit() + self.tick:
            self.end_job(f"{self.settings.name} is frozen {self.status()}. {self.why_ended()}")

    def peer_is_suspected(self) -> bool:
        statuses = [self.status(), *(peer.status for peer in self.peers.values())]
        return any(status and status.pace == Pace.SUSPECTS_PEER for status in statuses)

    def silence_limit(self) -> float:
        """Returns how long a worker may show no life. It is less than the job may stall, so it is named."""
        return 4 * self.tick if self.peer_is_suspected() else self.stall_limit - 3 * self.tick

    def worker_is_stopped(self) -> bool:
        with suppress(OSError), open(f"/proc/{self.settings.pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] == "T"
        return False

    def check_peers(self) -> None:
        for peer in self.peers.values():
            if self.now - peer.heard_at >= self.silence_limit():
                self.end_job(
                    f"worker {peer.rank} does not answer{_last_seen(peer)}. Its host is frozen, "
                    f"down or cut off. {self.why_ended()}",
                    host_is_lost=True,
                )

    def check_progress(self) -> None:
        """Ends a job that has stalled for too long. Among linked sentinels, only the first judges that."""
        if self.settings.rank and self.peers:
            self.progressed_at = self.now
            return
        known = {peer.rank: peer.status for peer in self.peers.values() if peer.status}
        known[self.settings.rank] = self.status()
        reports = sum(status.reports for status in known.values())
        paces = {status.pace for status in known.values()}
        if reports != self.reports or not paces & {Pace.BRIEF, Pace.LONG}:
            self.reports = reports
            self.progressed_at = self.now
        longest = max(_LONG_PHASE_TIMEOUTS * self.settings.timeout, _LONG_PHASE_LEAST_SECONDS)
        longest += max(status.allowance for status in known.values())
        slow = bool(paces & {Pace.LONG, Pace.FREE})
        if self.now - self.progressed_at < (longest if slow else self.stall_limit):
            return
        groups: dict[str, list[int]] = {}
        for rank, status in sorted(known.items()):
            groups.setdefault(str(status), []).append(rank)
        places = [f"{_name_workers(ranks)} {where}" for where, ranks in groups.items()]
        if absent := self.absent_ranks():
            places.append(f"{_name_workers(absent)} never arrived")
        self.end_job(f"the job makes no progress: {'; '.join(places)}. {self.why_ended()}")

    def absent_ranks(self) -> list[int]:
        """Returns the workers that have not started. Once the workers have met, there are none."""
        if self.peers:
            return []
        missing = []
        deadline = time.monotonic() + 1
        for rank, address in enumerate(self.settings.addresses):
            if rank != self.settings.rank and time.monotonic() < deadline:
                local = isinstance(address, str)
                with socket.socket(socket.AF_UNIX if local else socket.AF_INET) as probe:
                    probe.settimeout(0.3)
                    try:
                        probe.connect(address if local else tuple(address))
                    except OSError:
                        missing.append(rank)
        return missing

    def why_ended(self) -> str:
        if self.peer_is_suspected():
            return "The connection between the workers has broken."
        return f"The job was ended to keep --timeout={self.settings.timeout:g}."

    def end_job(
        self, verdict: str, grace: float = 0, announces: bool = True, host_is_lost: bool = False
    ) -> NoReturn:
        """Tells the peers, and ends the worker unless it leaves by itself within `grace` seconds.

        Where the workers print to one place, only the sentinel that `announces` prints the verdict.
        """
        self.broadcast({"end": verdict, "grace": grace})
        if grace and self.wait_for_worker(grace):
            sys.exit(0)
        if announces or not self.settings.shares_output:
            _print_error(verdict)
        elif self.worker_is_stopped():
            _print_error(f"{self.settings.name} is frozen {self.status()}.")
        with suppress(OSError):
            # A container's first process ignores SIGKILL from within, so it is also asked to exit.
            self.control.send(b"x")
        if not self.wait_for_worker(0.3) and os.getppid() == self.settings.pid:
            os.kill(self.settings.pid, signal.SIGKILL)
        if host_is_lost:
            self.kill_launcher()
        sys.exit(0)

    def kill_launcher(self) -> None:
        """Kills Open MPI, which would wait a quarter of an hour for a lost host, until TCP gives up."""
        os.closerange(1, 3)  # It would also wait for this process's output to close.
        time.sleep(1.5)
        with suppress(OSError):
            if (pid := self.settings.launcher) and name_and_parent(pid)[0] in LAUNCHERS:
                os.kill(pid, signal.SIGKILL)

    def wait_for_worker(self, seconds: float) -> bool:
        """Returns whether the worker has gone within so many seconds."""
        self.control.settimeout(seconds)
        try:
            return not self.control.recv(4)
        except OSError as error:
            return not isinstance(error, TimeoutError)


def name_and_parent(pid: int) -> tuple[str, int]:
    """Returns a process's name and its parent's id."""
    with open(f"/proc/{pid}/stat") as file:
        name, _, rest = file.read().partition("(")[2].rpartition(")")
    return name, int(rest.split()[1])


def _last_seen(peer: Peer) -> str:
    return f"; it was {peer.status}" if peer.status else ""


def _name_workers(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    noun = "workers" if len(ranks) > 1 else "worker"
    return f"{noun} {', '.join(map(str, ranks[:8]))}{more}"


def _print_error(message: str) -> None:
    with suppress(OSError):
        os.write(2, f"[ERROR]: {message}\n".encode())


def main(text: str, memory: str, control: str) -> NoReturn:
    settings = Settings(**json.loads(text))
    shared = mmap.mmap(int(memory), STATUS.size)
    # While this socket listens, the other sentinels of the host know that its worker has started.
    with socket.socket(socket.AF_UNIX) as presence:
        if settings.addresses and isinstance(settings.addresses[0], str):
            with suppress(OSError):
                presence.bind(settings.addresses[settings.rank])
                presence.listen(settings.size)
        Sentinel(settings, shared, socket.socket(fileno=int(control))).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
