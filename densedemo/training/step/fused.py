"""Steps all dense weights in one op of the native or CUDA kernels, in place of a Keras optimizer."""

from collections.abc import Sequence
from dataclasses import astuple

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm.base import Communicator
from densedemo.kernels.interface import CoreKernels
from densedemo.kernels.rules import RowStep, Rule, rule_named
from densedemo.training.step.dense import slots_of


class FusedStep:
    """Does what `rule.keras_optimizer` would, on that optimizer's own variables.

    Checkpoints, and steps that Keras has to take, thus find the state where they expect it. The
    optimizer must have been built for `weights`.
    """

    def __init__(
        self,
        comm: Communicator,
        kernels: CoreKernels,
        rule: Rule,
        optimizer: keras.optimizers.Optimizer,
        weights: Sequence[keras.Variable],
    ) -> None:
        self._comm = comm
        self._kernels = kernels
        self._rule = rule_named(rule.dense_rule, *astuple(rule))
        self._optimizer = optimizer
        slots = [slots_of(optimizer).get(name, []) for name in self._rule.state(1)]
        self._states = {
            id(weight): [variable.value for variable in state]
            for weight, *state in zip(weights, *slots, strict=True)
        }

    @staticmethod
    def can_replace(rule: Rule, weights: Sequence[keras.Variable]) -> bool:
        """Returns whether the kernels have the rule, and Keras would step every weight by it."""
        is_overwritten = any(getattr(w, "overwrite_with_gradient", False) for w in weights)
        return bool(rule.dense_rule) and not is_overwritten

    def suits(self, weights: Sequence[keras.Variable]) -> bool:
        """Returns whether these are distinct float32 weights on the first device, with no constraint."""
        return len(set(map(id, weights))) == len(weights) and all(
            id(weight) in self._states
            and isinstance(weight, keras.Variable)
            and weight.dtype == "float32"
            and not weight.constraint
            and self._comm.copies(weight)[0].device.endswith(self._comm.devices.names[0])
            for weight in weights
        )

    def settings_at(self, rate: Tensor) -> RowStep:
        """Returns the settings of the next step. Call it on the host."""
        number = tf.cast(self._optimizer.iterations + 1, tf.float32)
        return RowStep.of(tf.math, self._rule, rate, number)

    def apply(
        self,
        weights: Sequence[keras.Variable],
        gradients: Sequence[Tensor],
        settings: RowStep,
        scale: Tensor,
    ) -> None:
        """Steps the weights on the first device, and copies them to any others. A scale of 0 skips the step.

        Each of `gradients` has those of one or more weights in turn.
        """
        if not weights:
            return
        originals, *copies = zip(*map(self._comm.copies, weights), strict=True)
        states = [self._states[id(weight)] for weight in weights]
        first_device, *other_devices = self._comm.devices.names
        with tf.device(first_device):
            self._kernels.step_dense(originals, states, gradients, settings, scale)
            flat = self._kernels.concatenate(originals) if copies else None
        for device, variables in zip(other_devices, copies, strict=True):
            with tf.device(device):
                self._kernels.assign(variables, flat)

    def count(self, is_taken: Tensor | bool) -> None:
        """Advances the optimizer's own counter, which Adam's bias correction goes by."""
        counter = self._optimizer.iterations.value
        counter.assign_add(tf.cast(is_taken, counter.dtype), read_value=False)
