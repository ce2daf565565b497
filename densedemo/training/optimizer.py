"""The optimizer that trains sharded tables and dense weights together."""

import warnings
from collections import Counter
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import astuple
from weakref import WeakSet

import keras
import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.embedding import checks
from densedemo.embedding.anchor import tables_of, without_anchors
from densedemo.embedding.context import current
from densedemo.embedding.engine import Engine
from densedemo.embedding.store.validation import check_fits
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.interface import CoreKernels
from densedemo.kernels.rules import DEFAULT_RULE, rule_named
from densedemo.runtime.devices import HOST
from densedemo.runtime.scopes import outside_scopes
from densedemo.training.step import dense as dense_half
from densedemo.training.step import external_tape
from densedemo.training.step.accumulation import Accumulator
from densedemo.training.step.extra_state import ExtraState
from densedemo.training.step.fused import FusedStep
from densedemo.training.step.loss_scale import LossScale
from densedemo.training.step.rates import Rate, Rates, Schedule
from densedemo.training.step.update import Update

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
        learning_rate: Rate = 0.001,
        *,
        embedding_learning_rate: Rate | None = None,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        dense: keras.optimizers.Optimizer | None = None,
        global_clipnorm: float | None = None,
        name: str | None = None,
        weight_decay: float = 0.0,
        table_schedule: Schedule | None = None,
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
                self._dense = self._matching_optimizer()
                self._dense.weight_decay = weight_decay or None
            else:
                self._dense = dense_half.private_copy(dense)
            self._rates = Rates(self, rate, embedding_learning_rate, dense, table_schedule)
            self._scale_state = LossScale()

        # Its variables stay plain under a strategy. Counters and rates are the host's to work with.
        outside_scopes(create, HOST)
        self.loss_scale_factor = getattr(dense, "loss_scale_factor", None)
        self.loss_scale: LossScale | None = None  # It is set once scaling is in use.
        self.accumulator: Accumulator | None = None  # `prepare` makes this, and `_fused`.
        self._prepared_early: WeakSet[Table] = WeakSet()
        self._extra_state = ExtraState(self._rates, self._scale_state)
        self.has_shared_weights = False  # Whether `fit` has made the workers' models agree.
        self._spares_some_weights = False
        self._fused: FusedStep | None = None

    @keras.optimizers.Optimizer.learning_rate.setter
    def learning_rate(self, value: Rate) -> None:
        if self._rates.cannot_follow() and (callable(value) or value != 0):
            warnings.warn(
                "This optimizer was made with a learning_rate of 0, so embedding_learning_rate and "
                "the rate of `dense` cannot follow it, and stay as they are.",
                stacklevel=2,
            )
        keras.optimizers.Optimizer.learning_rate.fset(self, value)

    @property
    def stated_rate(self) -> Rate:
        """The `learning_rate` that it was made with: a number, or the schedule itself."""
        rate = self._rates.compiled
        return rate if callable(rate) else float(rate)

    @property
    def embedding_learning_rate(self) -> Rate | None:
        """The tables' rate as it was stated, without the factor by which `learning_rate` has changed."""
        return self._rates.tables

    @embedding_learning_rate.setter
    def embedding_learning_rate(self, value: Rate | None) -> None:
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
        """Changes the rule of an optimizer that is not built yet, as `restore` does."""

        def change() -> None:
            self.rule = rule_named(name, *astuple(self.rule))
            self._prepared_early.clear()
            if self._rates.dense is None:
                decay = {n: v for n, v in vars(self._dense).items() if "weight_decay" in n}
                self._dense = self._matching_optimizer()
                vars(self._dense).update(decay)

        outside_scopes(change, HOST)

    def _matching_optimizer(self) -> keras.optimizers.Optimizer:
        return self.rule.keras_optimizer(keras.optimizers, lambda: self.learning_rate)

    def batches_taken(self) -> int:
        """Returns how many batches it has been given, with micro-batches and skipped steps."""
        waiting = int(self.accumulator.batches) if self.accumulator else 0
        return int(self.iterations) * self.micro_batches + waiting + self.skipped_steps

    def __getattr__(self, name: str) -> keras.optimizers.Optimizer:
        """Gives SwapEMAWeights its `inner_optimizer`. Keras would save a property under that name."""
        if name == "inner_optimizer" and self._dense.use_ema:
            return self._dense
        raise AttributeError(f"'Optimizer' object has no attribute {name!r}")

    def build(self, variables: Sequence[keras.Variable]) -> None:
        external_tape.check_supported(current())
        self.prepare(variables)

    def prepare_table(self, table: Table, engine: Engine) -> None:
        """A collective that allocates one table's state ahead of `prepare`, which then keeps it."""

        def allocate() -> None:
            check_fits(engine.catalog, [table], self.rule)
            self._reset_state(table, engine)

        if not self._has_state(table, engine):
            outside_scopes(lambda: engine.comm.collectively(allocate))
            self._prepared_early.add(table)

    def _has_state(self, table: Table, engine: Engine) -> bool:
        return table in engine.catalog.rules and (self.built or table in self._prepared_early)

    def _reset_state(self, table: Table, engine: Engine) -> None:
        rule = self.rule.for_table(table)
        with checks.memory_for(f"the {rule.name} state of table {table.name!r}"):
            engine.store.reset_state(table, rule)

    def prepare(self, variables: Sequence[keras.Variable], engine: Engine | None = None) -> None:
        """Allocates all state, and gives every process the first one's dense weights."""
        engine = engine or current().engine
        dense = without_anchors(variables)
        # Once it is built, only a table that has since been unfrozen lacks its state.
        tables = [t for t in tables_of(variables) if not self._has_state(t, engine)]

        def allocate() -> None:
            check_fits(engine.catalog, tables, self.rule)
            if not self.built:
                keras.optimizers.Optimizer.build(self, variables)
                with checks.memory_for("the dense weights' optimizer state"):
                    self._allocate_dense_state(engine, dense)
            for table in tables:
                self._reset_state(table, engine)

        def start() -> None:
            engine.comm.collectively(allocate)
            engine.comm.broadcast(dense)

        if tables or not self.built:
            outside_scopes(start)
            self.built = True
            self._extra_state.attach(self.accumulator)
        if self.accumulator:
            self.accumulator.make_room_for(tables_of(variables))

    def _allocate_dense_state(self, engine: Engine, weights: Sequence[keras.Variable]) -> None:
        comm, kernels = engine.comm, engine.dense_kernels
        self._dense.build([dense_half.first_copy(comm, weight) for weight in weights])
        is_plain = self._rates.dense is None and not self._spares_some_weights
        if (
            is_plain
            and isinstance(kernels, CoreKernels)
            and FusedStep.can_replace(self.rule, weights)
        ):
            self._fused = FusedStep(comm, kernels, self.rule, self._dense, weights)
        if self.micro_batches > 1:
            self.accumulator = Accumulator(engine, self.micro_batches, weights)

    @tf.autograph.experimental.do_not_convert
    def scale_loss(self, loss: Tensor) -> Tensor:
        context = current()
        external_tape.check_not_nested(context)
        is_joined = context.size > 1 or self.micro_batches > 1
        if is_joined and (step := context.keras.step()):
            loss = step.weigh(loss)
        return self.apply_loss_scale(loss)

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Sequence[Tensor | None],
        trainable_variables: Sequence[keras.Variable] | None = None,
    ) -> None:
        """Takes a step, given the gradients of this worker's mean loss, as `model.fit` computes them."""
        if trainable_variables is None:
            raise DenseDemoError("give densedemo.Optimizer.apply the variables with the gradients.")
        gradients, variables = list(grads), list(trainable_variables)
        context = current()
        external_tape.check_supported(context)
        self.prepare(variables)
        if step := context.keras.step():
            step.apply(self, gradients, variables)
        else:
            update = self.update_on(context.engine)
            external_tape.finish_own_step(context, update, gradients, variables)

    def update_on(self, engine: Engine) -> Update:
        """Returns the `Update` that applies gradients by this optimizer's present settings."""
        if ignored := [name for name in _OPTIONS_OF_DENSE if getattr(self, name)]:
            raise DenseDemoError(
                f"set {ignored[0]} on a Keras optimizer, and pass that as `dense`."
            )
        with engine.comm.on_host():
            loss_factor = self.apply_loss_scale(1.0)
        return Update(
            engine=engine,
            kernels=engine.dense_kernels,
            rule=self.rule,
            rates=self._rates,
            dense_optimizer=self._dense,
            fused=self._fused,
            iterations=self.iterations,
            loss_factor=loss_factor,
            loss_scale=self.loss_scale,
            accumulator=self.accumulator,
            clipnorm=self.global_clipnorm,
        )

    def use_loss_scaling(self) -> None:
        """Turns dynamic loss scaling on, as `Trainer` does for float16."""
        self.loss_scale = self._scale_state

    def apply_loss_scale(self, loss: Tensor | float) -> Tensor | float:
        """Multiplies a loss by the fixed and the dynamic loss scale, where there are such."""
        loss = loss * self.loss_scale_factor if self.loss_scale_factor else loss
        return loss * self.loss_scale.factor if self.loss_scale else loss

    def exclude_from_weight_decay(
        self,
        var_list: Sequence[keras.Variable] | None = None,
        var_names: Sequence[str] | None = None,
    ) -> None:
        self._dense.exclude_from_weight_decay(var_list, var_names)
        self._spares_some_weights = bool(self.rule.weight_decay)

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        """Under `use_ema`, gives the dense weights their moving average. `fit` calls it at its end."""
        comm, dense = current().comm, without_anchors(var_list)
        if self.built and any(part.use_ema for part in dense_half.parts_of(self._dense)):
            self._dense.finalize_variable_values([dense_half.first_copy(comm, v) for v in dense])
            dense_half.copy_to_other_devices(comm, dense)

    def state_variables(self) -> dict[str, keras.Variable | tf.Variable]:
        """Returns what a checkpoint holds of a prepared optimizer, which is neither rows nor rates."""
        state = {"iterations": self.iterations, **self._scale_state.state_variables()}
        seen = Counter[str]()
        for variable in self._dense.variables:
            if variable.name != "learning_rate":
                kind = variable.name.rsplit("_", 1)[-1]  # The rest differs under a strategy.
                state[f"{type(self._dense).__name__}/{kind}/{seen[kind]}"] = variable
                seen[kind] += 1
        return state | (self.accumulator.state_variables() if self.accumulator else {})

    def save_own_variables(self, store: MutableMapping[str, Array]) -> None:
        super().save_own_variables(store)
        for name, array in self._extra_state.save().items():
            store[name] = array

    def load_own_variables(self, store: MutableMapping[str, Array]) -> None:
        arrays = {name: np.asarray(store[name]) for name in store.keys()}  # noqa: SIM118
        super().load_own_variables({name: a for name, a in arrays.items() if name.isdecimal()})
        self._extra_state.load({name: a for name, a in arrays.items() if not name.isdecimal()})

    def get_config(self) -> dict[str, object]:
        rates, rule = self._rates, self.rule
        rate = super().get_config()["learning_rate"]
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
    def from_config(
        cls, config: Mapping[str, object], custom_objects: Mapping[str, object] | None = None
    ) -> "Optimizer":
        revive = keras.saving.deserialize_keras_object
        arguments = {name: revive(value, custom_objects) for name, value in config.items()}
        if "compiled_learning_rate" not in arguments:
            return cls(**arguments)
        reached = arguments.pop("learning_rate")
        optimizer = cls(learning_rate=arguments.pop("compiled_learning_rate"), **arguments)
        optimizer.learning_rate = reached
        return optimizer
