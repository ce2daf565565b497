"""The training step, the same on every back end."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from densedemo import console, plugins
from densedemo.checkpoint import input_specs
from densedemo.data.schema import Schema
from densedemo.embedding import checks, phases
from densedemo.embedding.anchor import tables_of, without_anchors
from densedemo.embedding.context import current
from densedemo.embedding.lookup.lookahead import Lookahead
from densedemo.embedding.placeholder import answered_by
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.layers import preprocessing, seeds
from densedemo.ps.dispatch import Dispatcher, Options
from densedemo.ps.learner import Learner
from densedemo.ps.roles import take_part
from densedemo.runtime import watchdog
from densedemo.runtime.host import onednn
from densedemo.training.inputs import batches, feeding, key_checks, key_sources
from densedemo.training.inputs.batches import OnDevices
from densedemo.training.inputs.reader import schema_behind
from densedemo.training.inputs.source import Peekable, Source
from densedemo.training.labels import Labels
from densedemo.training.metrics.evaluation import Evaluation
from densedemo.training.objective import Objective
from densedemo.training.optimizer import Optimizer
from densedemo.training.step.graph import Flags, LookaheadStep, Step, TrainingStep
from densedemo.training.step.statistics import Statistics
from densedemo.training.step.update import WorkerStep
from densedemo.training.step.verdict import Report
from densedemo.training.xla import SLOWER_ON_A_CPU, with_compiled_tower


class Trainer:
    """Trains and runs a model on all workers. Every process makes one and calls the same methods.

    A batch is `(x, y)` or `(x, y, sample_weights)`, and is this process's part of the global
    batch; under MirroredStrategy it is cut among the devices. Parts may differ in size.

    Args:
        loss: a Keras loss, its name, or a function of `(y, prediction)`, which sees the global batch and
            returns one number or a value for each sample. The step minimises the mean over the global
            batch, or what a Keras loss's `reduction` says unless that is None, plus `model.losses`.
            For several labels, `y` and the model's outputs are dicts by label, and this and the sample
            weights may be too.
        loss_weights: by label, what its loss is multiplied by.
        xla: compile the dense tower of a functional model with XLA.
        run_eagerly: run steps op by op, for debugging.
        overlap: on several processes, `train` reads a `Reader` or a `tf.data.Dataset` one batch
            ahead, and exchanges its keys during the step before. True does so with any data, which
            must then not depend on that step. False runs all collectives one after another. The
            results are the same.
        sync, max_staleness: for parameter servers, where training is synchronous unless `sync` is False
            or there is a `max_staleness`. There only the chief goes on from here: on a worker, making a
            Trainer with an optimizer never returns.

    Example:
        trainer = densedemo.Trainer(model, densedemo.Optimizer(), "mse")
        for loss in trainer.train(data.train(epochs=2)):
            print(loss)
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: Optimizer | None = None,
        loss: Any = None,
        *,
        loss_weights: Mapping[str, float] | None = None,
        xla: bool = False,
        run_eagerly: bool = False,
        overlap: bool | None = None,
        sync: bool | None = None,
        max_staleness: int | None = None,
    ) -> None:
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise DenseDemoError(
                "Trainer takes a densedemo.Optimizer. Give it a Keras optimizer as `dense`."
            )
        self.model, self.optimizer = model, optimizer
        self._engine = current().engine
        self._comm = self._engine.comm
        self.labels = Labels(model, loss, loss_weights)
        micro_batches = optimizer.micro_batches if optimizer else 1
        self._objective = (
            None if loss is None else Objective(self._comm, model, self.labels, micro_batches)
        )
        self._forward = with_compiled_tower(model) if xla else model
        self._train = TrainingStep(self._train_graph, run_eagerly, "training step")
        self._train_ahead = LookaheadStep(self._train_graph, False, "training step")
        self._overlap, self._looks_ahead = overlap, overlap is not False and not run_eagerly
        self._predict = Step(self._predict_graph, run_eagerly, "evaluation step")
        self._model_is_ready, self._tables = False, list[Table]()
        self._trained: list[int] | None = None  # the ids of the weights that the traced step moves
        self._step_hooks = [
            hook for plugin in plugins.installed() for hook in plugin.step_hooks(self._engine)
        ]
        self._schema: Schema | None = None
        self.dispatcher: Dispatcher | None = None  # on the chief of parameter servers
        if not self._engine.catalog.in_own_memory and optimizer and self._objective:
            prepare = partial(self._prepare, training=True)
            learner = Learner(model, self._forward, optimizer, self._objective, prepare)
            self.dispatcher = take_part(self._engine, learner, Options(sync, max_staleness))

    def train_step(self, x: Any, y: Any, sample_weights: Any = None) -> float:
        """Takes one step, and returns the loss of the global batch."""
        batch = batches.as_tensors((x, y, sample_weights))
        if self.dispatcher:
            return sum(self.dispatcher.train([batch]), 0.0)
        self._prepare(batch, training=True)
        current().finish_saving(wait=False)
        loss = float(self._train(batch, Flags())["loss"])
        self._after_step()
        return loss

    def train(self, data: Iterable[Any]) -> Iterator[float]:
        """Takes a step for each batch as it is iterated, and yields the loss of each.

        A process whose data ends early goes on serving its rows until all have ended.
        """
        self._schema = schema_behind(data) or self._schema
        if self.dispatcher:
            return self.dispatcher.train(key_checks.drawn_for(self.model, data))
        return (float(result["loss"]) for _, result in self._in_lockstep(data, training=True))

    def predict(self, data: Iterable[Any]) -> Iterator[tuple[Any, Any, Any]]:
        """Yields `(predictions, y, sample_weights)` as NumPy arrays for this process's batches.

        A batch may also be `x` alone. Every process must iterate to the end.
        """
        for batch, result in self._in_lockstep(data, training=False):
            if batch is not None:
                values = (result["predictions"], *batch[1:])
                yield tf.nest.map_structure(lambda t: None if t is None else t.numpy(), values)

    def evaluate(
        self,
        data: Iterable[Any],
        metrics: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
        group: str | None = None,
    ) -> dict[str, float]:
        """Exact metrics over all processes' samples. With several labels they are named `auc/<label>`.

        Args:
            metrics: names, or lists of them by label: "auc", "gauc" (per user), "accuracy", "logloss",
                "ne" (normalised entropy), "calibration", "rmse" and "recall_at_K". Each label gets those of a
                list that suit its loss, and by default all that do.
            group: the entry of `x` that has each sample's user. A `Reader` brings its own.
        """
        return self.measure(data, Evaluation(self.labels, metrics, group))

    def measure(self, data: Iterable[Any], evaluation: Evaluation) -> dict[str, float]:
        for _, result in self._in_lockstep(data, training=False):
            x, y, weights = result["batch"]
            evaluation.update(x, y, weights, result["predictions"])
        return evaluation.result(self._comm)

    def traced_step(self, x: Any, y: Any, sample_weights: Any = None) -> tf.Graph:
        """The graph that `train_step` runs on such a batch."""
        batch = batches.as_tensors((x, y, sample_weights))
        self._prepare(batch, training=True)
        return self._train.traced(batch).graph

    def _in_lockstep(self, data: Iterable[Any], training: bool) -> Iterator[tuple[Any, Any]]:
        """Runs a step while any process has a batch. Each step tells all who has, and who failed."""
        current().drain()
        comm, peekable = self._comm, self._peekable(data) if training else None
        source = Source(comm, peekable or data, self.model)
        batch = source.take()
        source.share_failure()
        have_batches, can_peek = zip(
            *comm.gather(lambda: (bool(batch), bool(peekable))), strict=True
        )
        if not any(have_batches):
            return
        empty = comm.collectively(lambda: _empty_batch(batch, data))
        self._prepare(empty, training, sample=batch)
        while batch or comm.process_count > 1:
            current().finish_saving(wait=False)
            flags = Flags(active=bool(batch), failed=source.failure is not None)
            upcoming = (source.peek() or empty) if all(can_peek) else None
            phases.enter("other")
            if upcoming:
                result = self._train_ahead.run_before(upcoming, batch or empty, flags, loop=source)
            else:
                result = (self._train if training else self._predict)(batch or empty, flags)
            if result["flags"].failed or not result["flags"].active:
                break
            if training:
                self._after_step()
            yield batch, result | {"batch": batch or empty}
            batch = source.take()
        source.share_failure()

    def _after_step(self) -> None:
        for hook in self._step_hooks:
            hook(self._tables)

    def _peekable(self, data: Iterable[Any]) -> Peekable | None:
        """The data, if its keys are to be exchanged a step early."""
        if not (self._looks_ahead and self._comm.process_count > 1):
            return None
        if schema_behind(data):
            return Peekable(data)
        is_safe = self._overlap or isinstance(data, tf.data.Dataset)
        return Peekable(map(batches.as_tensors, data)) if is_safe else None

    @watchdog.phase("building the model")
    def _prepare(self, batch: Any, training: bool, sample: Any = None) -> None:
        """Creates all variables before any step is traced. Tables are placed by `sample`, or by `batch`."""
        batch, sample = (
            b.part(0) if isinstance(b, OnDevices) else b for b in (batch, sample or batch)
        )
        if training and (self.optimizer is None or self._objective is None or batch[1] is None):
            raise DenseDemoError("training needs an optimizer, a loss, and batches with labels.")
        if not self._model_is_ready:
            waits = any(map(self._engine.placements.is_undecided, tables_of(self.model.weights)))
            with answered_by(feeding.shape_only) if waits else nullcontext():
                feeding.build(self._comm, self.model, batch[0])
            input_specs.remember(self.model, batch[0])
            self._tables = tables_of(self.model.weights)
            if self._engine.catalog.in_own_memory:
                rule = self.optimizer.rule if self.optimizer else None
                for plugin in plugins.installed():
                    plugin.place_tables(self._engine, self.model, [sample[0]], rule)
            if self._schema:
                key_sources.check_shared_tables(self.model, self._schema)
            preprocessing.check_adapted_alike(self._comm, self.model)
            if self._objective:
                self._objective.prepare(
                    feeding.inputs_for(self.model, batches.rows(batch[0], 0, 2))
                )
            self._model_is_ready = True
            if current().is_first and not self._comm.devices.gpus:
                self._warn_of_slow_choices()
            self._comm.broadcast(
                [w for w in without_anchors(self.model.weights) if "float" in w.dtype]
            )
            seeds.give_each_worker_its_own(self._comm, self.model)
        if training and self.optimizer:
            trained = self.model.trainable_weights
            if self._trained not in (None, ids := list(map(id, trained))):
                raise DenseDemoError(
                    "layers were frozen or unfrozen after this Trainer's first step. Make a new Trainer."
                )
            self._trained = ids
            self.optimizer.prepare(trained, self._engine)
            if self._computes_in("float16"):
                self.optimizer.use_loss_scaling()

    def _warn_of_slow_choices(self) -> None:
        if self._forward is not self.model:
            console.warn(SLOWER_ON_A_CPU)
        if self._computes_in("bfloat16") and (warning := onednn.bfloat16_warning()):
            console.warn(warning)

    def _computes_in(self, dtype: str) -> bool:
        return any(layer.compute_dtype == dtype for layer in self.model.layers)

    def _as_workers(self, batch: Any, function: Callable[..., Any]) -> tuple[list[Any], list[Any]]:
        """Calls `function(x, y, weights)` as each worker. Also returns the first one's checks."""
        comm, is_placed = self._comm, isinstance(batch, OnDevices)
        with comm.on_host():  # so that a GPU is sent its own slice alone
            parts = [] if is_placed else batches.divide(batch, len(comm.local_ranks))

        def work() -> tuple[Any, list[checks.Check]]:
            i = comm.local_index()
            x, y, weights = batch.part(i) if is_placed else parts[i]
            with checks.collected([], lockstep=True) as found:
                return function(feeding.inputs_for(self.model, x), y, weights), found

        results = comm.run(work)
        return [result for result, _ in results], results[0][1]

    def _train_graph(self, batch: Any, flags: tf.Tensor, lookahead: Lookahead | None = None) -> Any:
        comm, optimizer, objective = self._comm, self.optimizer, self._objective
        variables, overlap = self.model.trainable_weights, self._overlap is not False
        assert optimizer and objective
        update, statistics = optimizer.update_on(self._engine), Statistics(comm, self.model)

        def work(x: Any, y: Any, weights: Any) -> WorkerStep:
            size = batches.size_of(x)
            with comm.on_host():
                samples, halts = tf.cast(size, tf.float32), Flags(*tf.unstack(flags)).failed
            with tf.GradientTape() as tape:
                loss = objective.summed(self._forward, x, y, weights, samples)
                scaled = optimizer.scale_sum(loss)
            gradients = tape.gradient(scaled, variables)
            own = optimizer.send_to_owners(self._engine, gradients, variables)
            report = Report(samples, loss, halts, flags)
            return update.reduce(own, report, statistics.changes(samples), overlap)

        workers, found = self._as_workers(batch, lookahead.around(work) if lookahead else work)
        update.apply(workers, statistics)
        verdict = workers[0].verdict
        with comm.on_host():
            mean = tf.math.divide_no_nan(verdict.loss, verdict.samples)
        return {"loss": mean, "flags": verdict.flags, "is_sound": verdict.is_sound}, found

    def _predict_graph(self, batch: Any, flags: tf.Tensor) -> Any:
        def work(x: Any, *_: Any) -> Any:
            return self._forward(x, training=False), self._comm.all_reduce(flags)

        workers, found = self._as_workers(batch, work)
        joined = tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *(w[0] for w in workers))
        return {"predictions": joined, "flags": workers[0][1]}, found


def _empty_batch(batch: Any, data: Any) -> Any:
    if batch is not None:
        return batches.rows(batch, 0, 0)
    if not hasattr(data, "element_spec"):
        raise DenseDemoError(
            "this worker has no batch at all, so it cannot know their shapes. Give it a "
            "tf.data.Dataset, or one batch of no samples."
        )
    return batches.as_tensors(batches.empty(data.element_spec))
