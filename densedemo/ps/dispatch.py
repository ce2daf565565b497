"""What the chief does in place of taking steps, whoever takes them."""

import sys
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from densedemo import console
from densedemo.embedding.context import current
from densedemo.embedding.engine import Engine
from densedemo.errors import DenseDemoError, SharedError
from densedemo.ps.idleness import Idleness
from densedemo.ps.screening import KeyScreen
from densedemo.runtime.host import machine
from densedemo.training.inputs import batches, key_checks
from densedemo.training.learner import Learner


@dataclass
class Options:
    sync: bool | None = None  # by default true, unless there is a `max_staleness`
    max_staleness: int | None = None
    dense_slice_bytes: int = 0

    def __post_init__(self) -> None:
        if self.max_staleness is not None and self.max_staleness < 0:
            raise DenseDemoError(f"max_staleness must be 0 or more, not {self.max_staleness}.")
        if self.sync is None:
            self.sync = self.max_staleness is None


@dataclass
class Tally:
    staleness: list[int] = field(
        default_factory=list
    )  # of each batch whose first push was reported
    batches_by_worker: Counter[int] = field(default_factory=Counter)


class Dispatcher(ABC):
    """Keeps the workers busy, and gives the losses in the order in which batches are done.

    Between rounds the chief's own model has the dense weights, and during one the servers have them.

    Attributes:
        pauses_after: takes a count of a loop's batches. If true, the next waits until that loss is given.
    """

    def __init__(self, engine: Engine, learner: Learner, options: Options) -> None:
        if learner.optimizer.micro_batches > 1:
            raise DenseDemoError(
                "parameter servers do not accumulate gradients. Use larger batches."
            )
        if current().driver:
            raise DenseDemoError(
                "the workers follow the job's first Trainer that has an optimizer. Use that one."
            )
        self._learner, self.options, self.tally = learner, options, Tally()
        self._engine, current().driver = engine, self
        self.pauses_after: Callable[[int], bool] = lambda _: False
        self.losses = deque[float]()  # of batches that are done, and not yet given
        self._outstanding, self._is_in_a_round, self._iterations = 0, False, 0
        self._loop: object = None  # the one call of `train` that may go on
        self._damage: str | None = None  # why the servers' state is that of no step
        self._idleness = Idleness()
        self._screen: KeyScreen | None = None  # unless a bad batch does no harm on a worker

    def train(self, data: Iterable[Any]) -> Iterator[float]:
        if ahead := self.drain():
            console.warn(
                f"The last loop applied {ahead} more batches than it gave losses for. Go on from "
                "optimizer.iterations, which counts them."
            )
        self.drain(afresh=True)
        loop = self._loop = object()
        source, sent, failure = key_checks.drawn_for(self._learner.model, data), 0, None
        has_more = True
        try:
            while True:
                while has_more and self._has_room(sent):
                    try:
                        batch = self._admitted(batches.as_tensors(next(source)))
                    except StopIteration:
                        has_more = False
                    except Exception as error:  # it waits for the batches before it
                        has_more, failure = False, error
                    else:
                        sent += self._start(batch)
                if not (self.losses or self._outstanding):
                    break
                current().finish_saving(wait=False)
                if not self.losses:
                    self._resume()
                    self._await_one()
                if (
                    self._is_in_a_round
                ):  # the program sees the count of the losses that it was given
                    self._learner.optimizer.iterations.assign(
                        self._iterations - len(self.losses) + 1
                    )
                yield self.losses.popleft()
                if self._loop is not loop and not self.options.sync:
                    raise DenseDemoError(
                        "this loop had read ahead, and a restore or another loop has dropped those batches. "
                        "Call train again."
                    )
        except GeneratorExit:
            if self._loop is loop and not sys.is_finalizing():  # by then the servers have left
                self.drain()
            raise
        self.drain()
        if failure:
            raise failure

    def train_step(self, batch: Any) -> float:
        return sum(self.train([batch]), 0.0)

    def drain(self, afresh: bool = False) -> int:
        """See `Context.drain`."""
        if self._is_in_a_round:
            self._is_in_a_round = False
            self._end_round()
        if self._damage and not (afresh and self._is_quiet()):
            raise SharedError(
                f"{self._damage}, so the model is that of no step. Go on from the last checkpoint."
            )
        if afresh:
            self._damage = None  # the caller is about to restore a checkpoint
            self._forget_waiting()
            self.losses.clear()
            self._loop = None
        return len(self.losses)

    def describe(self) -> dict[str, Any]:
        """For run.json."""
        comm: Any = self._engine.comm
        stale, workers = self.tally.staleness, range(comm.pod.count("worker"))
        peaks = {
            f"{role} {i}": each.peak_rss_mb
            for (role, i), each in sorted(comm.chief.members.items())
        }
        peaks["chief"] = machine.peak_rss_mb()
        return {
            "peak_rss_mb": list(peaks.values()),
            "servers": {
                "synchronous": self.options.sync,
                "count": comm.pod.count("ps"),
                "staleness": {"mean": fmean(stale), "max": max(stale)} if stale else None,
                "batches_by_worker": [self.tally.batches_by_worker[i] for i in workers]
                if stale
                else None,
                "peak_rss_mb": peaks,
            },
        }

    def _has_room(self, sent: int) -> bool:
        if not (self._outstanding or self.losses):
            return True
        return not (self.options.sync or self.pauses_after(sent)) and self._can_take_more()

    def _admitted(self, batch: Any) -> Any:
        """Returns the batch, or raises if it is known to be bad."""
        if batches.size_of(batch):
            if not self._is_in_a_round:
                self._learner.prepare(batch)
            if self._screen:
                self._screen.check(batch)
        return batch

    def _start(self, batch: Any) -> int:
        if not batches.size_of(batch):
            return 0
        self._resume()
        self._send(batch)
        self._outstanding += 1
        return 1

    def _resume(self) -> None:
        if not self._is_in_a_round:
            if self._learner.optimizer.loss_scale:
                raise DenseDemoError(
                    "parameter servers do not scale losses. Use bf16 in place of fp16."
                )
            self._iterations = int(self._learner.optimizer.iterations)
            self._begin_round()
            self._is_in_a_round = True

    def _done(self, loss: float) -> None:
        self._outstanding, self._iterations = self._outstanding - 1, self._iterations + 1
        self.losses.append(loss)

    @abstractmethod
    def _begin_round(self) -> None: ...

    @abstractmethod
    def _end_round(self) -> None:
        """Lets the batches that were begun finish. Others may stay outstanding."""

    @abstractmethod
    def _is_quiet(self) -> bool:
        """Whether no worker has a batch that it may yet apply."""

    @abstractmethod
    def _can_take_more(self) -> bool: ...

    @abstractmethod
    def _send(self, batch: Any) -> None: ...

    @abstractmethod
    def _await_one(self) -> None:
        """Calls `_done`."""

    @abstractmethod
    def _forget_waiting(self) -> None:
        """Drops what an earlier loop has left outstanding."""
