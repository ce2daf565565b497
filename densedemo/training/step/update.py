"""The second half of a training step, which applies the workers' gradients.

Each worker calls `Update.reduce`, which is a collective. The process then calls `Update.apply` once.

With the native or CUDA kernels and a built-in rule, the update is queued before the host knows the
verdict. Its kernels read the verdict themselves, and do nothing if the step has failed. Every other
update waits for the verdict.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.embedding import checks, phases
from densedemo.embedding.engine import Engine
from densedemo.embedding.lookup.protocol import RowGradients
from densedemo.embedding.table import Table
from densedemo.embedding.update.protocol import Rollback
from densedemo.kernels.interface import Kernels
from densedemo.kernels.rules import Rule
from densedemo.training.step import dense, drift, reduction
from densedemo.training.step.accumulation import Accumulator, ByTable, summed_by_key
from densedemo.training.step.figures import NormSums
from densedemo.training.step.fused import FusedStep
from densedemo.training.step.gradients import DenseGradients, Gradients, weights_in
from densedemo.training.step.loss_scale import LossScale
from densedemo.training.step.rates import Rates
from densedemo.training.step.statistics import Statistics
from densedemo.training.step.verdict import Summary, Verdict, judge

RowsByWorker = Sequence[Sequence[RowGradients]]


@dataclass(frozen=True)
class ReducedGradients:
    """What a worker brings from `Update.reduce` to `Update.apply`.

    Attributes:
        rows: all workers' gradients of the rows that this one holds.
        by_key: the same by key, with those of earlier micro-batches. Only accumulation and clipping
            need them so.
        row_squares: the squared norm of all workers' `by_key`, for clipping.
    """

    sums: reduction.Sums
    rows: list[RowGradients]
    verdict: Verdict
    by_key: ByTable | None
    row_squares: Tensor | float


@dataclass(frozen=True)
class Update:
    """Applies gradients, with an optimizer's parts and settings as they stand when a step is traced.

    Attributes:
        kernels: those that run beside the dense layers.
        fused: what can step the dense weights in place of `dense_optimizer`, if anything.
        loss_factor: what the loss was multiplied by.
        norms: where to add up the norms that the verdict does not have, if anywhere.
    """

    engine: Engine
    kernels: Kernels
    rule: Rule
    rates: Rates
    dense_optimizer: keras.optimizers.Optimizer
    fused: FusedStep | None
    iterations: keras.Variable
    loss_factor: Tensor | float
    loss_scale: LossScale | None
    accumulator: Accumulator | None
    clipnorm: float | None
    norms: NormSums | None = None

    def reduce(
        self,
        gradients: Gradients,
        statistics: Mapping[str, Tensor],
        flags: Tensor | None = None,
        overlap: bool = True,
    ) -> ReducedGradients:
        """Joins the calling worker's gradients with the others', and reports what stops the step.

        Args:
            statistics: the worker's `Statistics.changes`.
            flags: its `Flags`, as a vector in host memory.
            overlap: whether the all-reduce may start while the rows' gradients are on their way.
        """
        comm = self.engine.comm
        if not overlap:
            gradients = replace(gradients, rows=_arrived(gradients.rows))
        fingerprints = None
        if comm.process_count > 1:
            weights = weights_in(gradients.dense)
            fingerprints = drift.fingerprints(comm, self.rates, weights, self.iterations)
        summary = Summary(comm, gradients, flags, fingerprints)
        sums = reduction.all_reduce(comm, self.kernels, gradients, summary, statistics)

        rows = _arrived(gradients.rows) if overlap else gradients.rows
        replicated = [lookup.replicated for lookup in rows if lookup.replicated]
        rows = rows + [r.finish(total) for r, total in zip(replicated, sums.replicas, strict=True)]
        by_key, row_squares = self._sum_by_key(rows)

        drifts = []
        if fingerprints is not None:
            drifts.append(drift.check(comm, sums.summary, fingerprints.shape, self.iterations))
        # Zero times a norm that is not finite is NaN, which the verdict notices.
        must_be_finite = [*sums.flat, 0.0 * row_squares] if self.clipnorm else sums.flat
        verdict = judge(
            comm,
            self.kernels,
            summary,
            sums.summary,
            must_be_finite,
            [*checks.collected_so_far(), *drifts],
            loss_factor=self.loss_factor,
            loss_scale=self.loss_scale,
            step=self.iterations,
        )
        for check in drifts:
            checks.report(check.failed, check.problems, check.values)
        return ReducedGradients(sums, rows, verdict, by_key, row_squares)

    def apply(
        self, workers: Sequence[ReducedGradients], statistics: Statistics | None = None
    ) -> None:
        """Steps the rows and the dense weights, or removes the traces of a step that has failed.

        It takes what this process's workers have reduced. Call it outside `Communicator.run`.
        """
        first, comm = workers[0], self.engine.comm
        rows = [worker.rows for worker in workers]
        with comm.on_host():
            is_taken = first.verdict.scale > 0
        is_fused = self._fused_for(weights_in(first.sums.dense)) is not None
        if self.engine.rollback and is_fused and first.by_key is None:
            self._queue_before_verdict(workers, is_taken, self.engine.rollback)
        else:
            discard = partial(self._at_each_owner, rows, self.engine.updater.discard)
            tf.cond(is_taken, partial(self._apply_after_verdict, workers), discard)
        if statistics:
            statistics.keep_or_restore(first.sums.statistics, first.verdict.is_sound)
        if self.loss_scale:
            with comm.on_host():
                adapt = partial(self.loss_scale.adapt, first.verdict.overflowed)
                tf.cond(first.verdict.is_sound, adapt, lambda: None)

    def _sum_by_key(self, rows: Sequence[RowGradients]) -> tuple[ByTable | None, Tensor | float]:
        """Returns `by_key` and `row_squares` of `ReducedGradients`. With clipping it is a collective."""
        if not (self.accumulator or self.clipnorm):
            return None, 0.0
        engine, worker = self.engine, self.engine.comm.local_index()
        earlier = self.accumulator.rows_of(worker) if self.accumulator else {}
        by_key = summed_by_key(engine, rows, 1 / self.loss_factor, earlier)
        if not (self.clipnorm and by_key):
            return by_key, 0.0
        owned = [
            part.values
            for table, part in by_key.items()
            if engine.catalog.is_primary(table, worker)
        ]
        return by_key, engine.comm.all_reduce(_sum_of_squares(owned)[tf.newaxis])[0]

    def _fused_for(self, weights: Sequence[keras.Variable]) -> FusedStep | None:
        return self.fused if self.fused and self.fused.suits(weights) else None

    def _queue_before_verdict(
        self, workers: Sequence[ReducedGradients], is_taken: Tensor, rollback: Rollback
    ) -> None:
        """Queues the update. Only the counters and the clean-up after a failure wait for `is_taken`."""
        comm, first = self.engine.comm, workers[0]
        rows = [worker.rows for worker in workers]
        weights = weights_in(first.sums.dense)
        on_host = comm.devices.table_device == "cpu"
        scales = [first.verdict.scale if on_host else w.verdict.device_scale for w in workers]
        row_updates = self._step_rows(rows, scales)
        self._step_dense(weights, first.sums.flat, first.verdict.device_scale, row_updates)
        with comm.on_host():
            is_skipped = ~is_taken
        self._at_each_owner(rows, lambda owned: rollback.roll_back(owned, is_skipped))
        self._count_step(weights, rows, is_taken)

    def _apply_after_verdict(self, workers: Sequence[ReducedGradients]) -> None:
        """Applies a step that has not failed, or adds it to the accumulator until an update is due."""
        first, accumulator = workers[0], self.accumulator
        if first.by_key is None:
            self._step(first.sums.dense, [w.rows for w in workers], first.verdict.device_scale)
            return
        by_key = [worker.by_key or {} for worker in workers]
        sums: DenseGradients = [
            (gradient / tf.cast(self.loss_factor, gradient.dtype), weight)
            for gradient, weight in first.sums.dense
        ]
        if not accumulator:
            self._step_by_key(sums, by_key, first.row_squares, first.verdict.samples)
            return
        sums, samples, is_due = accumulator.add(sums, by_key, first.verdict.samples)

        def step() -> None:
            self._step_by_key(sums, by_key, first.row_squares, samples)
            accumulator.reset()

        tf.cond(is_due, step, lambda: None)

    def _step_by_key(
        self,
        sums: DenseGradients,
        by_key: Sequence[ByTable],
        row_squares: Tensor | float,
        samples: Tensor,
    ) -> None:
        """Steps by the mean gradient, after clipping it."""
        scale = 1 / samples
        dense_squares = _sum_of_squares([gradient for gradient, _ in sums])
        norm = scale * tf.sqrt(row_squares + dense_squares) if self.clipnorm else None
        if self.norms:
            self.norms.add(dense_squares * scale**2, None if norm is None else norm**2)
        if self.clipnorm:
            scale *= self.clipnorm / tf.maximum(norm, self.clipnorm)
        rows = []
        for i, device in enumerate(self.engine.comm.devices.table_names):
            with tf.device(device):
                rows.append([self.engine.updater.from_keys(i, by_key[i])] if by_key[i] else [])
        self._step(sums, rows, scale)

    def _step(self, sums: DenseGradients, rows: RowsByWorker, scale: Tensor) -> None:
        weights = weights_in(sums)
        row_updates = self._step_rows(rows, [scale] * len(rows))
        self._step_dense(weights, [gradient for gradient, _ in sums], scale, row_updates)
        self._count_step(weights, rows, True)

    def _step_rows(self, rows: RowsByWorker, scales: Sequence[Tensor]) -> list[list[tf.Operation]]:
        """Steps each worker's rows, and returns for each the ops that change its tables."""
        comm, tables = self.engine.comm, _tables_in(rows)
        with comm.on_host():
            number = self.iterations + 1
            stated_rates = dict.fromkeys(table.learning_rate for table in tables)
            rates = {stated: self.rates.of_tables(stated) for stated in stated_rates}
        rules = {t: (self.rule.for_table(t), rates[t.learning_rate]) for t in tables}
        row_updates = []
        for device, owned, scale in zip(comm.devices.table_names, rows, scales, strict=True):
            with tf.device(device), phases.noting_effects() as effects:
                if owned:
                    self.engine.updater.update(owned, rules, number, scale)
            row_updates.append(effects)
        return row_updates

    def _step_dense(
        self,
        weights: Sequence[keras.Variable],
        gradients: Sequence[Tensor],
        scale: Tensor,
        row_updates: Sequence[Sequence[tf.Operation]],
    ) -> None:
        """Steps the dense weights on the first device, and copies them to any others.

        Inside a strategy's replica, a Keras optimizer would all-reduce the gradients again.
        """
        comm = self.engine.comm
        scale = phases.mark_after("dense_update", scale, [op for ops in row_updates for op in ops])
        if fused := self._fused_for(weights):
            with comm.on_host():
                settings = fused.settings_at(self.rates.main())
            # The rows go first, because their update is the one that is likely to run out of memory.
            with tf.device(comm.devices.names[0]), tf.control_dependencies(row_updates[0]):
                scale = tf.identity(scale)
            fused.apply(weights, gradients, settings, scale)
            return
        self.rates.give_to(self.dense_optimizer)
        self.dense_optimizer.apply(
            [gradient * tf.cast(scale, gradient.dtype) for gradient in gradients],
            [dense.first_copy(comm, weight) for weight in weights],
        )
        dense.copy_to_other_devices(comm, weights)

    def _count_step(
        self, weights: Sequence[keras.Variable], rows: RowsByWorker, is_taken: Tensor | bool
    ) -> None:
        """Evicts the rows that are due and advances the counters, if the step was taken."""
        tables = [table for table in _tables_in(rows) if table.has_lifetimes]
        with self.engine.comm.on_host():
            if tables and self.engine.lifetimes:
                evict = partial(self.engine.lifetimes.maybe_evict, tables)
                if is_taken is True:
                    evict()
                else:
                    tf.cond(is_taken, evict, lambda: None)
            if weights and (fused := self._fused_for(weights)):
                fused.count(is_taken)
            self.iterations.assign_add(tf.cast(is_taken, self.iterations.dtype))

    def _at_each_owner(
        self, rows: RowsByWorker, action: Callable[[Sequence[RowGradients]], None]
    ) -> None:
        for device, owned in zip(self.engine.comm.devices.table_names, rows, strict=True):
            with tf.device(device):
                action(owned)


def _arrived(rows: Sequence[RowGradients]) -> list[RowGradients]:
    return [lookup.arrived() for lookup in rows]


def _tables_in(rows: RowsByWorker) -> list[Table]:
    lookups = [lookup for owned in rows for lookup in owned]
    return list(dict.fromkeys(table for lookup in lookups for table in lookup.tables))


def _sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    squares = (tf.reduce_sum(tf.square(tf.cast(tensor, tf.float32))) for tensor in tensors)
    return sum(squares, tf.constant(0.0))
