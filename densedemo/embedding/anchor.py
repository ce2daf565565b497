"""Carries lookups' gradients from the backward pass to the optimizer.

Tables are not Keras weights: under a strategy, Keras would all-reduce their gradients. Instead each
layer has one scalar weight, its anchor, and its outputs are made to depend on that. So the tape
reaches the anchor, which records the outputs' gradients, and the optimizer is handed the anchor
with the other weights. No row is stepped until the optimizer has all records of a step.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import tensorflow as tf

from densedemo.embedding import checks, phases, pooling
from densedemo.embedding.engines.base import Engine
from densedemo.embedding.features import Feature
from densedemo.embedding.request import Lookup
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError

_lookup_numbers = itertools.count()  # all workers must return their gradients in one order


@dataclass(frozen=True)
class RecordedGradients:
    number: int
    lookup: Lookup
    gradients: list[tf.Tensor]  # of its outputs
    samples: tf.Tensor  # the batch dimension of the layer's first input
    graph: tf.Graph | None


class Anchor(keras.Variable):
    def __init__(self, tables: Sequence[Table]) -> None:
        super().__init__(keras.initializers.Zeros(), (), "float32", autocast=False, name="anchor")
        self.constraint = _RefuseStockOptimizer()
        self.tables = tables
        self._recorded: dict[int, dict[int, RecordedGradients]] = {}  # by worker, then by number

    def look_up(
        self, engine: Engine, features: Sequence[Feature], training: bool, wire: tf.DType
    ) -> list[tf.Tensor]:
        """The features' vectors, as functions of this anchor and of the weights of pooled keys."""
        requests = [feature.request for feature in features]
        if not engine.comm.in_worker():
            return engine.lookup_for_process(requests)
        keys = phases.mark("key_exchange", [request.keys for request in requests])
        requests = [replace(r, keys=each) for r, each in zip(requests, keys, strict=True)]
        lookup = engine.lookup(requests, training, wire)
        lookup = replace(lookup, outputs=phases.mark("dense_forward_backward", lookup.outputs))
        number, recorded = next(_lookup_numbers), self._recorded_by(engine)
        weighted = [i for i, feature in enumerate(features) if feature.weights is not None]

        @tf.custom_gradient
        def outputs(anchor: tf.Tensor, *_: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
            def backward(*upstream: tf.Tensor) -> list[tf.Tensor]:
                gradients = [tf.convert_to_tensor(gradient) for gradient in upstream]
                samples, graph = features[0].samples, checks.current_graph()
                recorded[number] = RecordedGradients(number, lookup, gradients, samples, graph)
                return [tf.zeros_like(anchor), *(gradients[i] for i in weighted)]

            return [tf.identity(output) for output in lookup.outputs], backward

        through_weights = [
            _weighted_output(engine, lookup, i, features[i].weights) for i in weighted
        ]
        return list(outputs(tf.convert_to_tensor(self.value), *through_weights))

    def take_gradients(self, engine: Engine) -> list[RecordedGradients]:
        """Returns and forgets what the calling worker has recorded."""
        recorded, graph = self._recorded_by(engine), checks.current_graph()
        taken = [record for record in recorded.values() if record.graph is graph]
        recorded.clear()
        if not taken:
            raise DenseDemoError(
                "the gradients of an Embedding layer did not reach the optimizer. The model's call, "
                "tape.gradient and optimizer.apply must be in the same tf.function, with no nested "
                "tf.function, tf.cond or LossScaleOptimizer between them."
            )
        return taken

    def _recorded_by(self, engine: Engine) -> dict[int, RecordedGradients]:
        return self._recorded.setdefault(engine.comm.local_index(), {})


class _RefuseStockOptimizer(keras.constraints.Constraint):
    """Only a stock optimizer steps an anchor, and so calls this. It would leave the tables untrained."""

    def __call__(self, weight: Any) -> Any:
        raise DenseDemoError(
            "a stock Keras optimizer cannot train sharded tables. Use densedemo.Optimizer, which "
            "takes a Keras optimizer for the dense weights as `dense`."
        )


def without_anchors(weights: Sequence[Any]) -> list[Any]:
    return [weight for weight in weights if not isinstance(weight, Anchor)]


def tables_of(weights: Sequence[Any]) -> list[Table]:
    """The distinct tables of the Embedding layers that some of these weights belong to."""
    by_name: dict[str, Table] = {}
    for table in (t for weight in weights if isinstance(weight, Anchor) for t in weight.tables):
        if by_name.setdefault(table.name, table) is not table:
            raise DenseDemoError(
                f"two tables are called {table.name!r}. Rename one, or use one Table object twice "
                "to share its rows."
            )
    return list(by_name.values())


def _weighted_output(engine: Engine, lookup: Lookup, i: int, weights: tf.Tensor) -> tf.Tensor:
    """Output i as a function of its weights alone, so that their gradient costs only if it is asked for."""
    request = lookup.requests[i]

    @tf.custom_gradient
    def output(_: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def backward(gradient: tf.Tensor) -> tf.Tensor:
            factors = None if request.combiner == "sum" else engine.bag_factors(request)
            vectors = engine.unpooled(lookup, i)
            return pooling.weight_gradient(request, vectors, lookup.outputs[i], gradient, factors)

        return tf.identity(lookup.outputs[i]), backward

    return output(weights)
