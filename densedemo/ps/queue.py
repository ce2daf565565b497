"""The chief's queue. Workers take tickets from it, and one that is not done in time goes to another.

A server applies a batch only once, so it does no harm if two workers have the same ticket.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

_POLL_SECONDS = 0.5


class Ticket(msgspec.Struct):
    """A batch, or in synchronous training a part of one."""

    batch: int
    part: int
    parts: int
    samples: int  # of the whole batch
    rates: dict[int, float]
    data: Any
    step: int = 0  # the optimizer's count, for messages
    is_held: bool = False  # whether it is the only batch out, and waits for the chief to commit it
    round: int = 0
    oldest: int = 0  # the oldest version of the dense weights that it may be computed on


class Result(msgspec.Struct):
    batch: int
    part: int
    loss: float = 0  # summed
    staleness: int | None = None  # if this was what the servers applied
    error: tuple[str, str] | None = None  # its kind and message
    headroom: float = math.inf  # about how many more batches the tables have room for
    seconds: float = 0  # that the worker took


@dataclass
class _Loan:
    ticket: Ticket
    worker: int | None  # None if it was given back
    since: float
    applied_before: int  # the batches that were, when it was first taken


class Queue:
    """Batches leave in their order. So once none is out, those that were applied are the first so many."""

    def __init__(self, is_there: Callable[[int], bool], patience: float, workers: int) -> None:
        """`patience` is the seconds that a living worker gets for a ticket."""
        self._is_there, self._patience, self._slack = is_there, patience, workers
        self._changed = threading.Condition()
        self._ready, self._loans = deque[Ticket](), dict[tuple[int, int], _Loan]()
        self._results = deque[tuple[int, Result]]()
        self.round, self.is_open, self.applied = 0, False, 0
        self.max_staleness: int | None = None
        self._last_held = -1

    @property
    def waiting(self) -> int:
        return len(self._ready)

    @property
    def is_quiet(self) -> bool:
        """Whether no batch is out, or begun, and all results have been collected."""
        with self._changed:
            return not (self._loans or self._results or (self._ready and self._ready[0].part))

    def add(self, tickets: list[Ticket]) -> None:
        with self._changed:
            self._ready.extend(tickets)
            self._changed.notify_all()

    def set_open(self, is_open: bool) -> None:
        """While it is closed, it gives out only what is needed to finish the batches that were begun."""
        with self._changed:
            self.is_open = is_open
            self._changed.notify_all()

    def drop_waiting(self) -> None:
        with self._changed:
            self._ready.clear()

    def count_applied(self) -> None:
        with self._changed:
            self.applied += 1
            self._changed.notify_all()

    def collect(self, seconds: float) -> tuple[int, Result] | None:
        """A worker and its result."""
        with self._changed:
            return (
                self._results.popleft()
                if self._changed.wait_for(lambda: self._results, seconds)
                else None
            )

    def take(self, worker: int, done: Any, is_leaving: bool) -> Ticket | None:
        """A worker's call, with the result of its last ticket. Without one, it gives that ticket back."""
        result = done and msgspec.convert(done, Result)
        with self._changed:
            if result and self._loans.pop((result.batch, result.part), None):
                self._results.append((worker, result))
                self.is_open &= not result.error
            for loan in (loan for loan in self._loans.values() if loan.worker == worker):
                loan.worker = None
            self._changed.notify_all()
            return self._changed.wait_for(
                lambda: self._lend(worker, is_leaving), 0 if is_leaving else _POLL_SECONDS
            )

    def _lend(self, worker: int, is_leaving: bool) -> Ticket | None:
        now = time.monotonic()
        for loan in self._loans.values():
            if (
                loan.worker is None
                or not self._is_there(loan.worker)
                or now - loan.since > self._patience
            ):
                loan.worker, loan.since = worker, now
                return loan.ticket
        if not self._ready or not (
            self._ready[0].part or (self.is_open and not is_leaving and self._is_in_bounds())
        ):
            return None
        ticket = self._ready.popleft()
        ticket.round = self.round
        if ticket.is_held:
            self._last_held = ticket.batch
        ticket.oldest = self.applied - self._slack * (self.max_staleness is None)
        self._loans[ticket.batch, ticket.part] = _Loan(ticket, worker, now, self.applied)
        return ticket

    def _is_in_bounds(self) -> bool:
        """The next batch and all before it may be applied ahead of any that is out."""
        batch = self._ready[0].batch
        if self._ready[0].is_held or self.applied <= self._last_held:
            return batch == self.applied
        if self.max_staleness is None:
            return True
        # A loan made before the last results are counted would seem staler than it is, and hold up the next.
        all_counted = batch - self.applied <= len(self._loans)
        earliest = min([self.applied, *(loan.applied_before for loan in self._loans.values())])
        return all_counted and batch - earliest <= self.max_staleness
