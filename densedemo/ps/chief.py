"""The chief: it fills the queue, cuts the tables, and holds the dense weights between rounds."""

from collections import defaultdict
from dataclasses import astuple
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from densedemo import console
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.context import current
from densedemo.embedding.engine import table_histories
from densedemo.errors import DivergedError, SharedError, UnreachableError
from densedemo.layers import preprocessing
from densedemo.ps import dense, messages, wire
from densedemo.ps.cluster.membership import Chief
from densedemo.ps.dense import DenseLayout
from densedemo.ps.dispatch import Dispatcher, Options
from densedemo.ps.engine import ServedEngine
from densedemo.ps.messages import Dense, Round, SharedFlags
from densedemo.ps.queue import Queue, Result, Ticket
from densedemo.ps.screening import KeyScreen
from densedemo.runtime import watchdog
from densedemo.training.inputs import batches
from densedemo.training.learner import Learner
from densedemo.training.step.dense import slots_of

_SECONDS_BETWEEN_CHECKS = 0.25
# Each worker has a batch out and one queued. The rest is a margin for a rise in new keys.
_LEAST_HEADROOM_A_WORKER = 4


class QueueDispatcher(Dispatcher):
    """Batches are numbered from the start of this process. A server's version counts those it has applied."""

    def __init__(
        self, engine: ServedEngine, chief: Chief, learner: Learner, options: Options
    ) -> None:
        super().__init__(engine, learner, options)
        self._servers, self._chief, self._workers = engine, chief, chief.pod.count("worker")
        self._queue = Queue(
            lambda index: chief.is_there("worker", index), chief.timeout / 2, self._workers
        )
        self._queue.max_staleness = 0 if options.sync else options.max_staleness
        self._next, self._parts = 0, 0  # the next batch's number, and how many parts a batch has
        self._sizes: dict[
            int, tuple[int, int]
        ] = {}  # the parts and samples of each outstanding batch
        self._results: dict[int, list[tuple[int, Result]]] = defaultdict(list)  # with their workers
        self._rates_at: Any = None
        self._screen = None if options.sync else KeyScreen(learner.model)
        self._held: set[int] = set()  # the outstanding batches that wait to be committed
        self._headroom: float | None = None  # in batches, by the servers' last word
        self._has_warned_of_headroom = False

    def _begin_round(self) -> None:
        model, engine, queue = self._learner.model, self._servers, self._queue
        self._update = update = self._learner.optimizer.update_on(engine)
        size, servers = DenseLayout(model, 1).size, engine.placements.workers
        holders = min(servers, max(1, 4 * size // (self.options.dense_slice_bytes or 1)))
        self._layout = layout = DenseLayout(model, holders)
        config = dense.config_for_servers(update.dense_optimizer, layout.weights)
        self._trained = tables_of(model.trainable_weights)
        histories = table_histories(
            engine, tables := tables_of(model.weights)
        )  # which also creates them
        # By what must be added to the count of applied batches:
        self._first_iteration = int(update.iterations) - queue.applied
        self._clocks = {
            t: h.clock - queue.applied
            for t, h in zip(tables, histories, strict=True)
            if t in self._trained and t.has_lifetimes
        }
        rules = {
            engine.servers.directory[t][0]: [
                engine.catalog.rules[t].name,
                *astuple(engine.catalog.rules[t]),
            ]
            for t in self._trained
        }
        weights, statistics = (
            dense.flatten(own).numpy() for own in (layout.weights, layout.statistics)
        )
        state = {
            kind: dense.flatten(own).numpy()
            for kind, own in slots_of(update.dense_optimizer).items()
        }

        overlaps = queue.max_staleness != 0

        def share(i: int) -> list[Round]:
            slices = {kind: layout.slice_of(flat, i) for kind, flat in state.items()}
            own = Dense(
                layout.slice_of(weights, i),
                statistics[: len(statistics) * (i == 0)],
                queue.applied,
                slices,
            )
            return [Round(queue.round + 1, own, config, int(update.iterations), rules, overlaps)]

        engine.servers.call_all("begin", share)
        plan = {
            "model": [
                {t.name: t.width for t in tables},
                sorted(t.name for t in self._trained),
                layout.shapes(),
            ],
            "tables": {
                t.name: [engine.servers.directory[t][0], messages.describe(engine.placements[t])]
                for t in tables
            },
            "flags": current().state_of(SharedFlags),
            "dense_servers": holders,
            "constants": [weight.numpy() for weight in layout.constants],
        }
        queue.round += 1
        self._chief.answers = {"take": queue.take, "plan": lambda: plan}
        queue.set_open(True)

    def _end_round(self) -> None:
        self._queue.set_open(False)
        while not self._queue.is_quiet:
            self._collect()
        self._fetch_dense()

    def _fetch_dense(self) -> None:
        slices = [
            messages.read(Dense, own)
            for own in self._servers.servers.call_all("pull", lambda _: [True])
        ]
        if {own.version for own in slices} != {self._queue.applied}:
            self._damage = "some servers have applied a batch that others have not"
        update, model = self._update, self._learner.model
        dense.assign(self._layout.weights, np.concatenate([own.weights for own in slices]))
        dense.assign(self._layout.statistics, slices[0].statistics)
        for kind, slots in slots_of(update.dense_optimizer).items():
            dense.assign(slots, np.concatenate([own.state[kind] for own in slices]))
        for counter in (update.iterations, update.dense_optimizer.iterations):
            counter.assign(self._first_iteration + self._queue.applied)
        preprocessing.after_loading(model)

    def _is_quiet(self) -> bool:
        return self._queue.is_quiet

    def _can_take_more(self) -> bool:
        return self._queue.waiting < self._workers and not self._cuts_after(self._next)

    def _cuts_after(self, count: int) -> bool:
        return any((clock + count) % table.cut_period == 0 for table, clock in self._clocks.items())

    def _send(self, batch: Any) -> None:
        self._parts = self._parts or self._choose_parts(batch)
        samples, numbers = (
            int(batches.size_of(batch)),
            [self._servers.servers.directory[t][0] for t in self._trained],
        )
        step = self._first_iteration + self._next
        rates = dict(zip([-1, *numbers], self._rates(step), strict=True))
        parts = batches.divide(batch, min(self._parts, samples))
        self._sizes[self._next] = len(parts), samples
        if is_held := self._must_hold():
            self._held.add(self._next)
        self._queue.add(
            [
                Ticket(self._next, i, len(parts), samples, rates, wire.pack(p), step, is_held)
                for i, p in enumerate(parts)
            ]
        )
        self._next += 1

    def _must_hold(self) -> bool:
        """Whether the next batch is applied only once every server has found room for its keys.

        Such a batch is alone in flight. So asynchronous training holds batches only near a table's limit.
        """
        if self._queue.max_staleness == 0:
            return any(not table.rows for table in self._trained)
        if self._headroom is None:
            return any(table.max_rows_per_worker for table in self._trained)
        is_tight = self._headroom < _LEAST_HEADROOM_A_WORKER * self._workers
        if is_tight and self._workers > 1 and not self._has_warned_of_headroom:
            self._has_warned_of_headroom = True
            console.warn(
                "A table is nearly full. While it goes on growing, batches run one at a time. Raise "
                "--max_vocabulary_size_per_gpu (max_rows_per_worker), or use more servers."
            )
        return is_tight

    def _choose_parts(self, batch: Any) -> int:
        """Workers do not talk to each other, so a batch whose samples bear on each other stays whole."""
        if not self.options.sync or self._workers == 1:
            return 1
        if not self._learner.needs_whole_batch(batch):
            if int(batches.size_of(batch)) < self._workers:
                self._idleness.warn(
                    "A batch has fewer samples than there are workers to divide it."
                )
            return self._workers
        self._idleness.warn(
            "This model's gradient needs the whole batch, for a layer that spans workers, its loss, a "
            "penalty or clipping. So each synchronous step runs on one worker, while the others are idle.",
            "run_sok_mpi divides such a batch exactly.",
        )
        return 1

    def _rates(self, iteration: int) -> list[float]:
        update = self._update

        def rates(count: tf.Tensor) -> tf.Tensor:
            update.iterations.assign(count)
            update.rates.give_to(update.dense_optimizer)
            own = {
                rate: update.rates.of_tables(rate)
                for rate in {t.learning_rate for t in self._trained}
            }
            dense_rate = tf.cast(update.dense_optimizer.learning_rate, tf.float32)
            return tf.stack([dense_rate, *(own[table.learning_rate] for table in self._trained)])

        self._rates_at = self._rates_at or tf.function(
            rates, autograph=False
        ).get_concrete_function(tf.TensorSpec([], tf.int64))
        return self._rates_at(tf.constant(iteration, tf.int64)).numpy().tolist()

    def _await_one(self) -> None:
        while not self.losses:
            self._collect()

    def _collect(self) -> None:
        worker, result = self._next_result()
        if result.error:
            self._fail(worker, result)
        self._count(worker, result)

    def _count(self, worker: int, result: Result) -> None:
        self.tally.batches_by_worker[worker] += 1
        (parts, samples), done = self._sizes[result.batch], self._results[result.batch]
        done.append((worker, result))
        if len(done) < parts:
            return
        del self._sizes[result.batch], self._results[result.batch]
        if result.batch in self._held:
            self._held.remove(result.batch)
            self._servers.servers.call_all("commit", lambda _: [])
        results = sorted((each for _, each in done), key=lambda each: each.part)
        self.tally.staleness += [each.staleness for each in results if each.staleness is not None][
            :1
        ]
        self._headroom = min(each.headroom for each in results)
        if parts > 1:
            self._idleness.note_step([(who, each.seconds) for who, each in done])
        if self._cuts_after(self._queue.applied + 1):
            self._servers.lifetimes.maybe_evict(list(self._clocks))
        self._queue.count_applied()
        self._done(sum(each.loss for each in results) / samples)

    def _next_result(self) -> tuple[int, Result]:
        timeout, alone, waited = self._chief.timeout, 0.0, 0.0
        while not (found := self._queue.collect(_SECONDS_BETWEEN_CHECKS)):
            watchdog.progressed()
            is_alone = not any(self._chief.is_there("worker", i) for i in range(self._workers))
            alone, waited = (
                (alone + _SECONDS_BETWEEN_CHECKS) * is_alone,
                waited + _SECONDS_BETWEEN_CHECKS,
            )
            if alone > timeout or waited > max(10 * timeout, 600):
                self._is_in_a_round, self._damage = False, "batches were still in flight"
                what = "there has been no worker" if is_alone else "no worker has finished a batch"
                raise UnreachableError(
                    f"{what} for {alone or waited:g} seconds. Their logs may say why."
                )
        return found

    def _fail(self, worker: int, result: Result) -> NoReturn:
        """The other batches in flight finish first. If none came after the bad one, a save may follow."""
        failed, queue = list[Result](), self._queue
        queue.drop_waiting()
        while True:
            if result.error:
                failed.append(result)
            else:
                self._count(worker, result)
            if queue.is_quiet:
                break
            worker, result = self._next_result()
        self._is_in_a_round = False
        self._servers.servers.call_all("roll_back", lambda _: [])
        self._fetch_dense()
        self._forget_waiting()
        first = min(failed, key=lambda each: each.batch)
        assert first.error
        if queue.applied > first.batch:
            self._damage = "other workers have applied batches that come after the one that failed"
        kind, message = first.error
        raise (DivergedError if kind == DivergedError.__name__ else SharedError)(message)

    def _forget_waiting(self) -> None:
        self._queue.drop_waiting()
        self._sizes.clear()
        self._held.clear()
        self._results.clear()
        self._next, self._outstanding = self._queue.applied, 0
