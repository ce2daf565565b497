"""`Trainer`, which trains and runs a model in the same way on every back end."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from densedemo import plugins
from densedemo.arrays import Nest
from densedemo.embedding.context import current
from densedemo.errors import DenseDemoError
from densedemo.layers.sampled_softmax import sampled_softmax_of
from densedemo.training.driver import Driver, DriverOptions
from densedemo.training.inputs import batches
from densedemo.training.inputs.reader import BatchSource, schema_behind
from densedemo.training.labels import Labels
from densedemo.training.learner import Learner
from densedemo.training.lockstep import LockstepDriver
from densedemo.training.losses import Loss
from densedemo.training.metrics.evaluation import Evaluation
from densedemo.training.metrics.next_item import with_best_items
from densedemo.training.optimizer import Optimizer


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
        loss: Loss | Mapping[str, Loss] | None = None,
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
        self.model = model
        self.optimizer = optimizer
        self.labels = Labels(model, loss, loss_weights)
        self.learner = Learner(current(), model, optimizer, self.labels, xla)
        options = DriverOptions(run_eagerly, overlap, sync, max_staleness)
        self._lockstep = LockstepDriver(self.learner, options)
        offers = (plugin.new_driver(self.learner, options) for plugin in plugins.installed())
        self.driver: Driver = next(filter(None, offers), self._lockstep)

    def train_step(self, x: Nest, y: Nest, sample_weights: Nest = None) -> float:
        """Takes one step, and returns the loss of the global batch."""
        return self.driver.train_step(batches.as_tensors((x, y, sample_weights)))

    def train(self, data: Iterable[Nest]) -> Iterator[float]:
        """Takes a step for each batch as it is iterated, and yields the loss of each.

        A process whose data ends early goes on serving its rows until all have ended.
        """
        self.learner.schema = schema_behind(data) or self.learner.schema
        return self.driver.train(data)

    def predict(self, data: Iterable[Nest]) -> Iterator[tuple[Nest, Nest, Nest]]:
        """Yields `(predictions, y, sample_weights)` as NumPy arrays for this process's batches.

        A batch may also be `x` alone. Every process must iterate to the end.
        """
        for turn in self._lockstep.turns(data, training=False):
            if turn.has_data:
                values = (turn.result.predictions, *turn.batch[1:])
                yield tf.nest.map_structure(lambda t: None if t is None else t.numpy(), values)

    def evaluate(
        self,
        data: Iterable[Nest] | BatchSource,
        metrics: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
        group: str | None = None,
        *,
        slice_by: str | Sequence[str] | None = None,
        against: "Trainer | None" = None,
        importance: bool = False,
        max_slices: int = 100,
    ) -> dict[str, Any]:
        """Returns a dict of exact metrics of all processes' samples, named `auc/<label>` with several labels.

        With `slice_by`, `against` or `importance` it returns a `Report`, as `densedemo evaluate` writes.

        Args:
            data: batches, or a `Reader`, whose evaluation samples are taken. `against` and `importance`
                read it several times, so with them it cannot be an iterator.
            metrics: names, or lists of them by label: "auc", "gauc" (per user), "accuracy", "logloss",
                "ne" (normalised entropy), "calibration", "rmse", "recall_at_K", and for a next-item model
                "hr_at_K" and "ndcg_at_K". Each label gets those of a list that suit its loss, and by default
                all that do.
            group: the entry of `x` that has each sample's user. A `Reader` brings its own.
            slice_by: entries of `x`, or any columns of a `Reader`'s logs, each perhaps after "values:",
                "quantiles:" or "unseen:". An empty list gives a `Report` without slices.
            against: the `Trainer` of a baseline, which needs a loss and no optimizer.
            importance: shuffle each input in turn, and give what that costs.
            max_slices: of a column's values, so many get a slice each, and all others share one.
        """
        ranked_among = (
            data.batches.eval_group if isinstance(data, BatchSource) and not metrics else 1
        )
        if slice_by is None and against is None and not importance:
            own = data.evaluation() if isinstance(data, BatchSource) else data
            return self.measure(own, Evaluation(self.labels, metrics, group, ranked_among))
        # The analysis needs pyarrow, which a job on data files does without.
        from densedemo.training.analysis import passes

        if not isinstance(against, Trainer | None):
            raise DenseDemoError(
                "against takes the baseline's Trainer: densedemo.Trainer(model, loss=...)."
            )
        context, asked = self.learner.context, passes.parse_slices(slice_by)
        samples = passes.data_of(
            context, data, self.model, asked, ranked_among, rereads=bool(against or importance)
        )

        def subject(trainer: "Trainer") -> passes.Subject:
            new_evaluation = partial(Evaluation, trainer.labels, metrics, group, ranked_among)
            return passes.Subject(trainer.model, samples, new_evaluation, trainer.feed)

        baseline = subject(against) if against else None
        return passes.analyse(
            context.engine, subject(self), asked, max_slices, baseline, importance
        )

    def measure(self, data: Iterable[Nest], evaluation: Evaluation) -> dict[str, float]:
        """Feeds an evaluation, and returns its results."""
        self.feed(data, evaluation)
        return evaluation.result(self.learner.context.comm)

    def feed(self, data: Iterable[Nest], evaluation: Evaluation) -> None:
        """Gives an evaluation the predictions for all batches."""
        engine, layer = self.learner.context.engine, sampled_softmax_of(self.model)
        for turn in self._lockstep.turns(data, training=False):
            (x, y, weights), outputs = turn.batch, turn.result.predictions
            if layer and isinstance(outputs, Mapping) and "query" in outputs:
                outputs = with_best_items(engine, layer, x, outputs, evaluation.depth)
            evaluation.update(x, y, weights, outputs)

    def traced_step(self, x: Nest, y: Nest, sample_weights: Nest = None) -> tf.Graph:
        """Returns the graph that `train_step` runs on such a batch."""
        batch = batches.as_tensors((x, y, sample_weights))
        self.learner.prepare(batch)
        return self._lockstep.step.traced(batch).graph
