"""What layers, tables and the optimizer may ask about the Keras code that is calling them.

Keras tells a layer or an optimizer neither which model nor which batch it works for. `keras_compat`
finds that out, and lies above them all. So `startup` puts its `KerasBridge` on the context, as
`context.keras`, and they know only these protocols.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import keras

from densedemo.arrays import Tensor
from densedemo.embedding.checks import Check, collected


class KerasStep(Protocol):
    """One call of a model's `train_step` or `test_step`.

    Attributes:
        samples: the size of this worker's batch, as a float32 in host memory.
        checks: where the forward pass leaves its checks, while the optimizer is sure to come and raise them.
        micro_batches: how many such steps make one update.
    """

    samples: Tensor
    checks: list[Check] | None
    micro_batches: int

    def weigh(self, loss: Tensor) -> Tensor:
        """Returns what this worker must take the gradients of, given the loss that the step computed."""

    def apply(
        self,
        optimizer: keras.optimizers.Optimizer,
        gradients: Sequence[Tensor | None],
        variables: Sequence[keras.Variable],
    ) -> None:
        """Updates the model by the gradients that the step has handed to a `densedemo.Optimizer`."""


def deferring_checks(step: KerasStep | None) -> AbstractContextManager[object]:
    """Returns a block whose checks join the step's verdict, if it is sure to have one."""
    return nullcontext() if step is None or step.checks is None else collected(step.checks)


class KerasBridge(Protocol):
    """Tells what Keras is doing in the calling thread."""

    def step(self) -> KerasStep | None:
        """Returns the step that is under way, which the first call within it begins.

        It returns None outside a step, under MirroredStrategy, and in a graph that is nested in a step.
        """

    def step_metrics(self) -> list[keras.metrics.Metric]:
        """Returns what a layer must add to its `metrics`, so that the step logs those of all workers."""

    def is_nested_in_step(self) -> bool:
        """Returns whether the caller is in a `tf.function` of its own, which a step calls."""

    def model_reading_data(self) -> keras.Model | None:
        """Returns the model whose `fit`, `evaluate` or `predict` is under way, if any."""

    def weights_being_counted(self) -> Sequence[keras.Variable] | None:
        """Returns the weights whose sizes `summary` or `count_params` is adding up, if one of them is."""
