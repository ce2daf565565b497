"""The chief's `Driver`, which has other processes take the steps. Subclasses say how."""

import sys
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from densedemo import console
from densedemo.arrays import Nest
from densedemo.errors import DenseDemoError, SharedError
from densedemo.ps.chief.idleness import IdleWarning
from densedemo.ps.chief.key_check import KeyCheck
from densedemo.training.driver import DriverOptions
from densedemo.training.inputs import batches, key_checks
from densedemo.training.learner import Learner
from densedemo.training.step.figures import StepFigures


@dataclass(frozen=True)
class DispatchOptions:
    """How batches are handed out.

    Attributes:
        dense_slice_bytes: the least that a server's slice of the dense weights is to have.
    """

    sync: bool
    max_staleness: int | None = None
    dense_slice_bytes: int = 0

    @classmethod
    def of(cls, options: DriverOptions) -> "DispatchOptions":
        """Returns those of a `Trainer`, which is synchronous unless it says otherwise or bounds staleness."""
        bound = options.max_staleness
        if bound is not None and bound < 0:
            raise DenseDemoError(f"max_staleness must be 0 or more, not {bound}.")
        return cls(bound is None if options.sync is None else options.sync, bound)


class Dispatcher(ABC):
    """Keeps the workers busy, and yields the losses in the order in which batches are done.

    During a *round* the servers have the dense weights. Between rounds the chief's own model has them.

    Attributes:
        pauses_after: takes a count of a loop's batches. If it returns true, the next batch waits until
            all of those have had their losses yielded.
        losses: those of the batches that are done, and that `train` has not yet yielded.
        staleness: that of each batch for which it was reported.
        batches_by_worker: how many batches, or parts of batches, each worker has finished.
    """

    def __init__(self, learner: Learner, options: DispatchOptions, checks_keys: bool) -> None:
        """`checks_keys` is needed unless a bad batch can do no harm on a worker."""
        if learner.optimizer.micro_batches > 1:
            raise DenseDemoError(
                "parameter servers do not accumulate gradients. Use larger batches."
            )
        if learner.context.driver:
            raise DenseDemoError(
                "the workers follow the job's first Trainer that has an optimizer. Use that one."
            )
        self.options = options
        self.pauses_after: Callable[[int], bool] = lambda _: False
        self.losses = deque[float]()
        self.staleness: list[int] = []
        self.batches_by_worker = Counter[int]()
        self._learner = learner
        self._key_check = KeyCheck(learner.model) if checks_keys else None
        self._idle_warning = IdleWarning()
        self._outstanding = 0  # The batches that were sent, and are not done.
        self._iterations = 0  # The optimizer's count, with all batches that are done.
        self._is_in_round = False
        self._loop: object = None  # It identifies the one call of `train` that may go on.
        self._damage: str | None = None  # Why the servers' state is that of no step.

    def train_step(self, batch: Nest) -> float:
        return sum(self.train([batch]), 0.0)

    def train(self, data: Iterable[Nest]) -> Iterator[float]:
        if unreported := self.drain():
            console.warn(
                f"The last loop applied {unreported} more batches than it gave losses for. Go on from "
                "optimizer.iterations, which counts them."
            )
        self.drain(afresh=True)
        loop = self._loop = object()
        try:
            for loss in self._dispatch(key_checks.drawn_for(self._learner.model, data)):
                yield loss
                if self._loop is not loop and not self.options.sync:
                    raise DenseDemoError(
                        "this loop had read ahead, and a restore or another loop has dropped those "
                        "batches. Call train again."
                    )
        except GeneratorExit:
            if self._loop is loop and not sys.is_finalizing():  # By then the servers have left.
                self.drain()
            raise

    def drain(self, afresh: bool = False) -> int:
        if self._is_in_round:
            self._is_in_round = False
            self._end_round()
        if self._damage and not (afresh and self._is_idle()):
            raise SharedError(
                f"{self._damage}, so the model is that of no step. Go on from the last checkpoint."
            )
        if afresh:
            self._damage = None  # The caller is about to restore a checkpoint.
            self._drop_unsent()
            self.losses.clear()
            self._loop = None
        return len(self.losses)

    def take_figures(self) -> StepFigures:
        """Returns none, unless a subclass has some."""
        return StepFigures()

    def _dispatch(self, source: Iterator[Nest]) -> Iterator[float]:
        """Yields the losses. An error in the data is raised once the batches before it are done."""
        sent, has_more, failure = 0, True, None
        while True:
            while has_more and self._has_room(sent):
                try:
                    batch = self._next_batch(source)
                except StopIteration:
                    has_more = False
                except Exception as error:
                    has_more, failure = False, error
                else:
                    self._ensure_round()
                    self._send(batch)
                    self._outstanding += 1
                    sent += 1
            if not (self.losses or self._outstanding):
                break
            self._learner.context.finish_saving(wait=False)
            if not self.losses:
                self._ensure_round()
                self._await_loss()
            if self._is_in_round:  # The program sees the count of the losses that it was given.
                self._learner.optimizer.iterations.assign(self._iterations - len(self.losses) + 1)
            yield self.losses.popleft()
        self.drain()
        if failure:
            raise failure

    def _has_room(self, sent: int) -> bool:
        if not (self._outstanding or self.losses):
            return True
        return not (self.options.sync or self.pauses_after(sent)) and self._can_take_more()

    def _next_batch(self, source: Iterator[Nest]) -> Nest:
        """Returns the next batch that has samples, or raises if that is known to be bad."""
        batch = batches.as_tensors(next(source))
        while not batches.size_of(batch):
            batch = batches.as_tensors(next(source))
        if not self._is_in_round:
            self._learner.prepare(batch)
        if self._key_check:
            self._key_check.check(batch)
        return batch

    def _ensure_round(self) -> None:
        if self._is_in_round:
            return
        if self._learner.optimizer.loss_scale:
            raise DenseDemoError(
                "parameter servers do not scale losses. Use bf16 in place of fp16."
            )
        self._iterations = int(self._learner.optimizer.iterations)
        self._begin_round()
        self._is_in_round = True

    def _note_done(self, loss: float) -> None:
        self._outstanding -= 1
        self._iterations += 1
        self.losses.append(loss)

    def _abandon_round(self, damage: str) -> None:
        """Notes that the round cannot be ended, and why the model is therefore that of no step."""
        self._is_in_round = False
        self._damage = damage

    @abstractmethod
    def _begin_round(self) -> None:
        """Gives the servers the dense weights and their optimizer state."""

    @abstractmethod
    def _end_round(self) -> None:
        """Lets the batches that were begun finish, and fetches the dense weights. Others may stay queued."""

    @abstractmethod
    def _is_idle(self) -> bool:
        """Returns whether no worker has a batch that it may yet apply."""

    @abstractmethod
    def _can_take_more(self) -> bool:
        """Returns whether another batch may be sent while earlier ones are outstanding."""

    @abstractmethod
    def _send(self, batch: Nest) -> None:
        """Hands a batch over, without waiting for it."""

    @abstractmethod
    def _await_loss(self) -> None:
        """Waits until a batch is done, and calls `_note_done`."""

    @abstractmethod
    def _drop_unsent(self) -> None:
        """Drops the batches that an earlier loop has left queued."""
