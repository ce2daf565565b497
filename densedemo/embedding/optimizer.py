"""The optimizer that trains sharded tables and dense weights together."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from densedemo.comm.base import Communicator, outside_scopes
from densedemo.embedding import checks, phases
from densedemo.embedding.anchor import tables_of, without_anchors
from densedemo.embedding.context import current
from densedemo.embedding.engines.base import Engine
from densedemo.embedding.loss_scale import LossScale
from densedemo.embedding.reduction import ReducedGradients, reduce_gradients
from densedemo.embedding.rules import rule_named
from densedemo.errors import DenseDemoError


@keras.saving.register_keras_serializable(package="densedemo")
class Optimizer(keras.optimizers.Optimizer):
    """Steps tables and dense weights by the gradient of the mean loss over the global batch.

    Args:
        rule: "sgd", "adagrad", "rowwise_adagrad", "adam" or "lazy_adam" (also "plugin_adam").
            Dense weights get Keras's SGD, Adagrad or Adam to match.
        learning_rate: a number or a Keras schedule.
        embedding_learning_rate: the same, for the tables alone.
        beta_1, beta_2, epsilon: as in Keras's Adam. Adagrad uses `epsilon` too.
        dense: any Keras optimizer, with a rate of its own, for the dense weights instead. Its
            clipping sees the global gradient of the dense weights.

    Example:
        densedemo.Optimizer("rowwise_adagrad", 0.05, dense=keras.optimizers.AdamW(0.001))
    """

    built: bool

    def __init__(
        self,
        rule: str = "lazy_adam",
        learning_rate: Any = 0.001,
        *,
        embedding_learning_rate: Any = None,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        dense: Any = None,
        name: str | None = None,
    ) -> None:
        # Its variables stay plain under a strategy: see `apply_reduced`.
        initialise = super().__init__
        rate = float(learning_rate) if isinstance(learning_rate, int) else learning_rate
        outside_scopes(lambda: initialise(learning_rate=rate, name=name))
        self.rule = rule_named(rule, beta_1, beta_2, epsilon)
        self.embedding_learning_rate = embedding_learning_rate
        self.loss_scale: LossScale | None = None  # once in use
        self._scale_state = outside_scopes(LossScale)
        self._dense_config = None if dense is None else keras.optimizers.serialize(dense)

        def dense_optimizer() -> Any:
            if dense is None:
                return self.rule.keras_optimizer(keras.optimizers, lambda: self.learning_rate)
            return type(dense).from_config(dense.get_config())

        self._dense = outside_scopes(dense_optimizer)

    def build(self, variables: Sequence[Any]) -> None:
        self.prepare(variables, _engine_outside_strategies())

    def prepare(self, variables: Sequence[Any], engine: Engine | None = None) -> None:
        """Allocates all state, and gives every process the first one's dense weights."""
        if self.built:
            return
        engine = engine or current().engine
        comm, build, dense = engine.comm, super().build, without_anchors(variables)

        def allocate() -> None:
            tables = tables_of(variables)
            engine.check_fits(tables, self.rule)
            build(variables)
            with checks.memory_for("the dense weights' optimizer state"):
                self._dense.build([_first_copy(comm, variable) for variable in dense])
            for table in tables:
                with checks.memory_for(f"the {self.rule.name} state of table {table.name!r}"):
                    engine.attach(table, self.rule)

        def start() -> None:
            comm.collectively(allocate)
            comm.broadcast(dense)

        outside_scopes(start)
        self.built = True

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        """Takes the gradients of this worker's mean loss, as `model.fit` computes them."""
        if trainable_variables is None:
            raise DenseDemoError("give densedemo.Optimizer.apply the variables with the gradients.")
        engine, variables = _engine_outside_strategies(), list(trainable_variables)
        self.prepare(variables, engine)
        reduced = reduce_gradients(engine, list(grads), variables)
        with checks.collected() as found:
            reduced.check(self.iterations, self.loss_scale)
        (check,) = found
        self.apply_reduced(engine, [reduced], ~tf.reduce_any(check.failed))
        checks.report(check.failed, check.problems, check.values)

    def use_loss_scaling(self) -> None:
        """For `Trainer`, which passes its summed loss through `scale_sum`."""
        self.loss_scale = self._scale_state

    def scale_sum(self, value: tf.Tensor) -> tf.Tensor:
        return value * self.loss_scale.factor if self.loss_scale else value

    @property
    def skipped_steps(self) -> int:
        """The steps that loss scaling left out because a gradient overflowed."""
        return int(self.loss_scale.skipped_steps) if self.loss_scale else 0

    def apply_reduced(
        self, engine: Engine, workers: Sequence[ReducedGradients], go: tf.Tensor
    ) -> None:
        """The local half of a step, for this process's workers, outside `Communicator.run`.

        Inside a strategy's replica a Keras optimizer would all-reduce the gradients again. So
        the dense weights are stepped here, on the first device, and copied to any others.
        """
        comm, first = engine.comm, workers[0]

        def step() -> None:
            scale, count = 1 / self.scale_sum(first.samples), self.iterations + 1
            rate = self.embedding_learning_rate
            rate = self.learning_rate if rate is None else rate
            rate = tf.cast(rate(self.iterations) if callable(rate) else rate, tf.float32)

            def update_tables() -> None:
                for device, worker in zip(comm.devices.table_names, workers, strict=True):
                    if worker.rows:
                        with tf.device(device):
                            engine.update(worker.rows, self.rule, rate, count, scale)

            scale = phases.mark_after("dense_update", scale, update_tables)
            self._dense.apply(
                [gradient * tf.cast(scale, gradient.dtype) for gradient, _ in first.dense],
                [_first_copy(comm, variable) for _, variable in first.dense],
            )
            for _, variable in first.dense if len(workers) > 1 else []:
                leader, *followers = comm.copies(variable)
                if variable.constraint:
                    leader.assign(variable.constraint(leader))
                for follower in followers:
                    follower.assign(leader)
            self.iterations.assign_add(1)

        go &= first.samples > 0
        tf.cond(go & ~first.overflowed, step, lambda: None)
        if loss_scale := self.loss_scale:
            tf.cond(go, lambda: loss_scale.adapt(first.overflowed), lambda: None)

    def state_variables(self) -> dict[str, Any]:
        """What a checkpoint holds of a prepared optimizer, beside the tables' state. Rates are not state."""
        state = {"iterations": self.iterations, **self._scale_state.state_variables()}
        seen = Counter[str]()
        for variable in self._dense.variables:
            if variable.name != "learning_rate":
                kind = variable.name.rsplit("_", 1)[-1]  # the rest differs under a strategy
                state[f"{type(self._dense).__name__}/{kind}/{seen[kind]}"] = variable
                seen[kind] += 1
        return state

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        warnings.warn(
            "Keras files do not hold the optimizer state of sharded tables; it starts afresh. "
            "densedemo.save and densedemo.restore keep it.",
            stacklevel=2,
        )

    def get_config(self) -> dict[str, Any]:
        rate, rule = self.embedding_learning_rate, self.rule
        return {
            "rule": rule.name,
            "learning_rate": super().get_config()["learning_rate"],
            "embedding_learning_rate": keras.saving.serialize_keras_object(rate),
            "beta_1": rule.beta_1,
            "beta_2": rule.beta_2,
            "epsilon": rule.epsilon,
            "dense": self._dense_config,
            "name": self.name,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Optimizer":
        revive = keras.saving.deserialize_keras_object
        return cls(**{name: revive(value, custom_objects) for name, value in config.items()})


def _first_copy(comm: Communicator, variable: Any) -> Any:
    return comm.copies(variable)[0] if len(comm.local_ranks) > 1 else variable


def _engine_outside_strategies() -> Engine:
    context = current()
    if len(context.comm.local_ranks) > 1 or tf.distribute.has_strategy():
        raise DenseDemoError(
            "model.fit and optimizer.apply cannot train sharded tables under a tf.distribute "
            "strategy. Use densedemo.Trainer, or launch a process for each device."
        )
    return context.engine
