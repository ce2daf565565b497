"""One step of an optimizer: a collective half for each worker, and then a local half for the process.

With the native or CUDA kernels and a built-in rule, the update is queued before the host knows the
verdict. Its kernels read the verdict themselves, and do nothing if the step has failed. Every other
update waits for the verdict.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tensorflow as tf

from densedemo.embedding import checks, phases
from densedemo.embedding.engine import Engine
from densedemo.embedding.lookup.protocol import RowGradients
from densedemo.embedding.table import Table
from densedemo.kernels.interface import CoreKernels, Kernels
from densedemo.kernels.rules import Rule
from densedemo.training.step import dense, drift, reduction
from densedemo.training.step.accumulation import Accumulator, ByTable, summed_by_key
from densedemo.training.step.fused import FusedStep
from densedemo.training.step.loss_scale import LossScale
from densedemo.training.step.statistics import Statistics
from densedemo.training.step.verdict import Report, Summary, Verdict, judge

Pairs = Sequence[tuple[tf.Tensor, Any]]  # of gradient and variable
RowsByWorker = Sequence[Sequence[RowGradients]]


@dataclass(frozen=True)
class WorkerStep:
    """What a worker brings from the collective half to the local one."""

    reduced: reduction.ReducedGradients
    verdict: Verdict
    by_key: ByTable | None  # with earlier micro-batches; only where an option needs it
    row_squares: tf.Tensor | float  # the squared norm of all workers' `by_key`, for clipping


@dataclass(frozen=True)
class Update:
    """An optimizer's parts and settings, as they stand when a step is traced."""

    engine: Engine
    kernels: Kernels  # beside the dense layers
    rule: Rule
    rates: dense.Rates
    dense_optimizer: Any
    fused: FusedStep | None  # if it can stand in for `dense_optimizer`
    iterations: Any
    loss_factor: Any  # that the loss was multiplied by
    loss_scale: LossScale | None
    accumulator: Accumulator | None
    clipnorm: float | None

    def reduce(
        self,
        own: reduction.WorkerGradients,
        report: Report,
        statistics: dict[str, tf.Tensor] | None = None,
        overlap: bool = True,
    ) -> WorkerStep:
        """The collective half. It reports what stops the step, and all workers find the same.

        With `overlap`, the all-reduce does not wait for the rows' gradients.
        """
        engine, comm, fingerprints = self.engine, self.engine.comm, None
        if not overlap:
            own = replace(own, rows=[sent.arrived() for sent in own.rows])
        if comm.process_count > 1:
            weights = [variable for _, variable in own.dense]
            fingerprints = drift.fingerprints(comm, self.rates.all, weights, self.iterations)
        summary = Summary(comm, report, own.rows, fingerprints)
        reduced = reduction.all_reduce(comm, self.kernels, own, summary, statistics or {})
        if overlap:
            reduced = replace(reduced, rows=[sent.arrived() for sent in own.rows])
        reduced = reduced.with_replicas(engine)
        by_key, squares = self._sum_by_key(reduced.rows)

        drifted = []
        if fingerprints is not None:
            drifted.append(drift.check(comm, reduced.summary, fingerprints.shape, self.iterations))
        # Zero times what is not finite is NaN.
        gradients = [*reduced.flat, *([0.0 * squares] if self.clipnorm else [])]
        verdict = judge(
            comm,
            self.kernels,
            summary,
            reduced.summary,
            gradients,
            [*checks.collected_so_far(), *drifted],
            loss_factor=self.loss_factor,
            loss_scale=self.loss_scale,
            step=self.iterations,
        )
        for check in drifted:
            checks.report(check.failed, check.problems, check.values)
        return WorkerStep(reduced, verdict, by_key, squares)

    def apply(self, workers: Sequence[WorkerStep], statistics: Statistics | None = None) -> None:
        """The local half, outside `Communicator.run`. It takes back the traces of a step that has failed."""
        first, comm = workers[0], self.engine.comm
        with comm.on_host():
            steps = first.verdict.scale > 0
        weights = [variable for _, variable in first.reduced.dense]
        if self.engine.rollback and self._fused_for(weights) and first.by_key is None:
            self._queue_ahead(workers, steps)
        else:
            tf.cond(steps, partial(self._take, workers), partial(self._discard, workers))
        if statistics:
            statistics.settle(first.reduced.statistics, first.verdict.is_sound)
        if self.loss_scale:
            with comm.on_host():
                adapt = partial(self.loss_scale.adapt, first.verdict.overflowed)
                tf.cond(first.verdict.is_sound, adapt, lambda: None)

    def _sum_by_key(self, rows: Sequence[RowGradients]) -> tuple[ByTable | None, Any]:
        """The last two fields of `WorkerStep`. With clipping it is a collective."""
        if not (self.accumulator or self.clipnorm):
            return None, 0.0
        engine, worker = self.engine, self.engine.comm.local_index()
        earlier = self.accumulator.rows_of(worker) if self.accumulator else {}
        by_key = summed_by_key(engine, rows, 1 / self.loss_factor, earlier)
        if not (self.clipnorm and by_key):
            return by_key, 0.0
        own = _squares(
            [part.values for t, part in by_key.items() if engine.catalog.is_primary(t, worker)]
        )
        return by_key, engine.comm.all_reduce(own[tf.newaxis])[0]

    def _fused_for(self, weights: Sequence[Any]) -> FusedStep | None:
        is_core = isinstance(self.kernels, CoreKernels)
        suits = self.fused and is_core and self.fused.suits(self.engine.comm, weights)
        return self.fused if suits else None

    def _queue_ahead(self, workers: Sequence[WorkerStep], steps: tf.Tensor) -> None:
        """Only the counters, and the clean-up after a failed step, wait for the host's `steps`."""
        comm, first = self.engine.comm, workers[0]
        rows, weights = [w.reduced.rows for w in workers], [v for _, v in first.reduced.dense]
        on_host = comm.devices.table_device == "cpu"
        scales = [first.verdict.scale if on_host else w.verdict.device_scale for w in workers]
        stepped = self._step_rows(rows, scales)
        self._step_dense(weights, first.reduced.flat, first.verdict.device_scale, stepped)
        with comm.on_host():
            skipped = ~steps
        assert self.engine.rollback
        self._at_each_owner(rows, partial(self.engine.rollback.roll_back, when=skipped))
        self._finish(weights, rows, steps)

    def _discard(self, workers: Sequence[WorkerStep]) -> None:
        self._at_each_owner(
            [worker.reduced.rows for worker in workers], self.engine.updater.discard
        )

    def _take(self, workers: Sequence[WorkerStep]) -> None:
        first, by_key = workers[0], [worker.by_key or {} for worker in workers]
        if first.by_key is None:
            rows = [worker.reduced.rows for worker in workers]
            return self._step(first.reduced.dense, rows, first.verdict.device_scale)
        sums = [(g / tf.cast(self.loss_factor, g.dtype), v) for g, v in first.reduced.dense]
        if not (accumulator := self.accumulator):
            return self._step_by_key(sums, by_key, first.row_squares, first.verdict.samples)
        sums, samples, is_due = accumulator.add(sums, by_key, first.verdict.samples)

        def step() -> None:
            self._step_by_key(sums, by_key, first.row_squares, samples)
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
                rows.append([self.engine.updater.from_keys(i, by_key[i])] if by_key[i] else [])
        self._step(sums, rows, scale)

    def _step(self, sums: Pairs, rows: RowsByWorker, scale: tf.Tensor) -> None:
        weights = [variable for _, variable in sums]
        stepped = self._step_rows(rows, [scale] * len(rows))
        self._step_dense(weights, [gradient for gradient, _ in sums], scale, stepped)
        self._finish(weights, rows, True)

    def _step_rows(self, rows: RowsByWorker, scales: Sequence[tf.Tensor]) -> list[list[Any]]:
        """Returns the ops that change each worker's tables."""
        comm, tables = self.engine.comm, _tables_in(rows)
        with comm.on_host():
            count = self.iterations + 1
            stated = dict.fromkeys(table.learning_rate for table in tables)
            rates = {own: self.rates.of_tables(own) for own in stated}
        rules = {t: (self.rule.for_table(t), rates[t.learning_rate]) for t in tables}
        stepped = []
        for device, own, scale in zip(comm.devices.table_names, rows, scales, strict=True):
            with tf.device(device), phases.noting_effects() as effects:
                if own:
                    self.engine.updater.update(own, rules, count, scale)
            stepped.append(effects)
        return stepped

    def _step_dense(
        self,
        weights: Sequence[Any],
        gradients: Sequence[tf.Tensor],
        scale: tf.Tensor,
        stepped: Sequence[Sequence[Any]],
    ) -> None:
        """Inside a strategy's replica a Keras optimizer would all-reduce the gradients again.

        So the dense weights are stepped here, on the first device, and copied to any others.
        """
        comm = self.engine.comm
        scale = phases.mark_after("dense_update", scale, [op for own in stepped for op in own])
        if fused := self._fused_for(weights):
            with comm.on_host():
                step = fused.settings_at(self.rates.main())
            # The rows go first, because their update is the one that is likely to run out of memory.
            with tf.device(comm.devices.names[0]), tf.control_dependencies(stepped[0]):
                scale = tf.identity(scale)
            assert isinstance(self.kernels, CoreKernels)
            fused.apply(comm, self.kernels, weights, gradients, step, scale)
            return
        self.rates.give_to(self.dense_optimizer)
        self.dense_optimizer.apply(
            [gradient * tf.cast(scale, gradient.dtype) for gradient in gradients],
            [dense.first_copy(comm, variable) for variable in weights],
        )
        dense.copy_to_other_devices(comm, weights)

    def _finish(self, weights: Sequence[Any], rows: RowsByWorker, steps: tf.Tensor | bool) -> None:
        """Counts the step and makes the cuts that are due, if `steps` says that it was taken."""
        tables = [table for table in _tables_in(rows) if table.has_lifetimes]
        with self.engine.comm.on_host():
            lifetimes = self.engine.lifetimes
            if lifetimes and tables and steps is True:
                lifetimes.maybe_evict(tables)
            elif lifetimes and tables:
                tf.cond(steps, partial(lifetimes.maybe_evict, tables), lambda: None)
            if weights and (fused := self._fused_for(weights)):
                fused.count(steps)
            self.iterations.assign_add(tf.cast(steps, self.iterations.dtype))

    def _at_each_owner(
        self, rows: RowsByWorker, action: Callable[[Sequence[RowGradients]], None]
    ) -> None:
        for device, own in zip(self.engine.comm.devices.table_names, rows, strict=True):
            with tf.device(device):
                action(own)


def _tables_in(rows: RowsByWorker) -> list[Table]:
    return list(dict.fromkeys(table for own in rows for each in own for table in each.tables))


def _squares(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return sum(
        (tf.reduce_sum(tf.square(tf.cast(t, tf.float32))) for t in tensors), tf.constant(0.0)
    )
