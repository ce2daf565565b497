"""The training step, the same on every back end."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from densedemo import console
from densedemo.embedding import checks, phases
from densedemo.embedding.anchor import tables_of, without_anchors
from densedemo.embedding.context import current
from densedemo.embedding.optimizer import Optimizer
from densedemo.embedding.step import preprocessing
from densedemo.embedding.step.statistics import Statistics
from densedemo.embedding.step.update import WorkerStep
from densedemo.errors import DenseDemoError, SharedError
from densedemo.runtime import watchdog
from densedemo.runtime.host import onednn
from densedemo.training.inputs import batches, feeding
from densedemo.training.objective import Objective
from densedemo.training.step import Step
from densedemo.training.xla import with_compiled_tower

_END = object()


class Trainer:
    """Trains and runs a model on all workers. Every process makes one and calls the same methods.

    A batch is `(x, y)` or `(x, y, sample_weights)`, and is this process's part of the global
    batch; under MirroredStrategy it is cut among the devices. Parts may differ in size.

    Args:
        loss: a Keras loss, its name, or a function of `(y, prediction)` with a value for each
            sample. The step minimises its mean over the global batch, whatever a Keras
            loss's `reduction` says, plus `model.losses`.
        xla: compile the dense tower of a functional model with XLA.
        run_eagerly: run steps op by op, for debugging.

    Example:
        trainer = densedemo.Trainer(model, densedemo.Optimizer("lazy_adam"), "mse")
        for loss in trainer.train(data.train(epochs=2)):
            print(loss)
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: Optimizer | None = None,
        loss: Any = None,
        *,
        xla: bool = False,
        run_eagerly: bool = False,
    ) -> None:
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise DenseDemoError(
                "Trainer takes a densedemo.Optimizer. Give it a Keras optimizer as `dense`."
            )
        self.model, self.optimizer = model, optimizer
        self._engine = current().engine
        self._comm = self._engine.comm
        self._objective = None if loss is None else Objective(self._comm, model, loss)
        self._forward = with_compiled_tower(model) if xla else model
        self._train = Step(self._train_graph, run_eagerly, "training step")
        self._predict = Step(self._predict_graph, run_eagerly, "evaluation step")
        self._model_is_ready = False

    def train_step(self, x: Any, y: Any, sample_weights: Any = None) -> float:
        """Takes one step, and returns the loss of the global batch."""
        batch = batches.as_tensors((x, y, sample_weights))
        self._prepare(batch, training=True)
        return float(self._train(batch, 1.0, 0.0)["loss"])

    def train(self, data: Iterable[Any]) -> Iterator[float]:
        """Takes a step for each batch as it is iterated, and yields the loss of each.

        A process whose data ends early goes on serving its rows until all have ended.
        """
        return (float(result["loss"]) for _, result in self._in_lockstep(data, training=True))

    def predict(self, data: Iterable[Any]) -> Iterator[tuple[Any, Any, Any]]:
        """Yields `(predictions, y, sample_weights)` as NumPy arrays for this process's batches.

        A batch may also be `x` alone. Every process must iterate to the end.
        """
        for batch, result in self._in_lockstep(data, training=False):
            if batch is not None:
                values = (result["predictions"], *batch[1:])
                yield tf.nest.map_structure(lambda t: None if t is None else t.numpy(), values)

    def traced_step(self, x: Any, y: Any, sample_weights: Any = None) -> tf.Graph:
        """The graph that `train_step` runs on such a batch."""
        batch = batches.as_tensors((x, y, sample_weights))
        self._prepare(batch, training=True)
        return self._train.traced(batch).graph

    def _in_lockstep(self, data: Iterable[Any], training: bool) -> Iterator[tuple[Any, Any]]:
        """Runs a step while any process has a batch. Each step tells all who has, and who failed."""
        source, step = iter(data), self._train if training else self._predict
        failure: Exception | None = None

        def fetch() -> Any:
            nonlocal failure
            try:
                item = next(source, _END)
                return None if item is _END else batches.as_tensors(item)
            except Exception as error:
                failure = error
                return None

        def share_failure() -> None:
            """Raises everywhere if any process has failed; a bug keeps its traceback there."""
            bug = None if isinstance(failure, DenseDemoError) else failure

            def raise_own() -> None:
                if failure:
                    raise DenseDemoError(f"the input failed: {bug!r}") if bug else failure

            try:
                self._comm.gather(raise_own)
            except SharedError:
                if bug:
                    raise bug from None
                raise

        batch = fetch()
        share_failure()
        if not any(self._comm.gather(lambda: batch is not None)):
            return
        empty = self._comm.collectively(lambda: _empty_batch(batch, data))
        self._prepare(empty, training)
        while True:
            if batch is None and self._comm.process_count == 1:
                return share_failure()
            flags = float(batch is not None), float(failure is not None)
            phases.input_has_arrived()
            result = step(empty if batch is None else batch, *flags)
            if result["failed"]:
                share_failure()
            if not result["active"]:
                return None
            yield batch, result
            batch = None if batch is None else fetch()

    @watchdog.phase("building the model")
    def _prepare(self, batch: Any, training: bool) -> None:
        """Creates all variables before any step is traced."""
        if training and (self.optimizer is None or self._objective is None or batch[1] is None):
            raise DenseDemoError("training needs an optimizer, a loss, and batches with labels.")
        if not self._model_is_ready:
            feeding.build(self._comm, self.model, batch[0])
            tables_of(self.model.weights)  # checks their names
            preprocessing.check_adapted_alike(self._comm, self.model)
            self._model_is_ready = True
            on_cpu = self._comm.is_first and not self._comm.devices.gpus
            if on_cpu and self._computes_in("bfloat16") and onednn.emulates_bfloat16():
                console.warn(onednn.SLOW_BFLOAT16)
            self._comm.broadcast(
                [w for w in without_anchors(self.model.weights) if "float" in w.dtype]
            )
        if training and self.optimizer:
            self.optimizer.prepare(self.model.trainable_weights, self._engine)
            if self._computes_in("float16"):
                self.optimizer.use_loss_scaling()

    def _computes_in(self, dtype: str) -> bool:
        return any(layer.compute_dtype == dtype for layer in self.model.layers)

    def _as_workers(self, batch: Any, function: Callable[..., Any]) -> tuple[list[Any], list[Any]]:
        """Calls `function(x, y, weights)` as each worker. Also returns the first one's checks."""
        comm, parts = self._comm, [batch]
        count, size = len(comm.local_ranks), batches.size_of(batch)
        if count > 1:
            bounds = [size * i // count for i in range(count + 1)]
            parts = [batches.rows(batch, bounds[i], bounds[i + 1]) for i in range(count)]

        def work() -> tuple[Any, list[checks.Check]]:
            x, y, weights = parts[comm.local_index()]
            with checks.collected([], lockstep=True) as found:
                return function(feeding.inputs_for(self.model, x), y, weights), found

        results = comm.run(work)
        return [result for result, _ in results], results[0][1]

    def _train_graph(self, batch: Any, active: tf.Tensor, failed: tf.Tensor) -> Any:
        """`active` is 1 if this process had a batch, and `failed` if its input raised. Both are summed."""
        optimizer, objective, variables = (
            self.optimizer,
            self._objective,
            self.model.trainable_weights,
        )
        assert optimizer and objective
        update, statistics = optimizer.update_on(self._engine), Statistics(self._comm, self.model)

        def work(x: Any, y: Any, weights: Any) -> WorkerStep:
            samples = tf.cast(batches.size_of(x), tf.float32)
            with tf.GradientTape() as tape:
                loss = objective.summed(y, self._forward(x, training=True), weights, samples)
                loss = objective.with_penalties(loss, x, samples, optimizer.micro_batches)
                scaled = optimizer.scale_sum(loss)
            gradients = tape.gradient(scaled, variables)
            if self._comm.size > 1:
                gradients = _zero_unless(samples > 0, gradients)
            own = optimizer.send_to_owners(self._engine, gradients, variables)
            return update.reduce(own, samples, [loss, active, failed], statistics.changes(samples))

        workers, found = self._as_workers(batch, work)
        reduced = workers[0].reduced
        loss, active, failed = tf.unstack(reduced.totals, 3)
        problems = tf.concat([[failed > 0], *(check.failed for check in found)], axis=0)
        update.apply(workers, ~tf.reduce_any(problems), statistics)
        mean = tf.math.divide_no_nan(loss, reduced.samples)
        return {"loss": mean, "active": active, "failed": failed}, found

    def _predict_graph(self, batch: Any, active: tf.Tensor, failed: tf.Tensor) -> Any:
        def work(x: Any, *_: Any) -> Any:
            predictions = self._forward(x, training=False)
            return predictions, self._comm.all_reduce(tf.stack([active, failed]))

        workers, found = self._as_workers(batch, work)
        joined = tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *(w[0] for w in workers))
        active, failed = tf.unstack(workers[0][1], 2)
        return {"predictions": joined, "active": active, "failed": failed}, found


def _zero_unless(condition: tf.Tensor, gradients: list[Any]) -> list[Any]:
    """Layers that average over the batch have NaN gradients on an empty one."""
    dense = {i: gradient for i, gradient in enumerate(gradients) if isinstance(gradient, tf.Tensor)}
    kept = tf.cond(condition, lambda: dense, lambda: tf.nest.map_structure(tf.zeros_like, dense))
    return [kept.get(i, gradient) for i, gradient in enumerate(gradients)]


def _empty_batch(batch: Any, data: Any) -> Any:
    if batch is not None:
        return batches.rows(batch, 0, 0)
    if not hasattr(data, "element_spec"):
        raise DenseDemoError(
            "this worker has no batch at all, so it cannot know their shapes. Give it a "
            "tf.data.Dataset, or one batch of no samples."
        )
    return batches.as_tensors(batches.empty(data.element_spec))
