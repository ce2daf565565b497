"""The default driver, under which all workers take each step together."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import tensorflow as tf

from densedemo import plugins
from densedemo.arrays import Nest, Tensor
from densedemo.embedding import checks, phases
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.lookup.lookahead import Lookahead
from densedemo.training.diagnosis import diagnosing
from densedemo.training.driver import DriverOptions
from densedemo.training.inputs import batches, feeding
from densedemo.training.inputs.batches import OnDevices
from densedemo.training.inputs.reader import schema_behind
from densedemo.training.inputs.source import Peekable, Source
from densedemo.training.learner import Learner
from densedemo.training.step.figures import StepFigures, StepSums
from densedemo.training.step.gradients import compute_gradients
from densedemo.training.step.graph import LookaheadStep, Step, StepResult, TrainingStep
from densedemo.training.step.statistics import Statistics
from densedemo.training.step.update import ReducedGradients
from densedemo.training.step.verdict import Flags

T = TypeVar("T")


@dataclass(frozen=True)
class Turn:
    """This process's part in one step of all workers.

    Attributes:
        has_data: false once its data has ended. `batch` then has no samples.
    """

    batch: Nest
    has_data: bool
    result: StepResult


class LockstepDriver:
    """A `Driver` whose workers compute their gradients and apply them in one graph.

    It also makes the predictions, whichever driver trains.
    """

    def __init__(self, learner: Learner, options: DriverOptions) -> None:
        self._learner = learner
        self._options = options
        self._context = learner.context
        self._comm = learner.context.comm
        self.step = TrainingStep(self._training_graph, options.run_eagerly, "training step")
        self.lookahead_step = LookaheadStep(self._training_graph, False, "training step")
        self._prediction_step = Step(self._prediction_graph, options.run_eagerly, "evaluation step")
        engine = learner.context.engine
        self._sums = StepSums(engine)
        self._step_hooks = [hook for p in plugins.installed() for hook in p.step_hooks(engine)]

    @property
    def may_look_ahead(self) -> bool:
        """Whether `train` exchanges keys or reads their rows a step early, given data that allows it."""
        is_allowed = self._options.overlap is not False and not self._options.run_eagerly
        caches = self._context.engine.catalog.caches
        reads_a_disk = caches.job.on_disk or caches.any_on_disk(
            tables_of(self._learner.model.weights)
        )
        return is_allowed and (
            self._comm.process_count > 1 or (self._comm.size == 1 and reads_a_disk)
        )

    def train(self, data: Iterable[Nest]) -> Iterator[float]:
        for turn in self.turns(data, training=True):
            self._after_step(turn.result)
            yield turn.result.loss

    def train_step(self, batch: Nest) -> float:
        self._learner.prepare(batch)
        self._context.finish_saving(wait=False)
        with diagnosing(self._learner, batch):
            result = self.step(batch, Flags())
        self._after_step(result)
        return result.loss

    def drain(self, afresh: bool = False) -> int:
        """Returns 0, because no batch is in flight between two steps."""
        return 0

    def take_figures(self) -> StepFigures:
        return self._sums.take(self._learner.tables)

    def turns(self, data: Iterable[Nest], training: bool) -> Iterator[Turn]:
        """Trains or predicts for as long as any process has a batch, and yields each step.

        Each step tells all processes whether any still has data, and whether the input of any has failed.
        """
        self._context.drain()
        comm = self._comm
        peekable = self._peekable(data) if training else None
        source = Source(comm, peekable or data, self._learner.model)
        batch = source.take()
        source.share_failure()
        have_data, can_peek = zip(*comm.gather(lambda: (bool(batch), bool(peekable))), strict=True)
        if not any(have_data):
            return
        # With this batch, a process serves its rows after its data has ended.
        empty = comm.collectively(
            lambda: batches.rows(batch, 0, 0) if batch else batches.empty_of(data)
        )
        self._learner.prepare(empty, training, sample=batch)
        while batch or comm.process_count > 1:
            self._context.finish_saving(wait=False)
            flags = Flags(active=bool(batch), failed=source.failure is not None)
            upcoming = (source.peek() or empty) if all(can_peek) else None
            phases.enter("other")
            if training:
                step = (
                    partial(self.lookahead_step.run_before, upcoming, loop=source)
                    if upcoming
                    else self.step
                )
                with diagnosing(self._learner, batch or empty):
                    result = step(batch or empty, flags)
            else:
                predictions, summed = self._prediction_step(batch or empty, flags)
                result = StepResult(Flags(*map(bool, summed.numpy())), predictions=predictions)
            if training:
                source.keep_error_of(self._context.engine.check_caches)
            if result.flags.failed or not result.flags.active:
                break
            yield Turn(batch or empty, flags.active, result)
            batch = source.take()
        source.share_failure()

    def _after_step(self, result: StepResult) -> None:
        self._sums.add(result.figures)
        for hook in self._step_hooks:
            hook(self._learner.tables)

    def _peekable(self, data: Iterable[Nest]) -> Peekable | None:
        """Returns the data as a `Peekable`, if its keys are to be exchanged a step early."""
        if not self.may_look_ahead:
            return None
        if schema_behind(data):
            return Peekable(data)
        is_safe = self._options.overlap or isinstance(data, tf.data.Dataset)
        return Peekable(map(batches.as_tensors, data)) if is_safe else None

    def _training_graph(
        self, batch: Nest, flags: Tensor, lookahead: Lookahead | None = None
    ) -> tuple[Nest, list[checks.Check]]:
        learner, engine = self._learner, self._context.engine
        update = replace(learner.optimizer.update_on(engine), norms=self._sums.norms)
        statistics = Statistics(self._comm, learner.model)
        overlap = self._options.overlap is not False

        def work(part: Nest) -> ReducedGradients:
            scale_loss = learner.optimizer.apply_loss_scale
            gradients = compute_gradients(engine, learner.objective, part, scale_loss)
            return update.reduce(gradients, statistics.changes(gradients.samples), flags, overlap)

        workers, step_checks = self._as_workers(
            batch, lookahead.around(work) if lookahead else work
        )
        update.apply(workers, statistics)
        verdict = workers[0].verdict
        with self._comm.on_host():
            mean_loss = tf.math.divide_no_nan(verdict.loss, verdict.samples)
        return (
            mean_loss,
            verdict.is_sound,
            verdict.flags,
            self._sums.numbers_of(verdict),
        ), step_checks

    def _prediction_graph(self, batch: Nest, flags: Tensor) -> tuple[Nest, list[checks.Check]]:
        def work(part: Nest) -> tuple[Nest, Tensor]:
            x = feeding.inputs_for(self._learner.model, part[0])
            return self._learner.forward(x, training=False), self._comm.all_reduce(flags)

        workers, step_checks = self._as_workers(batch, work)
        outputs, summed_flags = zip(*workers, strict=True)
        joined = tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *outputs)
        return (joined, summed_flags[0]), step_checks

    def _as_workers(
        self, batch: Nest, function: Callable[[Nest], T]
    ) -> tuple[list[T], list[checks.Check]]:
        """Calls `function` as each worker, on its part. Returns all results, and the first one's checks."""
        comm, is_placed = self._comm, isinstance(batch, OnDevices)
        with comm.on_host():  # A GPU is then sent its own part alone.
            parts = [] if is_placed else batches.divide(batch, len(comm.local_ranks))

        def work() -> tuple[T, list[checks.Check]]:
            worker = comm.local_index()
            part = batch.part(worker) if is_placed else parts[worker]
            with checks.collected([], lockstep=True) as step_checks:
                return function(part), step_checks

        results = comm.run(work)
        return [result for result, _ in results], results[0][1]
