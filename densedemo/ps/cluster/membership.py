"""Who is still there. Every other pod sends the chief heartbeats, and ends when the chief says so or is gone.

A start of the chief is a session. Pods that belong to another one leave, so that no server with old
rows and no worker with an old model is taken into a new job.
"""

import os
import secrets
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from densedemo import console
from densedemo.comm.ports import is_refused
from densedemo.errors import DenseDemoError, UnreachableError
from densedemo.ps.cluster.credentials import Credentials
from densedemo.ps.cluster.rpc import Peer, Service, WrongSecretError
from densedemo.runtime import exits, watchdog
from densedemo.runtime.host import machine
from densedemo.runtime.launch import LOCAL_CLUSTER, Pod

_BEAT_SECONDS = 0.5
_LEASE_SECONDS = 5  # after which a silent worker's batch goes to another. Too soon does no harm.
_SECONDS_FOR_LATECOMERS = 30
_MOST_EVALUATOR_STARTS = 3  # that a chief which has finished waits through


def threads_for(pod: Pod) -> int:
    """Returns how many calls a pod must answer at once, so that no heartbeat waits behind others."""
    return 2 * pod.count("worker") + pod.count("ps") + 8


@dataclass
class Member:
    incarnation: str  # which tells a pod that was started again
    peak_rss_mb: float = 0
    silence: float = 0  # counted in ticks, so that time stands still for a job that is suspended
    knows_the_end: bool = False
    is_ending: bool = False


class Chief:
    """The chief's side. It ends the process when a server is lost."""

    def __init__(self, pod: Pod, timeout: float, credentials: Credentials) -> None:
        self.pod, self.timeout, self.session = pod, timeout, secrets.token_hex(8)
        self.members: dict[tuple[str, int], Member] = {}
        self.status: int | None = None  # once the job is over
        self.answers: dict[
            str, Callable[..., Any]
        ] = {}  # to workers' questions, once training has begun
        self._lost: str | None = None
        methods: dict[str, Callable[..., Any]] = {"beat": self._beat, "ask": self._ask}
        self._service = Service(pod.address, methods, credentials, threads_for(pod))
        exits.on_leave(self.say_farewell)
        threading.Thread(target=self._watch, name="densedemo-members", daemon=True).start()

    def await_servers(self) -> None:
        deadline = time.monotonic() + 0.9 * self.timeout
        while missing := [i for i in range(self.pod.count("ps")) if ("ps", i) not in self.members]:
            if time.monotonic() > deadline:
                address = self.pod.addresses["ps"][missing[0]]
                raise UnreachableError(
                    f"server {missing[0]} at {address} has not joined within --timeout. "
                    "Its log may say why."
                )
            time.sleep(0.02)

    def is_there(self, role: str, index: int) -> bool:
        member = self.members.get((role, index))
        return member is not None and member.silence < min(_LEASE_SECONDS, self.timeout / 4)

    def say_farewell(self, status: int) -> None:
        """Returns once the pods that are there know. After success it also waits for those yet to arrive."""
        self.status, started = status, time.monotonic()
        listed = [
            (role, i)
            for role in self.pod.addresses
            if role != "chief"
            for i in range(self.pod.count(role))
        ]

        def is_awaited(name: tuple[str, int]) -> bool:
            if name in self.members:
                return self.is_there(*name) and not self.members[name].knows_the_end
            return not status and time.monotonic() - started < min(
                _SECONDS_FOR_LATECOMERS, self.timeout / 2
            )

        while any(map(is_awaited, {*listed, *self.members})):
            watchdog.progressed()
            time.sleep(0.02)
        if not status and ("evaluator", 0) in {*listed, *self.members}:
            self._await_evaluator(started)
        time.sleep(0.1)  # the last answer is on its way

    def _await_evaluator(self, since: float) -> None:
        """An operator deletes all pods once the chief has succeeded, so the last score comes first."""
        starts = set()
        while not ((member := self.members.get(("evaluator", 0))) and member.is_ending):
            if member:
                starts.add(member.incarnation)
            silence = member.silence if member else time.monotonic() - since
            if silence > self.timeout / 2 or len(starts) > _MOST_EVALUATOR_STARTS:
                console.warn(
                    "The last checkpoint has no score: the evaluator is missing or keeps failing."
                )
                return
            watchdog.progressed()
            time.sleep(0.02)

    def close(self) -> None:
        """At the end of a program that has not failed."""
        self.say_farewell(0)
        self._service.close()

    def _beat(
        self, role: str, index: int, incarnation: str, session: str | None, facts: Any
    ) -> Any:
        if session == self.session:
            known = self.members.get((role, index))
            if role == "ps" and known and known.incarnation != incarnation:
                self._lost = f"server {index} was started again, and has lost its rows"
            peak_rss_mb, is_ending = facts
            is_over = self.status is not None
            self.members[role, index] = Member(incarnation, peak_rss_mb, 0, is_over, is_ending)
            if role == "ps" and is_ending and self.status is None:
                os.kill(os.getpid(), signal.SIGTERM)  # it holds on for a last checkpoint
        return self.session, self.status

    def _ask(self, session: str, question: str, *arguments: Any) -> Any:
        if session != self.session:
            raise UnreachableError("the chief was started again.")
        return self.answers[question](*arguments) if self.answers else time.sleep(0.05)

    def _watch(self) -> None:
        while True:
            time.sleep(_BEAT_SECONDS / 2)
            for (role, index), member in list(self.members.items()):
                member.silence += _BEAT_SECONDS / 2
                if role == "ps" and member.silence > self.timeout / 2:
                    self._lost = f"server {index} has been silent for {self.timeout / 2:g} seconds"
                elif (
                    role == "ps"
                    and member.silence > 2
                    and is_refused(self.pod.addresses[role][index])
                ):
                    self._lost = f"server {index} is gone"
            if self._lost and self.status is None:
                console.report_error(
                    f"{self._lost}. Start the job again: --resume takes its last checkpoint."
                )
                exits.leave(exits.LOST, all_workers=True)


class Follower:
    """Any other pod's side.

    Attributes:
        is_ending: whether this pod has had SIGTERM, or is an evaluator that has finished.
        at_success: called in place of leaving, when the job has ended well. The heartbeats then
            go on until `finish`.
    """

    def __init__(self, pod: Pod, timeout: float, credentials: Credentials) -> None:
        self.pod, self.timeout, self.session = pod, timeout, ""
        self.credentials = credentials
        self.is_ending = False
        self.at_success: Callable[[], None] = lambda: exits.leave(0, all_workers=True)
        self._incarnation, address = secrets.token_hex(8), pod.addresses["chief"][0]
        self._heart = Peer(address, "the chief", min(2, timeout / 8), credentials)
        self._chief = Peer(address, "the chief", timeout / 2, credentials)

    def join(self) -> None:
        """Waits for the chief. It counts this pod as there from the next heartbeat on."""
        self._beat(0.9 * self.timeout)
        self._has_finished = threading.Event()
        self._beats = threading.Thread(
            target=self._keep_beating, name="densedemo-heart", daemon=True
        )
        self._beats.start()

    def finish(self) -> None:
        """After `at_success`: tells the chief that it need wait for this pod no longer."""
        self._has_finished.set()
        self._beats.join()

    def hold_on_at_sigterm(self) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_ending", True))

    def ask(self, question: str, *arguments: Any) -> Any:
        """None if the chief has no answer yet."""
        return self._chief.call("ask", self.session, question, *arguments)

    def _keep_beating(self) -> None:
        while (status := self._beat(self.timeout / 2)) is None:
            time.sleep(_BEAT_SECONDS)
        if status:
            self._leave(status, "the job has failed or was interrupted; the chief's log says why")
        self.at_success()
        while not self._has_finished.wait(_BEAT_SECONDS):
            self._beat(self.timeout / 2)
        self.is_ending = True
        self._beat(self.timeout / 2)

    def _beat(self, patience: float) -> int | None:
        """Returns the job's status, if it is over."""
        waited, reason = 0.0, ""
        while waited < patience:
            started, facts = time.monotonic(), (machine.peak_rss_mb(), self.is_ending)
            try:
                who = self.pod.role, self.pod.index, self._incarnation
                session, status = self._heart.call("beat", *who, self.session, facts)
            except WrongSecretError as error:
                if self.session:
                    self._leave(exits.LOST, "the chief was started again, with another secret")
                raise DenseDemoError(str(error)) from error
            except UnreachableError as error:
                reason = str(error).removesuffix(".")
                if self.session and is_refused(self._heart.address):
                    self._leave(exits.LOST, "the chief is gone")
                time.sleep(0.1)
                waited += min(time.monotonic() - started, 3)
                continue
            if self.session not in ("", session):
                self._leave(exits.LOST, "the chief was started again")
            self.session = session
            return None if status is None else int(status)
        self._leave(exits.LOST, f"after {patience:g} seconds, {reason}")

    def _leave(self, status: int, why: str) -> NoReturn:
        if LOCAL_CLUSTER not in os.environ:  # there the chief or the launcher has said it
            console.report_error(f"{self.pod} leaves: {why}.")
        exits.leave(status, all_workers=True)
