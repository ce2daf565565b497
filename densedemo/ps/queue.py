"""The chief's queue. A worker leases an item from it, and one that is not done in time goes to another.

A server applies a batch only once, so it does no harm if two workers have the same item.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from densedemo.ps.messages import RoundPlan, WorkItem, WorkResult

_POLL_SECONDS = 0.5


@dataclass
class Lease:
    """An item that a worker has taken, and not yet finished."""

    item: WorkItem
    worker: int | None  # It is None if the item was given back.
    since: float
    applied_before: int  # The number of batches that were applied when it was first taken.


class WorkQueue:
    """Hands out batches in their order. So once none is out, the applied ones are the first so many.

    Workers call `take` and `plan` over the network. The chief's own thread calls all else.

    Args:
        is_alive: tells whether the worker of that index still sends heartbeats.
        lease_seconds: the time that a living worker gets for an item.

    Attributes:
        round: the number of the current round.
        applied: the number of batches that the chief has counted as applied.
    """

    def __init__(self, is_alive: Callable[[int], bool], lease_seconds: float, workers: int) -> None:
        self.round = 0
        self.applied = 0
        self._is_alive = is_alive
        self._lease_seconds = lease_seconds
        self._workers = workers
        self._changed = threading.Condition()
        self._waiting = deque[WorkItem]()
        self._leases: dict[tuple[int, int], Lease] = {}  # By batch and part.
        self._results = deque[tuple[int, WorkResult]]()
        self._is_open = False
        self._plan: RoundPlan | None = None
        self._max_staleness: int | None = None
        self._last_to_commit = -1  # The last batch that has left and needs a commit.

    @property
    def waiting(self) -> int:
        """The number of items that no worker has taken yet."""
        return len(self._waiting)

    @property
    def is_idle(self) -> bool:
        """Whether no batch is out or partly handed out, and all results have been collected."""
        with self._changed:
            return not (self._leases or self._results or self._is_in_mid_batch())

    def open(self, plan: RoundPlan, max_staleness: int | None) -> None:
        """Begins the next round."""
        with self._changed:
            self.round += 1
            self._plan = plan
            self._max_staleness = max_staleness
            self._is_open = True
            self._changed.notify_all()

    def close(self) -> None:
        """From now on hands out only what is needed to finish the batches that were begun."""
        with self._changed:
            self._is_open = False

    def add(self, items: list[WorkItem]) -> None:
        with self._changed:
            self._waiting.extend(items)
            self._changed.notify_all()

    def drop_waiting(self) -> None:
        with self._changed:
            self._waiting.clear()

    def count_applied(self) -> None:
        with self._changed:
            self.applied += 1
            self._changed.notify_all()

    def collect(self, seconds: float) -> tuple[int, WorkResult] | None:
        """Returns a worker and its result, or None if none comes within so many seconds."""
        with self._changed:
            has_result = self._changed.wait_for(lambda: self._results, seconds)
            return self._results.popleft() if has_result else None

    def plan(self) -> RoundPlan:
        """Returns the plan of the current round, to a worker that has got an item of it."""
        assert self._plan
        return self._plan

    def take(self, worker: int, result: WorkResult | None, is_leaving: bool) -> WorkItem | None:
        """Takes the result of a worker's last item, and returns its next one if there is one soon.

        Without a result, the worker gives its last item back. One that is leaving gets only work
        that others are waiting for.
        """
        with self._changed:
            if result and self._leases.pop((result.batch, result.part), None):
                self._results.append((worker, result))
                if result.error is not None:
                    self._is_open = False
            for lease in self._leases.values():
                if lease.worker == worker:
                    lease.worker = None
            self._changed.notify_all()
            patience = 0 if is_leaving else _POLL_SECONDS
            return self._changed.wait_for(lambda: self._lease(worker, is_leaving), patience)

    def _lease(self, worker: int, is_leaving: bool) -> WorkItem | None:
        now = time.monotonic()
        for lease in self._leases.values():
            is_overdue = now - lease.since > self._lease_seconds
            if lease.worker is None or not self._is_alive(lease.worker) or is_overdue:
                lease.worker, lease.since = worker, now
                return lease.item
        if not self._waiting:
            return None
        may_begin_batch = self._is_open and not is_leaving and self._may_overtake()
        if not (self._is_in_mid_batch() or may_begin_batch):
            return None
        item = self._waiting.popleft()
        item.round = self.round
        item.min_version = self.applied
        if self._max_staleness is None:  # The weights from a worker's last push are recent enough.
            item.min_version -= self._workers
        if item.needs_commit:
            self._last_to_commit = item.batch
        self._leases[item.batch, item.part] = Lease(item, worker, now, self.applied)
        return item

    def _is_in_mid_batch(self) -> bool:
        return bool(self._waiting and self._waiting[0].part)

    def _may_overtake(self) -> bool:
        """Returns whether the next batch, and all before it, may be applied ahead of any that is out."""
        item = self._waiting[0]
        if item.needs_commit or self.applied <= self._last_to_commit:
            return item.batch == self.applied
        if self._max_staleness is None:
            return True
        # A lease made before the last results are counted would seem staler than it is, and delay the next.
        all_are_counted = item.batch - self.applied <= len(self._leases)
        oldest = min([self.applied, *(lease.applied_before for lease in self._leases.values())])
        return all_are_counted and item.batch - oldest <= self._max_staleness
