"""The optimizer that trains sharded tables and dense weights together."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding import checks, phases
from densedemo.embedding.anchor import Anchor, tables_of, without_anchors
from densedemo.embedding.context import current
from densedemo.embedding.engine import Engine
from densedemo.embedding.store.validation import check_fits
from densedemo.embedding.update import recording
from densedemo.errors import DenseDemoError
from densedemo.keras_compat import keras_step
from densedemo.kernels.rules import DEFAULT_RULE, rule_named
from densedemo.layers import preprocessing, seeds
from densedemo.runtime.devices import HOST
from densedemo.runtime.scopes import outside_scopes
from densedemo.training.step import dense as dense_half
from densedemo.training.step import reduction, statistics
from densedemo.training.step.accumulation import Accumulator
from densedemo.training.step.extra_state import ExtraState
from densedemo.training.step.fused import FusedStep
from densedemo.training.step.loss_scale import LossScale
from densedemo.training.step.update import Update
from densedemo.training.step.verdict import Report

# Every Keras optimizer has these attributes, but here they are the business of `dense`.
_OPTIONS_OF_DENSE = (
    "weight_decay",
    "clipnorm",
    "clipvalue",
    "use_ema",
    "gradient_accumulation_steps",
)


@keras.saving.register_keras_serializable(package="densedemo")
class Optimizer(keras.optimizers.Optimizer):
    """Steps tables and dense weights by the gradient of the loss over the global batch.

    Args:
        rule: "lazy_rmsprop", "sgd", "adagrad", "rowwise_adagrad", "adam", "lazy_adam" (also "plugin_adam")
            or "ftrl". By default it is that of a checkpoint which the optimizer is restored from, and else
            "lazy_rmsprop". Dense weights get Keras's SGD, Adagrad or Adam to match: Adam with "lazy_rmsprop",
            and Adagrad with "ftrl". A `Table` may have a rule, a rate and a weight decay of its own.
        learning_rate: a number or a Keras schedule. When it is set later, as by a callback, the
            other rates change by the same factor.
        embedding_learning_rate: the same, for the tables alone.
        beta_1, beta_2, epsilon: as in Keras's Adam. Adagrad uses `epsilon` too.
        dense: any Keras optimizer, with a rate of its own, for the dense weights instead. Its
            clipping, weight decay and moving average are the dense weights' alone. Its gradient
            accumulation and `loss_scale_factor` hold for the tables too.
        global_clipnorm: the most that the norm of the whole model's gradient may be, with each
            row's gradient summed over the global batch.
        weight_decay: in each step, the dense weights and the rows that it moves lose this part of themselves,
            times their rate. With `dense` it is the tables' alone.
        table_schedule: a Keras schedule that multiplies the rates which tables have of their own.

    Example:
        densedemo.Optimizer("rowwise_adagrad", 0.05, dense=keras.optimizers.AdamW(0.001))
    """

    built: bool

    def __init__(
        self,
        rule: str | None = None,
        learning_rate: Any = 0.001,
        *,
        embedding_learning_rate: Any = None,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        dense: Any = None,
        global_clipnorm: float | None = None,
        name: str | None = None,
        weight_decay: float = 0.0,
        table_schedule: Any = None,
    ) -> None:
        if global_clipnorm is not None and not 0 < global_clipnorm < np.inf:
            raise DenseDemoError(f"global_clipnorm must be above 0, not {global_clipnorm}.")
        initialise = super().__init__
        rate = float(learning_rate) if isinstance(learning_rate, int) else learning_rate

        def create() -> None:
            initialise(learning_rate=rate, global_clipnorm=global_clipnorm, name=name)
            self.names_rule = rule is not None
            chosen = DEFAULT_RULE if rule is None else rule
            self.rule = rule_named(chosen, beta_1, beta_2, epsilon, weight_decay or 0.0)
            if dense is None:
                self._dense = self.rule.keras_optimizer(
                    keras.optimizers, lambda: self.learning_rate
                )
                self._dense.weight_decay = weight_decay or None
            else:
                self._dense = dense_half.private_copy(dense)
            self._rates = dense_half.Rates(
                self, rate, embedding_learning_rate, dense, table_schedule
            )
            self._scale_state = LossScale()

        # Its variables stay plain under a strategy. Counters and rates are the host's to work with.
        outside_scopes(create, HOST)
        self.loss_scale_factor = getattr(dense, "loss_scale_factor", None)
        self.loss_scale: LossScale | None = None  # once in use
        self.accumulator: Accumulator | None = None  # once prepared
        self._extra_state = ExtraState(self._rates, self._scale_state)
        self._has_shared_weights = self._spares_some_weights = False
        self._fused: FusedStep | None = None  # once prepared

    @keras.optimizers.Optimizer.learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if self._rates.cannot_follow() and (callable(value) or value != 0):
            warnings.warn(
                "This optimizer was made with a learning_rate of 0, so embedding_learning_rate and "
                "the rate of `dense` cannot follow it, and stay as they are.",
                stacklevel=2,
            )
        keras.optimizers.Optimizer.learning_rate.fset(self, value)

    @property
    def embedding_learning_rate(self) -> Any:
        """As it was given or set, without the factor by which `learning_rate` has changed."""
        return self._rates.tables

    @embedding_learning_rate.setter
    def embedding_learning_rate(self, value: Any) -> None:
        self._rates.set_tables(value)

    @property
    def micro_batches(self) -> int:
        """How many batches make a step: `gradient_accumulation_steps` of `dense`, or 1."""
        return getattr(self._rates.dense, "gradient_accumulation_steps", None) or 1

    @property
    def skipped_steps(self) -> int:
        """The steps that loss scaling left out because a gradient overflowed."""
        return int(self.loss_scale.skipped_steps) if self.loss_scale else 0

    def take_rule(self, name: str) -> None:
        """For `restore`: changes the rule of an optimizer that is not built yet."""

        def change() -> None:
            self.rule, old = rule_named(name, *astuple(self.rule)), self._dense
            if self._rates.dense is None:
                new = self.rule.keras_optimizer(keras.optimizers, lambda: self.learning_rate)
                vars(new).update({n: v for n, v in vars(old).items() if "weight_decay" in n})
                self._dense = new

        outside_scopes(change, HOST)

    def batches_taken(self) -> int:
        waiting = int(self.accumulator.batches) if self.accumulator else 0
        return int(self.iterations) * self.micro_batches + waiting + self.skipped_steps

    def __getattr__(self, name: str) -> Any:
        """SwapEMAWeights looks for `inner_optimizer`. As a property, Keras would save it by that name."""
        if name == "inner_optimizer" and self._dense.use_ema:
            return self._dense
        raise AttributeError(f"'Optimizer' object has no attribute {name!r}")

    def build(self, variables: Sequence[Any]) -> None:
        self.prepare(variables, _engine_outside_strategies())

    def prepare(self, variables: Sequence[Any], engine: Engine | None = None) -> None:
        """Allocates all state, and gives every process the first one's dense weights."""
        engine = engine or current().engine
        comm, build, dense = engine.comm, super().build, without_anchors(variables)
        # Once built, only a table that has since been unfrozen lacks its state.
        tables = [
            t for t in tables_of(variables) if not self.built or t not in engine.catalog.rules
        ]

        def allocate() -> None:
            check_fits(engine.catalog, tables, self.rule)
            if not self.built:
                build(variables)
                with checks.memory_for("the dense weights' optimizer state"):
                    self._dense.build([dense_half.first_copy(comm, variable) for variable in dense])
                    if self._rates.dense is None and not self._spares_some_weights:
                        self._fused = FusedStep.of(self.rule, self._dense, dense)
                    if self.micro_batches > 1:
                        self.accumulator = Accumulator(engine, self.micro_batches, dense)
            for table in tables:
                rule = self.rule.for_table(table)
                with checks.memory_for(f"the {rule.name} state of table {table.name!r}"):
                    engine.store.reset_state(table, rule)

        def start() -> None:
            comm.collectively(allocate)
            comm.broadcast(dense)

        if tables or not self.built:
            outside_scopes(start)
            self.built = True
            self._extra_state.attach(self.accumulator)
        if self.accumulator:
            self.accumulator.make_room_for(tables_of(variables))

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        if step := self._step_to_weigh(current().comm):
            loss = step.weigh(loss)
        return self.scale_sum(loss)

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        """Takes the gradients of this worker's mean loss, as `model.fit` computes them."""
        if trainable_variables is None:
            raise DenseDemoError("give densedemo.Optimizer.apply the variables with the gradients.")
        engine, variables = _engine_outside_strategies(), list(trainable_variables)
        self.prepare(variables, engine)
        step = keras_step.begin(engine.comm)
        pairs, records = _take_apart(engine, list(grads), variables)
        weight = self._weight_of_batch(engine.comm, step, records)
        is_alone = engine.comm.size == self.micro_batches == 1
        own = reduction.send_to_owners(engine, pairs, records, None if is_alone else weight)
        moving = step.statistics if step else None
        if step:
            self.share_weights(engine.comm, step.model)
        update = self.update_on(engine)
        with checks.collected(list((step and step.checks) or [])) as found:
            changes = moving.changes(step.samples) if step and moving else {}
            with engine.comm.on_host():
                report = Report(tf.sign(weight) if is_alone else weight)
            worker = update.reduce(own, report, changes)
        with phases.noting_effects() as effects:
            update.apply([worker], moving)
        with engine.comm.on_host():
            guards = checks.enforce_after(found, effects)
        if step and step.metrics:
            step.metrics.guards += guards

    def send_to_owners(
        self, engine: Engine, gradients: Sequence[Any], variables: Sequence[Any]
    ) -> reduction.WorkerGradients:
        """For `Trainer`, whose gradients are of a summed loss. `update_on` takes them from here."""
        return reduction.send_to_owners(engine, *_take_apart(engine, gradients, variables))

    def update_on(self, engine: Engine) -> Update:
        for name in (name for name in _OPTIONS_OF_DENSE if getattr(self, name)):
            raise DenseDemoError(f"set {name} on a Keras optimizer, and pass that as `dense`.")
        with engine.comm.on_host():
            loss_factor = self.scale_sum(1.0)
        return Update(
            engine,
            engine.dense_kernels,
            self.rule,
            self._rates,
            self._dense,
            self._fused,
            self.iterations,
            loss_factor,
            self.loss_scale,
            self.accumulator,
            self.global_clipnorm,
        )

    def use_loss_scaling(self) -> None:
        """For `Trainer`, which passes its summed loss through `scale_sum`."""
        self.loss_scale = self._scale_state

    def scale_sum(self, value: Any) -> Any:
        value = value * self.loss_scale_factor if self.loss_scale_factor else value
        return value * self.loss_scale.factor if self.loss_scale else value

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        self._dense.exclude_from_weight_decay(var_list, var_names)
        self._spares_some_weights = bool(self.rule.weight_decay)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Under `use_ema`, gives the dense weights their moving average. `fit` calls it at its end."""
        comm, dense = current().comm, without_anchors(var_list)
        if self.built and any(part.use_ema for part in dense_half.parts_of(self._dense)):
            self._dense.finalize_variable_values([dense_half.first_copy(comm, v) for v in dense])
            dense_half.copy_to_other_devices(comm, dense)

    def _step_to_weigh(self, comm: Communicator) -> keras_step.KerasStep | None:
        """Keras's step, if its loss is joined with those of other workers or micro-batches."""
        if comm.process_count > 1 and keras_step.is_nested_in_a_step(comm):
            raise DenseDemoError(
                "on several workers, a train_step must not be a tf.function of its own. fit makes it one."
            )
        step = keras_step.begin(comm) if comm.size > 1 or self.micro_batches > 1 else None
        return step if step and step.model.compiled else None

    def _weight_of_batch(
        self, comm: Communicator, step: keras_step.KerasStep | None, records: list[recording.Record]
    ) -> tf.Tensor:
        """What this worker's gradients count for in the mean: usually its samples."""
        if self._step_to_weigh(comm) and step:
            if comm.size > 1 and not step.is_weighed:
                raise DenseDemoError(
                    "on several workers, a train_step of your own must take the gradients of "
                    "self.optimizer.scale_loss(loss), with a loss of the global batch, such as "
                    "self.compute_loss(x, *densedemo.all_gather((y, y_pred, sample_weight)))."
                )
            return step.loss().weight
        if step:
            return step.samples
        samples = (
            records[0].forward.samples if records else current().forward_passes.latest_samples()
        )
        with comm.on_host():
            return tf.cast(1 if samples is None else samples, tf.float32)

    def share_weights(self, comm: Communicator, model: keras.Model) -> None:
        """Once, gives every process the first one's weights, frozen ones too."""
        if not self._has_shared_weights:
            weights = [w for w in without_anchors(model.weights) if "float" in w.dtype]
            if tf.executing_eagerly():  # the forward pass may have changed these by now
                weights = [weight for weight in weights if not statistics.is_averaged(weight)]
            outside_scopes(lambda: preprocessing.check_adapted_alike(comm, model))
            outside_scopes(lambda: comm.broadcast(weights))
            outside_scopes(lambda: seeds.give_each_worker_its_own(comm, model))
            self._has_shared_weights = True

    def state_variables(self) -> dict[str, Any]:
        """What a checkpoint holds of a prepared optimizer, beside the tables' state. Rates are not state."""
        state = {"iterations": self.iterations, **self._scale_state.state_variables()}
        seen = Counter[str]()
        for variable in self._dense.variables:
            if variable.name != "learning_rate":
                kind = variable.name.rsplit("_", 1)[-1]  # the rest differs under a strategy
                state[f"{type(self._dense).__name__}/{kind}/{seen[kind]}"] = variable
                seen[kind] += 1
        return state | (self.accumulator.state_variables() if self.accumulator else {})

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        for name, array in self._extra_state.save().items():
            store[name] = array

    def load_own_variables(self, store: Any) -> None:
        arrays = {name: np.asarray(store[name]) for name in store.keys()}  # noqa: SIM118
        super().load_own_variables({name: a for name, a in arrays.items() if name.isdecimal()})
        self._extra_state.load({name: a for name, a in arrays.items() if not name.isdecimal()})

    def get_config(self) -> dict[str, Any]:
        rates, rule, rate = self._rates, self.rule, super().get_config()["learning_rate"]
        config = {
            "rule": rule.name,
            "learning_rate": rate,
            "embedding_learning_rate": keras.saving.serialize_keras_object(rates.tables),
            "beta_1": rule.beta_1,
            "beta_2": rule.beta_2,
            "epsilon": rule.epsilon,
            "dense": rates.dense and keras.optimizers.serialize(rates.dense),
            "global_clipnorm": self.global_clipnorm,
            "name": self.name,
            "weight_decay": rule.weight_decay,
            "table_schedule": keras.saving.serialize_keras_object(rates.table_schedule),
        }
        if isinstance(rates.compiled, tf.Variable) and float(rates.compiled) != rate:
            config |= {"compiled_learning_rate": float(rates.compiled)}
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Optimizer":
        revive = keras.saving.deserialize_keras_object
        arguments = {name: revive(value, custom_objects) for name, value in config.items()}
        if "compiled_learning_rate" not in arguments:
            return cls(**arguments)
        compiled, reached = arguments.pop("compiled_learning_rate"), arguments.pop("learning_rate")
        optimizer = cls(learning_rate=compiled, **arguments)
        optimizer.learning_rate = reached
        return optimizer


def _take_apart(
    engine: Engine, gradients: Sequence[Any], variables: Sequence[Any]
) -> tuple[list[tuple[Any, Any]], list[recording.Record]]:
    """The dense gradients with their variables, and what the anchors have recorded."""
    pairs = [(g, v) for g, v in zip(gradients, variables, strict=True) if g is not None]
    anchors = {id(v): (g, v) for g, v in pairs if isinstance(v, Anchor)}.values()
    worker = engine.comm.local_index()
    records = [record for g, anchor in anchors for record in anchor.recorder.take(worker, g)]
    records.sort(key=lambda record: record.forward.number)
    return [(g, v) for g, v in pairs if not isinstance(v, Anchor)], records


def _engine_outside_strategies() -> Engine:
    context = current()
    if not context.engine.catalog.in_own_memory:
        raise DenseDemoError(
            "on parameter servers, train with densedemo.Trainer, and not with fit or apply."
        )
    if len(context.comm.local_ranks) > 1 or tf.distribute.has_strategy():
        raise DenseDemoError(
            "model.fit and optimizer.apply cannot train sharded tables under a tf.distribute "
            "strategy. Use densedemo.Trainer, or launch a process for each device."
        )
    return context.engine
