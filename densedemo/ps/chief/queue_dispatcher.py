"""The dispatcher of our own engine. It fills the workers' queue, and has the servers commit and evict."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field
from typing import NoReturn

import numpy as np
import tensorflow as tf

from densedemo import console
from densedemo.arrays import Nest, Tensor
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.engine import table_histories
from densedemo.embedding.table import Table
from densedemo.errors import DivergedError, SharedError
from densedemo.layers import preprocessing
from densedemo.layers.seeds import shared_seeds
from densedemo.ps import dense, packing
from densedemo.ps.chief.dispatcher import Dispatcher, DispatchOptions
from densedemo.ps.chief.draws import Draws
from densedemo.ps.chief.figures import BatchFigures
from densedemo.ps.cluster.errors import UnreachableError
from densedemo.ps.communicator import ChiefCommunicator
from densedemo.ps.dense import DenseLayout
from densedemo.ps.engine import ServedEngine
from densedemo.ps.messages import (
    DenseSlice,
    PlacementSpec,
    Rates,
    RoundPlan,
    RoundStart,
    WorkItem,
    WorkResult,
)
from densedemo.ps.server.service import Server
from densedemo.runtime import watchdog
from densedemo.training.inputs import batches
from densedemo.training.learner import Learner
from densedemo.training.step.dense import slots_of
from densedemo.training.step.figures import StepFigures

_POLL_SECONDS = 0.25
# The batches for which tables must have room, for each worker. A worker has one out and one queued, and the
# rest is a margin for a rise in new keys.
_MIN_ROOM_PER_WORKER = 4


@dataclass
class _SentBatch:
    """A batch that is not yet done, with the workers and results of its finished parts."""

    parts: int
    samples: int
    needs_commit: bool
    results: list[tuple[int, WorkResult]] = field(default_factory=list)


class QueueDispatcher(Dispatcher):
    """Batches are numbered from the start of this process. A server's version counts those it has applied."""

    def __init__(
        self,
        comm: ChiefCommunicator,
        engine: ServedEngine,
        learner: Learner,
        options: DispatchOptions,
        shared_flags: Mapping[str, str],
    ) -> None:
        super().__init__(learner, options, checks_keys=not options.sync)
        self._engine = engine
        self._servers = engine.servers
        self._roster = comm.roster
        self._queue = comm.queue
        self._workers = comm.pod.count("worker")
        self._shared_flags = dict(shared_flags)
        self._max_staleness = 0 if options.sync else options.max_staleness
        self._next_number = 0
        self._parts = 0  # Those of each batch. The first batch decides it.
        self._sent: dict[int, _SentBatch] = {}
        self._rates_graph: Callable[[Tensor], Tensor] | None = None
        self._batches_until_full: float | None = None  # By the servers' last estimate.
        self._has_warned_of_full_table = False
        self._figures = BatchFigures()
        self._draws = Draws(learner, shared_seeds)

    def take_figures(self) -> StepFigures:
        if not self._queue.applied:
            return StepFigures()
        sums = self._servers.call_all(lambda _, peer: peer.start(Server.take_sums))
        figures, self._figures = self._figures, BatchFigures()
        return figures.joined_with(sums, {self._servers.number_of(t): t for t in self._trained})

    def _begin_round(self) -> None:
        model, queue = self._learner.model, self._queue
        self._update = update = self._learner.optimizer.update_on(self._engine)
        self._layout = DenseLayout(model, len(self._servers), self.options.dense_slice_bytes)
        self._trained = tables_of(model.trainable_weights)
        optimizer = dense.config_for_servers(update.dense_optimizer, self._layout.weights)
        tables = tables_of(model.weights)
        histories = table_histories(self._engine, tables)  # This also creates them on the servers.
        # Both kinds of offset turn a count of applied batches into another count.
        self._iteration_offset = int(update.iterations) - queue.applied
        self._clock_offsets = {
            table: history.clock - queue.applied
            for table, history in zip(tables, histories, strict=True)
            if table in self._trained and table.has_lifetimes
        }
        self._draws.begin_round(queue.applied)
        self._start_servers(optimizer)
        queue.open(self._plan(tables), self._max_staleness)

    def _start_servers(self, optimizer: dict[str, object]) -> None:
        layout, update, queue = self._layout, self._update, self._queue
        rules = {}
        for table in self._trained:
            rule = self._engine.catalog.rules[table]
            rules[self._servers.number_of(table)] = rule.name, list(astuple(rule))
        weights = dense.flatten(layout.weights).numpy()
        statistics = dense.flatten(layout.statistics).numpy()
        slots = slots_of(update.dense_optimizer)
        state = {kind: dense.flatten(variables).numpy() for kind, variables in slots.items()}
        overlaps = self._max_staleness != 0

        def start_for(server: int) -> RoundStart:
            share = DenseSlice(
                layout.slice_of(weights, server),
                statistics if server == 0 else statistics[:0],
                queue.applied,
                {kind: layout.slice_of(flat, server) for kind, flat in state.items()},
            )
            iterations = int(update.iterations)
            return RoundStart(queue.round + 1, share, optimizer, iterations, rules, overlaps)

        self._servers.call_all(lambda i, peer: peer.start(Server.begin_round, start_for(i)))

    def _plan(self, tables: list[Table]) -> RoundPlan:
        placements = self._engine.placements
        return RoundPlan(
            self._shared_flags,
            dense.signature_of(self._learner.model),
            {t.name: (self._servers.number_of(t), PlacementSpec.of(placements[t])) for t in tables},
            self._layout.servers,
            [np.asarray(weight.numpy()) for weight in self._layout.constants],
        )

    def _end_round(self) -> None:
        self._queue.close()
        while not self._queue.is_idle:
            self._collect()
        self._fetch_dense()

    def _fetch_dense(self) -> None:
        update, layout = self._update, self._layout
        slices = self._servers.call_all(lambda _, peer: peer.start(Server.pull, True))
        if {share.version for share in slices} != {self._queue.applied}:
            self._damage = "some servers have applied a batch that others have not"
        dense.assign(layout.weights, np.concatenate([share.weights for share in slices]))
        dense.assign(layout.statistics, slices[0].statistics)
        for kind, slots in slots_of(update.dense_optimizer).items():
            dense.assign(slots, np.concatenate([share.state[kind] for share in slices]))
        for counter in (update.iterations, update.dense_optimizer.iterations):
            counter.assign(self._iteration_offset + self._queue.applied)
        self._draws.end_round(self._queue.applied)
        preprocessing.after_loading(self._learner.model)

    def _is_idle(self) -> bool:
        return self._queue.is_idle

    def _can_take_more(self) -> bool:
        return self._queue.waiting < self._workers and not self._evicts_after(self._next_number)

    def _evicts_after(self, applied: int) -> bool:
        """Returns whether some table is cut once so many batches have been applied."""
        offsets = self._clock_offsets.items()
        return any((offset + applied) % table.cut_period == 0 for table, offset in offsets)

    def _send(self, batch: Nest) -> None:
        self._parts = self._parts or self._count_parts(batch)
        number, samples = self._next_number, int(batches.size_of(batch))
        step = self._iteration_offset + number
        rates = self._rates_at(step)
        parts = batches.divide(batch, min(self._parts, samples))
        needs_commit = self._needs_commit()
        self._sent[number] = _SentBatch(len(parts), samples, needs_commit)
        settings = step, needs_commit, self._draws.before(number, batch)
        items = [
            WorkItem(number, i, len(parts), samples, rates, packing.pack(part), *settings)
            for i, part in enumerate(parts)
        ]
        self._queue.add(items)
        self._next_number += 1

    def _needs_commit(self) -> bool:
        """Returns whether the next batch is applied only once every server has found room for its keys.

        Such a batch is alone in flight. So asynchronous training has them only near a table's limit.
        """
        if self._max_staleness == 0:
            return any(not table.rows for table in self._trained)
        if self._batches_until_full is None:
            return any(table.max_rows_per_worker for table in self._trained)
        is_nearly_full = self._batches_until_full < _MIN_ROOM_PER_WORKER * self._workers
        if is_nearly_full and self._workers > 1 and not self._has_warned_of_full_table:
            self._has_warned_of_full_table = True
            console.warn(
                "A table is nearly full. While it goes on growing, batches run one at a time. Raise "
                "--max_vocabulary_size_per_gpu (max_rows_per_worker), or use more servers."
            )
        return is_nearly_full

    def _count_parts(self, batch: Nest) -> int:
        """Workers do not talk to each other, so a batch whose samples depend on each other stays whole."""
        if not self.options.sync or self._workers == 1:
            return 1
        if self._learner.needs_whole_batch(batch):
            self._idle_warning.warn(
                "This model's gradient needs the whole batch, for a layer that spans workers, its loss, a "
                "penalty or clipping. So each synchronous step runs on one worker, while the others are "
                "idle.",
                "run_sok_mpi divides such a batch exactly.",
            )
            return 1
        if int(batches.size_of(batch)) < self._workers:
            self._idle_warning.warn(
                "A batch has fewer samples than there are workers to divide it."
            )
        return self._workers

    def _rates_at(self, step: int) -> Rates:
        if not self._rates_graph:
            function = tf.function(self._compute_rates, autograph=False)
            self._rates_graph = function.get_concrete_function(tf.TensorSpec([], tf.int64))
        dense_rate, *table_rates = self._rates_graph(tf.constant(step, tf.int64)).numpy().tolist()
        numbers = map(self._servers.number_of, self._trained)
        return Rates(dense_rate, dict(zip(numbers, table_rates, strict=True)))

    def _compute_rates(self, step: Tensor) -> Tensor:
        """Returns the rate of the dense weights, followed by that of each trained table."""
        update = self._update
        update.iterations.assign(step)
        update.rates.give_to(update.dense_optimizer)
        stated = [table.learning_rate for table in self._trained]
        scheduled = {rate: update.rates.of_tables(rate) for rate in set(stated)}
        dense_rate = tf.cast(update.dense_optimizer.learning_rate, tf.float32)
        return tf.stack([dense_rate, *(scheduled[rate] for rate in stated)])

    def _await_loss(self) -> None:
        while not self.losses:
            self._collect()

    def _collect(self) -> None:
        worker, result = self._next_result()
        if result.error is not None:
            self._fail(result)
        self._count(worker, result)

    def _count(self, worker: int, result: WorkResult) -> None:
        """Notes a part that is done, and finishes its batch if that was the last."""
        self.batches_by_worker[worker] += 1
        sent = self._sent[result.batch]
        sent.results.append((worker, result))
        if len(sent.results) < sent.parts:
            return
        del self._sent[result.batch]
        if sent.needs_commit:
            self._servers.call_all(lambda _, peer: peer.start(Server.commit))
        results = sorted((part for _, part in sent.results), key=lambda part: part.part)
        self.staleness += [part.staleness for part in results if part.staleness is not None][:1]
        self._batches_until_full = min(part.batches_until_full for part in results)
        if sent.parts > 1:
            self._idle_warning.note_step([(index, part.seconds) for index, part in sent.results])
        if self._evicts_after(self._queue.applied + 1):
            self._engine.lifetimes.maybe_evict(list(self._clock_offsets))
        self._queue.count_applied()
        self._figures.add(results, sent.samples)
        self._note_done(sum(part.loss for part in results) / sent.samples)

    def _next_result(self) -> tuple[int, WorkResult]:
        """Waits for a worker's result. It counts polls, so that time stands still in a suspended job."""
        timeout, waited, without_workers = self._roster.timeout, 0.0, 0.0
        while not (collected := self._queue.collect(_POLL_SECONDS)):
            watchdog.progressed()
            has_workers = any(self._roster.is_alive("worker", i) for i in range(self._workers))
            waited += _POLL_SECONDS
            without_workers = 0 if has_workers else without_workers + _POLL_SECONDS
            if without_workers > timeout or waited > max(10 * timeout, 600):
                self._abandon_round("batches were still in flight")
                what = (
                    "no worker has finished a batch" if has_workers else "there has been no worker"
                )
                raise UnreachableError(
                    f"{what} for {without_workers or waited:g} seconds. Their logs may say why."
                )
        return collected

    def _fail(self, failure: WorkResult) -> NoReturn:
        """Raises the earliest batch's error, once the others in flight have finished.

        A save may follow, unless one of those came after the bad batch.
        """
        queue, failures = self._queue, [failure]
        queue.drop_waiting()
        while not queue.is_idle:
            worker, result = self._next_result()
            if result.error is None:
                self._count(worker, result)
            else:
                failures.append(result)
        self._is_in_round = False
        self._servers.call_all(lambda _, peer: peer.start(Server.roll_back))
        self._fetch_dense()
        self._drop_unsent()
        first = min(failures, key=lambda result: result.batch)
        if queue.applied > first.batch:
            self._damage = "other workers have applied batches that come after the one that failed"
        raise (DivergedError if first.has_diverged else SharedError)(first.error)

    def _drop_unsent(self) -> None:
        self._queue.drop_waiting()
        self._sent.clear()
        self._next_number = self._queue.applied
        self._outstanding = 0
