"""Steps all dense weights in one op of the native or CUDA kernels, in place of a Keras optimizer."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import keras
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.kernels.interface import CoreKernels
from densedemo.kernels.rules import RowStep, Rule, rule_named
from densedemo.training.step.dense import slots_of


class FusedStep:
    """Does what `rule.keras_optimizer` would, on that optimizer's own variables.

    So checkpoints, and steps that Keras has to take, find the state where they expect it. The optimizer
    must have been built for `weights`.
    """

    def __init__(self, rule: Rule, optimizer: Any, weights: Sequence[Any]) -> None:
        self._rule, self._optimizer = rule_named(rule.dense_rule, *astuple(rule)), optimizer
        slots = [slots_of(optimizer).get(name, []) for name in self._rule.state(1)]
        self._states = {
            id(weight): [variable.value for variable in state]
            for weight, *state in zip(weights, *slots, strict=True)
        }

    @classmethod
    def of(cls, rule: Rule, optimizer: Any, weights: Sequence[Any]) -> "FusedStep | None":
        """None if the kernels lack the rule, or if Keras does not step some weight by it."""
        are_stepped = not any(getattr(w, "overwrite_with_gradient", False) for w in weights)
        return cls(rule, optimizer, weights) if rule.dense_rule and are_stepped else None

    def suits(self, comm: Communicator, weights: Sequence[Any]) -> bool:
        """Whether these are distinct float32 weights on the first device, with no constraint."""
        return len(set(map(id, weights))) == len(weights) and all(
            id(weight) in self._states
            and isinstance(weight, keras.Variable)
            and weight.dtype == "float32"
            and not weight.constraint
            and comm.copies(weight)[0].device.endswith(comm.devices.names[0])
            for weight in weights
        )

    def settings_at(self, rate: tf.Tensor) -> RowStep:
        """Those of the next step. Call it on the host."""
        number = tf.cast(self._optimizer.iterations + 1, tf.float32)
        return RowStep.of(tf.math, self._rule, rate, number)

    def apply(
        self,
        comm: Communicator,
        kernels: CoreKernels,
        weights: Sequence[Any],
        gradients: Sequence[tf.Tensor],
        step: RowStep,
        scale: tf.Tensor,
    ) -> None:
        """Steps the weights on the first device, and copies them to any others. A scale of 0 skips the step.

        Each of `gradients` has those of one or more weights in turn.
        """
        if not weights:
            return
        leaders, *followers = zip(*map(comm.copies, weights), strict=True)
        states = [self._states[id(weight)] for weight in weights]
        first, *others = comm.devices.names
        with tf.device(first):
            kernels.step_dense(leaders, states, gradients, step, scale)
            flat = kernels.concatenate(leaders) if followers else None
        for device, own in zip(others, followers, strict=True):
            with tf.device(device):
                kernels.assign(own, flat)

    def count(self, steps: tf.Tensor) -> None:
        """Advances the optimizer's own counter, which Adam's bias correction goes by."""
        counter = self._optimizer.iterations.value
        counter.assign_add(tf.cast(steps, counter.dtype), read_value=False)
