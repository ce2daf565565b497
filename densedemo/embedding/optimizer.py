"""The optimizer that trains sharded tables and dense weights together."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from densedemo.comm.base import outside_scopes
from densedemo.embedding import checks, phases, recording
from densedemo.embedding.engines.base import Delivery, active_engine
from densedemo.embedding.layer import distinct_tables
from densedemo.embedding.loss_scale import LossScale
from densedemo.embedding.request import Refusal
from densedemo.embedding.rules import ADAGRAD_START, Rule
from densedemo.errors import DenseDemoError


@dataclass(frozen=True)
class Agreed:
    """One worker's share of a step, once the workers have summed their gradients."""

    dense: list[tuple[tf.Tensor, Any]]  # gradient and variable
    deliveries: list[Delivery]
    samples: tf.Tensor  # in the global batch
    totals: tf.Tensor  # of the numbers that the caller sent along
    sound: tf.Tensor  # false if a table has no room or a number is not finite
    overflowed: tf.Tensor  # with loss scaling, this skips the step and is no error


def _dense(gradient: Any, variable: Any) -> tf.Tensor:
    """Making IndexedSlices dense also sums repeated indices, which Keras optimizers do not."""
    tensor = tf.convert_to_tensor(gradient)
    tensor.set_shape(variable.shape)
    return tensor


@keras.saving.register_keras_serializable(package="densedemo")
class Optimizer(keras.optimizers.Optimizer):
    """Steps tables and dense weights by the gradient of the mean loss over the global batch.

    Args:
        rule: "sgd", "adagrad", "rowwise_adagrad", "adam" or "lazy_adam". Dense weights get
            Keras's SGD, Adagrad or Adam to match.
        learning_rate: a number or a Keras schedule.
        embedding_learning_rate: the same, for the tables alone.
        dense: any Keras optimizer, with a rate of its own, for the dense weights instead. Its
            clipping sees the global gradient of the dense weights.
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
        # Its variables stay plain under a strategy: see `commit`.
        initialise = super().__init__
        rate = float(learning_rate) if isinstance(learning_rate, int) else learning_rate
        outside_scopes(lambda: initialise(learning_rate=rate, name=name))
        self.rule = Rule(rule, beta_1, beta_2, epsilon)
        self.embedding_learning_rate = embedding_learning_rate
        self._loss_scale: LossScale | None = None  # once in use
        self._scale_state = outside_scopes(LossScale)
        self._dense_config = None if dense is None else keras.optimizers.serialize(dense)
        self._dense = outside_scopes(
            lambda: (
                self._matching() if dense is None else type(dense).from_config(dense.get_config())
            )
        )

    def build(self, variables: Sequence[Any]) -> None:
        self._refuse_fit_under_mirrored()
        self.prepare(variables)

    def prepare(self, variables: Sequence[Any]) -> None:
        """Allocates all state, and gives every process the first one's dense weights."""
        if self.built:
            return
        engine, build = active_engine(), super().build
        marks = [mark for mark in map(recording.mark_of, variables) if mark]
        dense = [variable for variable in variables if not recording.mark_of(variable)]

        def allocate() -> None:
            tables = distinct_tables([table for mark in marks for table in mark.tables])
            engine.check_fits(tables, self.rule)
            build(variables)
            with checks.memory_for("the dense weights' optimizer state"):
                self._dense.build([self._first_copy(variable) for variable in dense])
            for table in tables:
                with checks.memory_for(f"the {self.rule.name} state of table {table.name!r}"):
                    engine.attach(table, self.rule)

        def start() -> None:
            engine.cluster.collectively(allocate)
            engine.cluster.broadcast(dense)

        outside_scopes(start)
        self.built = True

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        """Takes the gradients of this worker's mean loss, as `model.fit` computes them."""
        if trainable_variables is None:
            raise DenseDemoError("give densedemo.Optimizer.apply the variables with the gradients.")
        self._refuse_fit_under_mirrored()
        self.prepare(list(trainable_variables))
        with checks.collected() as found:
            agreed = self.agree(list(grads), list(trainable_variables))
        self.commit([agreed], agreed.sound)
        for check in found:
            checks.report(check.failed, check.messages, check.values)

    def use_loss_scaling(self) -> None:
        """For `Trainer`, which passes its summed loss through `scale_sum`."""
        self._loss_scale = self._scale_state

    def scale_sum(self, value: tf.Tensor) -> tf.Tensor:
        return value * self._loss_scale.factor if self._loss_scale else value

    @property
    def skipped_steps(self) -> int:
        """The steps that loss scaling left out because a gradient overflowed."""
        return int(self._loss_scale.skipped_steps) if self._loss_scale else 0

    def agree(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        samples: tf.Tensor | None = None,
        numbers: Sequence[tf.Tensor] = (),
    ) -> Agreed:
        """The collective half of a step, for one worker.

        With `samples` the gradients are of the worker's summed loss, and without, of its mean.
        `numbers` are float32 scalars to be summed over the workers in the same all-reduce.
        """
        cluster = active_engine().cluster
        pairs = [(g, v) for g, v in zip(gradients, variables, strict=True) if g is not None]
        records = recording.take([mark for _, v in pairs if (mark := recording.mark_of(v))])
        dense = [variable for _, variable in pairs if not recording.mark_of(variable)]
        local = [_dense(g, v) for g, v in pairs if not recording.mark_of(v)]
        upstream = [record.gradients for record in records]
        if samples is None:
            samples = tf.constant(1.0)
            if cluster.size > 1 and records:  # workers count in proportion to their samples
                samples = tf.cast(records[0].samples, tf.float32)
                local, upstream = tf.nest.map_structure(
                    lambda g: tf.math.multiply_no_nan(g, tf.cast(samples, g.dtype)),
                    (local, upstream),
                )
        local, upstream = phases.mark("vector_exchange", (local, upstream))
        deliveries = [r.lookup.send_back(g) for r, g in zip(records, upstream, strict=True)]

        tables = [table for delivery in deliveries for table in delivery.tables]
        # Zero times a sum is NaN if any of its terms is not finite.
        probe = tf.add_n([0.0 * samples, *(0.0 * delivery.total for delivery in deliveries)])
        refusals = [tf.reshape(delivery.refusals, [-1]) for delivery in deliveries]
        reasons = [checks.refusal(table, reason) for table in tables for reason in Refusal]
        status = tf.concat([[samples, probe, *numbers], *refusals], axis=0)
        ring_bytes = 8 * sum(int(np.prod(g.shape)) for g in local) * (1 - 1 / cluster.size)
        sent = phases.mark("all_reduce", [*local, status], lambda: {"all_reduce_bytes": ring_bytes})
        *summed, status = phases.mark("embedding_update", self._all_reduce(sent))
        samples, probe, totals, refused = tf.split(status, [1, 1, len(numbers), len(reasons)])
        sums = [tf.cast(tf.reduce_sum(tensor), tf.float32) for tensor in (probe, *summed)]
        overflowed = ~tf.math.is_finite(tf.add_n(sums))
        fatal = overflowed & ~self._loss_scale.can_shrink() if self._loss_scale else overflowed
        failed = tf.concat(
            [refused > 0, [fatal | ~tf.math.is_finite(tf.reduce_sum(totals))]], axis=0
        )
        step = tf.fill([len(reasons) + 1], tf.cast(self.iterations, tf.int64))
        checks.report(failed, [*reasons, checks.NOT_FINITE], step)
        pairs = list(zip(summed, dense, strict=True))
        return Agreed(pairs, deliveries, samples[0], totals, ~tf.reduce_any(failed), overflowed)

    def commit(self, workers: Sequence[Agreed], go: tf.Tensor) -> None:
        """The local half of a step, for this process's workers, outside `cluster.run`.

        Inside a strategy's replica a Keras optimizer would all-reduce the gradients again. So
        the dense weights are stepped here, on the first device, and copied to any others.
        """
        engine, first = active_engine(), workers[0]
        cluster = engine.cluster

        def step() -> None:
            scale, count = 1 / self.scale_sum(first.samples), self.iterations + 1
            rate = self.embedding_learning_rate
            rate = self.learning_rate if rate is None else rate
            rate = tf.cast(rate(self.iterations) if callable(rate) else rate, tf.float32)

            def update_tables() -> None:
                for index, worker in enumerate(workers):
                    if worker.deliveries:
                        with tf.device(cluster.devices.table_names[index]):
                            engine.update(index, worker.deliveries, self.rule, rate, count, scale)

            scale = phases.mark_after("dense_update", scale, update_tables)
            self._dense.apply(
                [gradient * tf.cast(scale, gradient.dtype) for gradient, _ in first.dense],
                [self._first_copy(variable) for _, variable in first.dense],
            )
            for _, variable in first.dense if len(workers) > 1 else []:
                leader, *followers = cluster.copies(variable)
                if variable.constraint:
                    leader.assign(variable.constraint(leader))
                for follower in followers:
                    follower.assign(leader)
            self.iterations.assign_add(1)

        go &= first.samples > 0
        tf.cond(go & ~first.overflowed, step, lambda: None)
        if loss_scale := self._loss_scale:
            tf.cond(go, lambda: loss_scale.adapt(first.overflowed), lambda: None)

    def state_variables(self) -> dict[str, Any]:
        """What a checkpoint holds of a prepared optimizer, beside the tables' state. Rates are not state."""
        state = {"iterations": self.iterations}
        state |= {f"loss_scale/{name}": value for name, value in vars(self._scale_state).items()}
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

    def _matching(self) -> Any:
        def rate() -> Any:
            return self.learning_rate

        rule = self.rule
        if rule.is_adam:
            return keras.optimizers.Adam(rate, rule.beta_1, rule.beta_2, rule.epsilon)
        if rule.name == "sgd":
            return keras.optimizers.SGD(rate)
        return keras.optimizers.Adagrad(rate, ADAGRAD_START, rule.epsilon)

    @staticmethod
    def _first_copy(variable: Any) -> Any:
        cluster = active_engine().cluster
        return cluster.copies(variable)[0] if len(cluster.local_ranks) > 1 else variable

    @staticmethod
    def _all_reduce(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """One buffer with a fixed layout, so that a rerun sums in the same order."""
        cluster = active_engine().cluster
        if cluster.size == 1:
            return tensors
        shapes = [tensor.shape for tensor in tensors]
        flat = tf.concat([tf.cast(tf.reshape(t, [-1]), tf.float32) for t in tensors], axis=0)
        pieces = tf.split(cluster.all_reduce(flat), [int(np.prod(shape)) for shape in shapes])
        return [
            tf.cast(tf.reshape(p, t.shape), t.dtype) for p, t in zip(pieces, tensors, strict=True)
        ]

    @staticmethod
    def _refuse_fit_under_mirrored() -> None:
        if len(active_engine().cluster.local_ranks) > 1 or tf.distribute.has_strategy():
            raise DenseDemoError(
                "model.fit and optimizer.apply cannot train sharded tables under a tf.distribute "
                "strategy. Use densedemo.Trainer, or launch a process for each device."
            )
