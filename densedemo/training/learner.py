"""A model with its loss and its optimizer, which is all that a `Driver` needs to train it."""

from contextlib import nullcontext

import keras

from densedemo import console, plugins
from densedemo.arrays import Nest
from densedemo.checkpoint import input_specs
from densedemo.data.schema import Schema
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.context import Context
from densedemo.embedding.placeholder import answered_by
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.runtime import watchdog
from densedemo.runtime.host import onednn
from densedemo.training import xla
from densedemo.training.inputs import batches, feeding, key_sources
from densedemo.training.inputs.batches import OnDevices
from densedemo.training.labels import Labels
from densedemo.training.objective import Objective
from densedemo.training.optimizer import Optimizer
from densedemo.training.weight_sharing import share_first_weights

_CANNOT_TRAIN = "training needs an optimizer, a loss, and batches with labels."


class Learner:
    """Holds what a `Trainer` was given, and gets it ready for the first step.

    Attributes:
        forward: calls the model, or its compiled twin.
        can_train: whether there are an optimizer and a loss.
        tables: the model's, once it is prepared.
        schema: that of the training data, if it comes from a `Reader`.
    """

    def __init__(
        self,
        context: Context,
        model: keras.Model,
        optimizer: Optimizer | None,
        labels: Labels,
        compiles_tower: bool,
    ) -> None:
        self.context = context
        self.model = model
        self.forward = xla.with_compiled_tower(model) if compiles_tower else model
        accumulates = optimizer is not None and optimizer.micro_batches > 1
        self.objective = Objective(context.comm, model, self.forward, labels, accumulates)
        self.can_train = optimizer is not None and labels.has_loss
        self.tables: list[Table] = []
        self.schema: Schema | None = None
        self._optimizer = optimizer
        self._model_is_ready = False
        self._trained_ids: list[int] | None = None  # Of the weights that a traced step moves.

    @property
    def optimizer(self) -> Optimizer:
        if self._optimizer is None:
            raise DenseDemoError(_CANNOT_TRAIN)
        return self._optimizer

    def needs_whole_batch(self, batch: Nest) -> bool:
        """Returns whether the gradient of a batch differs from the sum of those of its parts."""
        if self.optimizer.global_clipnorm:
            return True
        return self.objective.needs_whole_batch(batches.rows(batch, 0, 2))

    @watchdog.phase("building the model")
    def prepare(self, batch: Nest, training: bool = True, sample: Nest = None) -> None:
        """Creates all variables, before any step is traced. It is a collective.

        Tables whose placement is still open are placed by the keys of `sample`, or else of `batch`.
        """
        x, y, _ = _first_part(batch)
        if training and not (self.can_train and y is not None):
            raise DenseDemoError(_CANNOT_TRAIN)
        if not self._model_is_ready:
            self._prepare_model(x, _first_part(sample or batch)[0])
        if training:
            self._prepare_optimizer()

    def _prepare_model(self, x: Nest, sample: Nest) -> None:
        engine, comm, model = self.context.engine, self.context.comm, self.model
        awaits_placement = any(map(engine.placements.is_undecided, tables_of(model.weights)))
        with answered_by(feeding.shape_only) if awaits_placement else nullcontext():
            feeding.build(comm, model, x)
        input_specs.remember(model, x)
        self.tables = tables_of(model.weights)
        rule = self._optimizer.rule if self._optimizer else None
        for plugin in plugins.installed():
            if plugin.place_tables(engine, model, [sample], rule):
                break
        if self.schema:
            key_sources.check_shared_tables(model, self.schema)
        self.objective.prepare(x)
        share_first_weights(comm, model)
        self._model_is_ready = True
        if self.context.is_first and not comm.devices.gpus:
            self._warn_of_slow_choices()

    def _prepare_optimizer(self) -> None:
        weights = self.model.trainable_weights
        ids = list(map(id, weights))
        if self._trained_ids not in (None, ids):
            raise DenseDemoError(
                "layers were frozen or unfrozen after this Trainer's first step. Make a new Trainer."
            )
        self._trained_ids = ids
        self.optimizer.prepare(weights, self.context.engine)
        if self._computes_in("float16"):
            self.optimizer.use_loss_scaling()

    def _warn_of_slow_choices(self) -> None:
        if self.forward is not self.model:
            console.warn(xla.SLOWER_ON_A_CPU)
        if self._computes_in("bfloat16") and (warning := onednn.bfloat16_warning()):
            console.warn(warning)

    def _computes_in(self, dtype: str) -> bool:
        return any(layer.compute_dtype == dtype for layer in self.model.layers)


def _first_part(batch: Nest) -> Nest:
    return batch.part(0) if isinstance(batch, OnDevices) else batch
