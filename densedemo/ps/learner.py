"""What the chief and the workers need of a `Trainer`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from densedemo.embedding.anchor import without_anchors
from densedemo.embedding.engine import Engine
from densedemo.training.inputs import batches, feeding
from densedemo.training.objective import Objective
from densedemo.training.optimizer import Optimizer


@dataclass(frozen=True)
class Learner:
    model: keras.Model
    forward: Callable[..., Any]
    optimizer: Optimizer
    objective: Objective
    prepare: Callable[[Any], None]  # creates all variables, from a batch

    def needs_whole_batch(self, batch: Any) -> bool:
        """Whether the gradient of a batch differs from the sum of those of its parts."""
        x, y, weights = batches.rows(batch, 0, 2)
        if self.optimizer.global_clipnorm:
            return True
        return self.objective.needs_whole_batch(feeding.inputs_for(self.model, x), y, weights)

    def gradients(
        self, engine: Engine, batch: Any, scope: keras.StatelessScope | None = None
    ) -> tuple[tf.Tensor, list[tf.Tensor], list[Any]]:
        """The summed loss, its gradient for every trained dense weight, and the rows' for each lookup.

        `scope` is one that is open, collects losses, and has tensors in the place of all weights.
        """
        (x, y, weights), variables = batch, self.model.trainable_weights
        x, samples = feeding.inputs_for(self.model, x), tf.cast(batches.size_of(batch), tf.float32)
        sources = (
            [scope.get_current_value(variable) for variable in variables] if scope else variables
        )
        with tf.GradientTape() as tape:
            tape.watch(sources if scope else [])
            loss = self.objective.summed(self.forward, x, y, weights, samples)
        own = self.optimizer.send_to_owners(engine, tape.gradient(loss, sources), variables)
        found = {id(variable): gradient for gradient, variable in own.dense}
        dense = [
            found[id(w)] if id(w) in found else tf.zeros(w.shape)
            for w in without_anchors(variables)
        ]
        return loss, dense, own.rows
