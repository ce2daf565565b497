"""The Keras optimizer that steps the dense weights, and the rates of both halves of a model."""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.errors import DenseDemoError

# Keras would apply these to the dense weights alone, so `Optimizer` takes them over.
_WHOLE_MODEL_OPTIONS = ("gradient_accumulation_steps", "loss_scale_factor")


def private_copy(dense: Any) -> keras.optimizers.Optimizer:
    """An unbuilt optimizer like the user's. Call it outside any strategy."""
    if not isinstance(dense, keras.optimizers.Optimizer) or hasattr(dense, "inner_optimizer"):
        raise DenseDemoError(
            f"`dense` takes a plain Keras optimizer, not a {type(dense).__name__}. For loss scaling, "
            "train with densedemo.Trainer, which scales the tables' gradients too."
        )
    if any(part.gradient_accumulation_steps for part in getattr(dense, "optimizers", [])):
        raise DenseDemoError(
            "the parts of a MultiOptimizer cannot accumulate gradients, as the tables would not. "
            "Give `dense` one optimizer with gradient_accumulation_steps."
        )
    config = dense.get_config()
    copy = type(dense).from_config(config | {n: None for n in _WHOLE_MODEL_OPTIONS if n in config})
    for original, part in zip(parts_of(dense), parts_of(copy), strict=True):
        # What `exclude_from_weight_decay` has noted is in no config.
        vars(part).update({n: v for n, v in vars(original).items() if "from_weight_decay" in n})
    return copy


def parts_of(optimizer: Any) -> list[Any]:
    """Those of a MultiOptimizer, or else the optimizer itself."""
    return list(getattr(optimizer, "optimizers", [optimizer]))


def slots_of(optimizer: Any) -> dict[str, list[Any]]:
    """A Keras optimizer's variables of each kind, in the order of its weights."""
    slots = defaultdict(list)
    for variable in optimizer.variables:
        if variable.name not in ("iteration", "learning_rate"):
            slots[variable.name.rsplit("_", 1)[-1]].append(variable)
    return dict(slots)


def first_copy(comm: Communicator, variable: Any) -> Any:
    return comm.copies(variable)[0] if len(comm.local_ranks) > 1 else variable


def copy_to_other_devices(comm: Communicator, variables: Sequence[Any]) -> None:
    """In one buffer for each dtype, so that a device gets one copy however many weights there are."""
    by_dtype: dict[tf.DType, list[Sequence[Any]]] = {}
    for variable in variables if len(comm.local_ranks) > 1 else []:
        copies = comm.copies(variable)
        if variable.constraint:
            copies[0].assign(variable.constraint(copies[0]))
        by_dtype.setdefault(copies[0].dtype, []).append(copies)
    for copies_of in by_dtype.values():
        leaders, *followers = zip(*copies_of, strict=True)
        with tf.device(leaders[0].device):
            flat = tf.concat([tf.reshape(leader, [-1]) for leader in leaders], axis=0)
        for own in followers:
            with tf.device(own[0].device):
                pieces = tf.split(flat, [math.prod(copy.shape) for copy in own])
                for copy, piece in zip(own, pieces, strict=True):
                    copy.assign(tf.reshape(piece, copy.shape), read_value=False)


class Rates:
    """Callbacks know of one rate. When it is set, the others change by the same factor.

    Create it eagerly. Numbers are held in variables, so that steps which are traced follow them.

    Attributes:
        compiled: the main rate that the others are stated for.
        dense: the user's optimizer, which is only read.
    """

    def __init__(
        self, optimizer: Any, main: Any, tables: Any, dense: Any, table_schedule: Any
    ) -> None:
        self.table_schedule = table_schedule
        self._optimizer, self.dense = weakref.proxy(optimizer), dense
        self.compiled = main if callable(main) else tf.Variable(_float32(main), False)
        self._tables_number = tf.Variable(math.nan, trainable=False)
        self._dense_rates = [_rate_of(part) for part in parts_of(dense)] if dense else []
        self.set_tables(tables)

    def set_tables(self, rate: Any) -> None:
        self.tables = rate
        self._tables_number.assign(math.nan if rate is None or callable(rate) else _float32(rate))

    def cannot_follow(self) -> bool:
        """Whether there are other rates, but no factor for them."""
        is_zero = isinstance(self.compiled, tf.Variable) and not self.compiled.numpy()
        return is_zero and (self.tables is not None or self.dense is not None)

    def main(self) -> tf.Tensor:
        return tf.cast(self._optimizer.learning_rate, tf.float32)

    def of_tables(self, stated: float | None = None) -> tf.Tensor:
        """`stated` is a table's own `learning_rate`."""
        step = self._optimizer.iterations
        if stated is not None:
            shape = _value_of(self.table_schedule, step) if self.table_schedule else 1.0
            return stated * shape * self._factor()
        own = tf.cast(
            self.tables(step) if callable(self.tables) else self._tables_number, tf.float32
        )
        return tf.where(tf.math.is_nan(own), self.main(), own * self._factor())

    def all(self) -> list[tf.Tensor]:
        return [self.main(), self.of_tables(), *map(self._scaled, self._dense_rates)]

    def give_to(self, copy: Any) -> None:
        """Before each step of the copy of the user's optimizer."""
        for part, rate in zip(parts_of(copy), self._dense_rates, strict=False):
            part.learning_rate = (
                partial(self._scaled, rate) if callable(rate) else self._scaled(rate)
            )

    def _scaled(self, rate: Any) -> tf.Tensor:
        return _value_of(rate, self._optimizer.iterations) * self._factor()

    def _factor(self) -> tf.Tensor:
        compiled = _value_of(self.compiled, self._optimizer.iterations)
        return tf.where(tf.equal(compiled, 0), 1.0, self.main() / compiled)


def _float32(number: Any) -> tf.Tensor:
    """As Keras does, it takes a number that is too large for infinity."""
    return tf.cast(tf.constant(float(number), tf.float64), tf.float32)


def _rate_of(optimizer: Any) -> Any:
    """Its variable, or else its schedule."""
    if isinstance(optimizer.learning_rate, keras.Variable):
        return optimizer.learning_rate
    return keras.saving.deserialize_keras_object(optimizer.get_config()["learning_rate"])


def _value_of(rate: Any, step: tf.Tensor) -> tf.Tensor:
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return tf.cast(rate(step), tf.float32)
    return tf.cast(rate() if callable(rate) else rate, tf.float32)
