"""The first half of a training step: from a worker's batch to its gradients."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import keras
import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.embedding import phases
from densedemo.embedding.anchor import Anchor
from densedemo.embedding.engine import Engine
from densedemo.embedding.lookup.protocol import RowGradients
from densedemo.embedding.update.recording import Record
from densedemo.training.inputs import batches, feeding
from densedemo.training.objective import Objective

DenseGradients = Sequence[tuple[Tensor, keras.Variable]]  # Each gradient comes with its weight.


@dataclass(frozen=True)
class Gradients:
    """The gradients of one worker's loss, which is summed over its samples.

    Attributes:
        dense: those of the dense weights that the loss depends on.
        rows: for each lookup, what the engine made of the gradients of its rows.
        samples: what the worker counts for in the mean, as a float32 in host memory.
        loss: the summed loss, or 0 where other code has run the tape.
        task_losses: the summed loss of each label, if there are several.
    """

    dense: DenseGradients
    rows: list[RowGradients]
    samples: Tensor
    loss: Tensor | float
    task_losses: Mapping[str, Tensor] = field(default_factory=dict)

    def of_weights(self, weights: Sequence[keras.Variable]) -> list[Tensor]:
        """Returns a gradient for each of these dense weights, with zeros for those that have none."""
        by_id = {id(weight): gradient for gradient, weight in self.dense}
        return [by_id[id(w)] if id(w) in by_id else tf.zeros(w.shape) for w in weights]


def compute_gradients(
    engine: Engine,
    objective: Objective,
    batch: Nest,
    scale_loss: Callable[[Tensor], Tensor] | None = None,
    scope: keras.StatelessScope | None = None,
) -> Gradients:
    """Does `run_tape`, and sends the rows' gradients to their owners. It is a collective."""
    gradients, samples, loss, task_losses = run_tape(engine, objective, batch, scale_loss, scope)
    return replace(gradients.send_to_owners(engine, samples, loss), task_losses=task_losses)


class TapeResult(NamedTuple):
    """A tape's gradients, with the fields of `Gradients` that the forward pass gives."""

    gradients: "TapeGradients"
    samples: Tensor
    loss: Tensor
    task_losses: Mapping[str, Tensor]


def run_tape(
    engine: Engine,
    objective: Objective,
    batch: Nest,
    scale_loss: Callable[[Tensor], Tensor] | None = None,
    scope: keras.StatelessScope | None = None,
) -> TapeResult:
    """Runs the forward and backward passes on the calling worker's `(x, y, weights)`. It is a collective.

    Args:
        scale_loss: returns what to take the gradients of, given the summed loss.
        scope: an open scope that collects losses, and has tensors in the place of all weights.
    """
    variables = objective.model.trainable_weights
    x, y, weights = batch
    x = feeding.inputs_for(objective.model, x)
    size = batches.size_of(x)
    with engine.comm.on_host():
        samples = tf.cast(size, tf.float32)
    sources = [scope.get_current_value(variable) for variable in variables] if scope else variables
    with tf.GradientTape() as tape:
        if scope:
            tape.watch(sources)
        loss, task_losses = objective.summed(x, y, weights, samples)
        scaled = scale_loss(loss) if scale_loss else loss
    taped = TapeGradients.of(engine, tape.gradient(scaled, sources), variables)
    return TapeResult(taped, samples, loss, task_losses)


@dataclass(frozen=True)
class TapeGradients:
    """What a tape has given, sorted into the dense weights' gradients and those of lookups' outputs.

    Under `fit` and in a program's own loop, other code runs the tape, and the step begins here.
    """

    dense: DenseGradients
    lookups: list[Record]  # All workers have them in the same order.

    @classmethod
    def of(
        cls,
        engine: Engine,
        gradients: Sequence[Tensor | None],
        variables: Sequence[keras.Variable],
    ) -> "TapeGradients":
        """Takes from each anchor among the variables what it has recorded during the backward pass."""
        dense, anchors = [], {}
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient is None:
                continue
            if isinstance(variable, Anchor):
                anchors[id(variable)] = gradient, variable
            else:
                dense.append((gradient, variable))
        lookups = []
        for gradient, anchor in anchors.values():
            lookups += anchor.recorder.take(engine.comm.local_index(), gradient)
        return cls(dense, sorted(lookups, key=lambda record: record.forward.number))

    def send_to_owners(
        self,
        engine: Engine,
        samples: Tensor,
        loss: Tensor | float = 0.0,
        factor: Tensor | None = None,
    ) -> Gradients:
        """Starts the rows' gradients on their way to their owners. `factor` multiplies all gradients."""
        dense = [_densify(gradient, variable) for gradient, variable in self.dense]
        upstream = [record.gradients for record in self.lookups]
        if factor is not None:
            dense, upstream = tf.nest.map_structure(
                lambda g: tf.math.multiply_no_nan(g, tf.cast(factor, g.dtype)), (dense, upstream)
            )
        dense, upstream = phases.mark("vector_exchange", (dense, upstream))
        rows = [
            engine.lookup.return_gradients(record.forward.result, gradients)
            for record, gradients in zip(self.lookups, upstream, strict=True)
        ]
        return Gradients(list(zip(dense, weights_in(self.dense), strict=True)), rows, samples, loss)


def weights_in(dense: DenseGradients) -> list[keras.Variable]:
    """Returns the weights that these are the gradients of."""
    return [weight for _, weight in dense]


def _densify(gradient: Tensor | tf.IndexedSlices, variable: keras.Variable) -> Tensor:
    """Returns a dense gradient. That also sums repeated indices, which Keras's optimizers do not."""
    tensor = tf.convert_to_tensor(gradient)
    tensor.set_shape(variable.shape)
    return tensor
