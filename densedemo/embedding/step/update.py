"""One step of an optimizer: a collective half for each worker, and then a local half for the process."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from densedemo.embedding import phases
from densedemo.embedding.engines.base import Engine
from densedemo.embedding.request import RowGradients
from densedemo.embedding.rules import Rule
from densedemo.embedding.step import dense, drift, reduction
from densedemo.embedding.step.accumulation import Accumulator, ByTable, summed_by_key
from densedemo.embedding.step.loss_scale import LossScale
from densedemo.embedding.step.statistics import Statistics

Pairs = Sequence[tuple[tf.Tensor, Any]]  # of gradient and variable


@dataclass(frozen=True)
class WorkerStep:
    """What a worker brings from the collective half to the local one."""

    reduced: reduction.ReducedGradients
    by_key: ByTable | None  # with earlier micro-batches; only where an option needs it


@dataclass(frozen=True)
class Update:
    """An optimizer's parts and settings, as they stand when a step is traced."""

    engine: Engine
    rule: Rule
    rates: dense.Rates
    dense_optimizer: Any
    iterations: Any
    loss_factor: Any  # that the loss was multiplied by
    loss_scale: LossScale | None
    accumulator: Accumulator | None
    clipnorm: float | None

    def reduce(
        self,
        own: reduction.WorkerGradients,
        samples: tf.Tensor,
        numbers: tf.Tensor | None = None,
        statistics: dict[str, tf.Tensor] | None = None,
        overlap: bool = True,
    ) -> WorkerStep:
        """The collective half. It reports what stops the step, and all workers find the same.

        With `overlap`, the all-reduce does not wait for the rows' gradients.
        """
        engine, comm, extras, by_key = self.engine, self.engine.comm, dict(statistics or {}), None
        if not overlap:
            own = replace(own, rows=list(map(engine.await_gradients, own.rows)))
        if comm.process_count > 1:
            weights = [variable for _, variable in own.dense]
            extras["drift"] = drift.fingerprints(comm, self.rates.all(), weights, self.iterations)
        reduced = reduction.all_reduce(comm, own, samples, numbers, extras)
        if overlap:
            reduced = replace(reduced, rows=list(map(engine.await_gradients, own.rows)))
        if reduced.replicas:
            reduced = reduced.with_replicas(engine)
        if self.accumulator or self.clipnorm:
            earlier = self.accumulator.rows_of(comm.local_index()) if self.accumulator else {}
            by_key = summed_by_key(engine, reduced.rows, 1 / self.loss_factor, earlier)
        if self.clipnorm and by_key:
            worker = comm.local_index()
            own_squares = _squares([p.values for t, p in by_key.items() if engine.saves(t, worker)])
            squares = comm.all_reduce(own_squares[tf.newaxis])[0]
            overflowed = reduced.overflowed | ~tf.math.is_finite(squares)
            extras = reduced.extras | {"squares": squares}
            reduced = replace(reduced, extras=extras, overflowed=overflowed)
        reduced.check(self.iterations, self.loss_scale)
        if "drift" in extras:
            drift.check(reduced.extras["drift"], self.iterations)
        return WorkerStep(reduced, by_key)

    def apply(
        self, workers: Sequence[WorkerStep], go: tf.Tensor, statistics: Statistics | None = None
    ) -> None:
        """The local half, outside `Communicator.run`. Without `go`, it takes the step's traces back."""
        first, devices = workers[0].reduced, self.engine.comm.devices.table_names

        def discard() -> None:
            for device, worker in zip(devices, workers, strict=True):
                with tf.device(device):
                    self.engine.discard(worker.reduced.rows)

        go &= first.samples > 0
        tf.cond(go & ~first.overflowed, lambda: self._take(workers), discard)
        if statistics:
            statistics.settle(first.extras, go)
        if loss_scale := self.loss_scale:
            tf.cond(go, lambda: loss_scale.adapt(first.overflowed), lambda: None)

    def _take(self, workers: Sequence[WorkerStep]) -> None:
        first, by_key = workers[0].reduced, [worker.by_key or {} for worker in workers]
        if workers[0].by_key is None:
            rows = [worker.reduced.rows for worker in workers]
            return self._step(first.dense, rows, 1 / (first.samples * self.loss_factor))
        sums = [(g / tf.cast(self.loss_factor, g.dtype), variable) for g, variable in first.dense]
        squares = first.extras.get("squares", 0.0)
        if not (accumulator := self.accumulator):
            return self._step_by_key(sums, by_key, squares, first.samples)
        sums, samples, is_due = accumulator.add(sums, by_key, first.samples)

        def step() -> None:
            self._step_by_key(sums, by_key, squares, samples)
            accumulator.reset()

        tf.cond(is_due, step, lambda: None)
        return None

    def _step_by_key(
        self, sums: Pairs, by_key: Sequence[ByTable], row_squares: Any, samples: tf.Tensor
    ) -> None:
        scale, rows = 1 / samples, []
        if self.clipnorm:
            norm = scale * tf.sqrt(row_squares + _squares([gradient for gradient, _ in sums]))
            scale *= self.clipnorm / tf.maximum(norm, self.clipnorm)
        for i, device in enumerate(self.engine.comm.devices.table_names):
            with tf.device(device):
                rows.append([self.engine.from_keys(i, by_key[i])] if by_key[i] else [])
        self._step(sums, rows, scale)

    def _step(self, sums: Pairs, rows: Sequence[Sequence[RowGradients]], scale: tf.Tensor) -> None:
        """Inside a strategy's replica a Keras optimizer would all-reduce the gradients again.

        So the dense weights are stepped here, on the first device, and copied to any others.
        """
        comm, count = self.engine.comm, self.iterations + 1
        tables = dict.fromkeys(table for own in rows for each in own for table in each.tables)
        rates = {
            own: self.rates.of_tables(own) for own in dict.fromkeys(t.learning_rate for t in tables)
        }
        rules = {t: (self.rule.for_table(t), rates[t.learning_rate]) for t in tables}

        def update_tables() -> None:
            for device, own in zip(comm.devices.table_names, rows, strict=True):
                if own:
                    with tf.device(device):
                        self.engine.update(own, rules, count, scale)
            self.engine.cut_if_due(list(tables))

        dense_scale = phases.mark_after("dense_update", scale, update_tables)
        self.rates.give_to(self.dense_optimizer)
        self.dense_optimizer.apply(
            [gradient * tf.cast(dense_scale, gradient.dtype) for gradient, _ in sums],
            [dense.first_copy(comm, variable) for _, variable in sums],
        )
        dense.copy_to_other_devices(comm, [variable for _, variable in sums])
        self.iterations.assign_add(1)


def _squares(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return sum(
        (tf.reduce_sum(tf.square(tf.cast(t, tf.float32))) for t in tensors), tf.constant(0.0)
    )
