"""The learning rates of a model's tables and of its dense weights."""

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.training.step.dense import parts_of

Schedule: TypeAlias = keras.optimizers.schedules.LearningRateSchedule
Rate: TypeAlias = float | Schedule | Callable[..., Tensor]


class Rates:
    """All rates of an optimizer. When a callback sets the main one, the others change by the same factor.

    Create it eagerly. Numbers are held in variables, so that steps which are traced follow them.

    Attributes:
        compiled: the main rate that the others are stated for.
        tables: the tables' rate as it was stated, or None if they go by the main one.
        dense: the user's optimizer for the dense weights, which is only read.
    """

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        main: Rate,
        tables: Rate | None,
        dense: keras.optimizers.Optimizer | None,
        table_schedule: Schedule | None,
    ) -> None:
        self.table_schedule = table_schedule
        self.dense = dense
        self.compiled = main if callable(main) else tf.Variable(_float32(main), False)
        self._optimizer = weakref.proxy(optimizer)
        self._tables_number = tf.Variable(math.nan, trainable=False)  # NaN stands for no number.
        self._dense_rates = [_rate_of(part) for part in parts_of(dense)] if dense else []
        self.set_tables(tables)

    def set_tables(self, rate: Rate | None) -> None:
        """Sets the tables' rate. A number also reaches steps that are traced already."""
        self.tables = rate
        self._tables_number.assign(math.nan if rate is None or callable(rate) else _float32(rate))

    def cannot_follow(self) -> bool:
        """Returns whether there are other rates, but no factor for them, as the main one began at 0."""
        is_zero = isinstance(self.compiled, tf.Variable) and not self.compiled.numpy()
        return is_zero and (self.tables is not None or self.dense is not None)

    def main(self) -> Tensor:
        """Returns the optimizer's `learning_rate` in this step."""
        return tf.cast(self._optimizer.learning_rate, tf.float32)

    def of_tables(self, stated: float | None = None) -> Tensor:
        """Returns this step's rate for tables whose own `learning_rate` is `stated`."""
        step = self._optimizer.iterations
        if stated is not None:
            scheduled = _value_of(self.table_schedule, step) if self.table_schedule else 1.0
            return stated * scheduled * self._factor()
        rate = self.tables(step) if callable(self.tables) else self._tables_number
        rate = tf.cast(rate, tf.float32)
        return tf.where(tf.math.is_nan(rate), self.main(), rate * self._factor())

    def all(self) -> list[Tensor]:
        """Returns this step's rates: the main one, the tables' and those of the user's optimizer."""
        return [self.main(), self.of_tables(), *map(self._scaled, self._dense_rates)]

    def give_to(self, copy: keras.optimizers.Optimizer) -> None:
        """Sets the rates of the private copy of the user's optimizer. Call it before each step."""
        for part, rate in zip(parts_of(copy), self._dense_rates, strict=False):
            part.learning_rate = (
                partial(self._scaled, rate) if callable(rate) else self._scaled(rate)
            )

    def _scaled(self, rate: Rate) -> Tensor:
        return _value_of(rate, self._optimizer.iterations) * self._factor()

    def _factor(self) -> Tensor:
        """Returns the factor by which the main rate has been changed."""
        compiled = _value_of(self.compiled, self._optimizer.iterations)
        return tf.where(tf.equal(compiled, 0), 1.0, self.main() / compiled)


def _float32(number: float) -> Tensor:
    """Converts a number as Keras does, which takes one that is too large for infinity."""
    return tf.cast(tf.constant(float(number), tf.float64), tf.float32)


def _rate_of(optimizer: keras.optimizers.Optimizer) -> keras.Variable | Schedule:
    if isinstance(optimizer.learning_rate, keras.Variable):
        return optimizer.learning_rate
    return keras.saving.deserialize_keras_object(optimizer.get_config()["learning_rate"])


def _value_of(rate: Rate, step: keras.Variable) -> Tensor:
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return tf.cast(rate(step), tf.float32)
    return tf.cast(rate() if callable(rate) else rate, tf.float32)
