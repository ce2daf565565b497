"""Which pods are alive. The others send the chief heartbeats, and end when it says so or is gone.

Each start of the chief is a *session*. Pods that belong to another session leave, so that no server with
old rows and no worker with an old model is taken into a new job.
"""

import os
import secrets
import signal
import socket
import threading
import time
from dataclasses import dataclass
from typing import NoReturn

import msgspec

from densedemo import console
from densedemo.errors import DenseDemoError
from densedemo.ps.cluster.credentials import Credentials
from densedemo.ps.cluster.errors import LOST, UnreachableError, WrongSecretError
from densedemo.ps.cluster.pod import Pod
from densedemo.ps.cluster.rpc import Peer
from densedemo.runtime import exits, watchdog
from densedemo.runtime.host import machine
from densedemo.runtime.launch import split_address

_HEARTBEAT_SECONDS = 0.5
_LEASE_SECONDS = 5  # After these, a silent worker's batch goes to another. Too soon does no harm.
_SECONDS_FOR_LATECOMERS = 30
_MAX_EVALUATOR_STARTS = 3  # A chief that has finished waits through so many.
_EVALUATOR = ("evaluator", 0)


class Heartbeat(msgspec.Struct):
    """What a pod tells the chief twice a second."""

    role: str
    index: int
    session: str  # It is empty until the pod has joined.
    incarnation: str  # It differs once the pod has been started again.
    peak_rss_mb: float
    is_ending: bool


class JobState(msgspec.Struct):
    """The chief's reply to a heartbeat."""

    session: str
    exit_status: int | None  # It is None until the job is over.


@dataclass
class Member:
    """What the chief knows of another pod."""

    incarnation: str
    peak_rss_mb: float = 0
    is_ending: bool = False
    knows_the_end: bool = False
    silence: float = 0  # Seconds are added by ticks, so that they stand still in a suspended job.


def threads_for(pod: Pod) -> int:
    """Returns how many calls a pod must answer at once, so that no heartbeat waits behind others."""
    return 2 * pod.count("worker") + pod.count("ps") + 8


def is_refused(address: str) -> bool:
    """Returns whether the host of `host:port` says that nothing listens there."""
    try:
        socket.create_connection(split_address(address), 1).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


class Roster:
    """The chief's list of the other pods. It ends the process when a server is lost."""

    def __init__(self, pod: Pod, timeout: float) -> None:
        self.session = secrets.token_hex(8)
        self.timeout = timeout
        self.members: dict[tuple[str, int], Member] = {}  # By role and index.
        self._pod = pod
        self._exit_status: int | None = None
        self._lost_server: str | None = None  # It says which, and how.

    def start(self) -> None:
        """Begins to watch the servers, and has the other pods told when this process leaves."""
        exits.on_leave(self.announce_end)
        threading.Thread(target=self._watch, name="densedemo-members", daemon=True).start()

    def heartbeat(self, beat: Heartbeat) -> JobState:
        """Answers another pod's call. A pod counts as present only once it knows the session."""
        if beat.session == self.session:
            is_over = self._exit_status is not None
            known = self.members.get((beat.role, beat.index))
            if beat.role == "ps" and known and known.incarnation != beat.incarnation:
                self._lost_server = f"server {beat.index} was started again, and has lost its rows"
            member = Member(beat.incarnation, beat.peak_rss_mb, beat.is_ending, is_over)
            self.members[beat.role, beat.index] = member
            if beat.role == "ps" and beat.is_ending and not is_over:
                os.kill(os.getpid(), signal.SIGTERM)  # The server stays for a last checkpoint.
        return JobState(self.session, self._exit_status)

    def is_alive(self, role: str, index: int) -> bool:
        member = self.members.get((role, index))
        return member is not None and member.silence < min(_LEASE_SECONDS, self.timeout / 4)

    def await_servers(self) -> None:
        """Returns once every server has joined."""
        deadline = time.monotonic() + 0.9 * self.timeout
        for index, address in enumerate(self._pod.cluster["ps"]):
            while ("ps", index) not in self.members:
                if time.monotonic() > deadline:
                    raise UnreachableError(
                        f"server {index} at {address} has not joined within --timeout. "
                        "Its log may say why."
                    )
                time.sleep(0.02)

    def announce_end(self, status: int) -> None:
        """Returns once the living pods know the exit status. After success it also awaits latecomers."""
        self._exit_status = status
        started = time.monotonic()
        patience = 0 if status else min(_SECONDS_FOR_LATECOMERS, self.timeout / 2)
        roles = self._pod.cluster.keys() - {"chief"}
        listed = {(role, index) for role in roles for index in range(self._pod.count(role))}

        def is_awaited(name: tuple[str, int]) -> bool:
            if name in self.members:
                return self.is_alive(*name) and not self.members[name].knows_the_end
            return time.monotonic() - started < patience

        while any(map(is_awaited, {*listed, *self.members})):
            watchdog.progressed()
            time.sleep(0.02)
        if not status and _EVALUATOR in {*listed, *self.members}:
            self._await_evaluator(started)
        time.sleep(0.1)  # The last reply is still on its way.

    def _await_evaluator(self, since: float) -> None:
        """Waits for the last score, since an operator deletes all pods once the chief has succeeded."""
        starts = set()
        while not ((member := self.members.get(_EVALUATOR)) and member.is_ending):
            if member:
                starts.add(member.incarnation)
            silence = member.silence if member else time.monotonic() - since
            if silence > self.timeout / 2 or len(starts) > _MAX_EVALUATOR_STARTS:
                console.warn(
                    "The last checkpoint has no score: the evaluator is missing or keeps failing."
                )
                return
            watchdog.progressed()
            time.sleep(0.02)

    def _watch(self) -> None:
        tick, limit = _HEARTBEAT_SECONDS / 2, self.timeout / 2
        while True:
            time.sleep(tick)
            for (role, index), member in list(self.members.items()):
                member.silence += tick
                if role != "ps":
                    continue
                if member.silence > limit:
                    self._lost_server = f"server {index} has been silent for {limit:g} seconds"
                elif member.silence > 2 and is_refused(self._pod.cluster[role][index]):
                    self._lost_server = f"server {index} is gone"
            if self._lost_server and self._exit_status is None:
                console.report_error(
                    f"{self._lost_server}. Start the job again: --resume takes its last checkpoint."
                )
                exits.leave(LOST, all_workers=True)


class Follower:
    """The heartbeats of any pod but the chief. It ends the process when the job is over or lost.

    Attributes:
        session: the chief's, once this pod has joined.
        is_ending: whether this pod has had SIGTERM, or is an evaluator that has finished.
        job_has_succeeded: an event that only the evaluator lives to see. Its heartbeats then go on
            until it calls `finish`.
    """

    def __init__(self, pod: Pod, timeout: float, credentials: Credentials) -> None:
        self.session = ""
        self.is_ending = False
        self.job_has_succeeded = threading.Event()
        self._pod = pod
        self._timeout = timeout
        self._incarnation = secrets.token_hex(8)
        self._chief = Peer(pod.cluster["chief"][0], "the chief", min(2, timeout / 8), credentials)
        self._has_finished = threading.Event()
        self._thread = threading.Thread(target=self._run, name="densedemo-heart", daemon=True)

    def join(self) -> None:
        """Waits for the chief, which counts this pod as present from the next heartbeat on."""
        self._send_heartbeat(0.9 * self._timeout)
        self._thread.start()

    def finish(self) -> None:
        """Tells a chief that has succeeded that it need wait for this evaluator no longer."""
        self._has_finished.set()
        self._thread.join()

    def defer_sigterm(self) -> None:
        """Makes SIGTERM only set `is_ending`, so that this pod can finish what the job needs of it."""

        def note(number: int, frame: object) -> None:
            self.is_ending = True

        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, note)

    def idle(self) -> NoReturn:
        """Keeps the main thread waiting while other threads answer calls."""
        while True:
            watchdog.progressed()
            time.sleep(1)

    def _run(self) -> None:
        patience = self._timeout / 2
        while (status := self._send_heartbeat(patience)) is None:
            time.sleep(_HEARTBEAT_SECONDS)
        if status:
            self._leave(status, "the job has failed or was interrupted; the chief's log says why")
        if self._pod.role != "evaluator":
            exits.leave(0, all_workers=True)
        self.job_has_succeeded.set()
        while not self._has_finished.wait(_HEARTBEAT_SECONDS):
            self._send_heartbeat(patience)
        self.is_ending = True
        self._send_heartbeat(patience)

    def _send_heartbeat(self, patience: float) -> int | None:
        """Tries for `patience` seconds, and returns the job's exit status if it is over."""
        pod, waited, reason = self._pod, 0.0, ""
        while waited < patience:
            started = time.monotonic()
            peak = machine.peak_rss_mb()
            beat = Heartbeat(
                pod.role, pod.index, self.session, self._incarnation, peak, self.is_ending
            )
            try:
                job = self._chief.call(Roster.heartbeat, beat)
            except WrongSecretError as error:
                if self.session:
                    self._leave(LOST, "the chief was started again, with another secret")
                raise DenseDemoError(str(error)) from error
            except UnreachableError as error:
                reason = str(error).removesuffix(".")
                if self.session and is_refused(self._chief.address):
                    self._leave(LOST, "the chief is gone")
                time.sleep(0.1)
                waited += min(time.monotonic() - started, 3)  # A longer pause was a suspension.
                continue
            if self.session not in ("", job.session):
                self._leave(LOST, "the chief was started again")
            self.session = job.session
            return job.exit_status
        self._leave(LOST, f"after {patience:g} seconds, {reason}")

    def _leave(self, status: int, reason: str) -> NoReturn:
        if not self._pod.shares_output:  # In a shared log, the chief or the launcher has said it.
            console.report_error(f"{self._pod.name} leaves: {reason}.")
        exits.leave(status, all_workers=True)
