"""The one Keras weight of an Embedding layer, which stands for its tables.

Tables are not Keras weights: under a strategy, Keras would all-reduce their gradients. Instead the
layer's outputs are made to depend on its anchor. So the tape reaches the anchor, which records the
outputs' gradients, and the optimizer is handed the anchor with the other weights. Reading and
assigning the anchor reads and assigns the rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NoReturn

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.embedding import phases
from densedemo.embedding.context import Context
from densedemo.embedding.engine import Engine
from densedemo.embedding.gradients import Backward, custom_gradient
from densedemo.embedding.lookup.features import Feature, PackedFeatures
from densedemo.embedding.lookup.protocol import LookupResult
from densedemo.embedding.placeholder import current_placeholder
from densedemo.embedding.snapshot import Snapshot, WeightWithRows, restore_all
from densedemo.embedding.store.rows import primary_row_counts
from densedemo.embedding.table import Table
from densedemo.embedding.update.recording import CHANGED_GRADIENTS, Record, Recorder
from densedemo.errors import DenseDemoError
from densedemo.kernels import pooling
from densedemo.kernels.requests import AnyRequest, Request


class Anchor(keras.Variable):
    """A scalar weight that is always 0. Keras calls its methods, so it is given a way to the context."""

    def __init__(
        self,
        tables: Sequence[Table],
        context: Callable[[], Context],
        weights_being_counted: Callable[[], Sequence[keras.Variable] | None],
    ) -> None:
        super().__init__(keras.initializers.Zeros(), (), "float32", autocast=False, name="anchor")
        self.constraint = _RefuseStockOptimizer()
        self.tables = tables
        self._context = context
        self._weights_being_counted = weights_being_counted
        self.recorder = Recorder()

    def look_up(
        self,
        features: Sequence[Feature | PackedFeatures],
        training: bool,
        wire: tf.DType,
    ) -> list[Tensor]:
        """Returns the features' vectors, as functions of this anchor and of the weights of pooled keys."""
        context = self._context()
        engine = context.engine
        requests: list[AnyRequest[Table]] = [feature.request for feature in features]
        if not engine.comm.in_worker():
            return _look_up_for_process(engine, requests)
        # Training reads expiring keys as of the next step, which a frozen table never takes.
        is_frozen = not self.trainable and any(table.expire_after for table in self.tables)
        result = engine.lookup.forward(requests, training and not is_frozen, wire)
        result = replace(result, outputs=phases.mark("dense_forward_backward", result.outputs))
        forward = context.forward_passes.add(result, features[0].samples())
        weighted = [i for i, feature in enumerate(features) if feature.weights is not None]
        eager_tags = context.eager_tags

        @custom_gradient
        def outputs(_anchor: Tensor, *_weighted: Tensor) -> tuple[list[Tensor], Backward]:
            def backward(*upstream: Tensor) -> list[Tensor]:
                gradients = [tf.convert_to_tensor(gradient) for gradient in upstream]
                tag = self.recorder.add(Record(forward, gradients), eager_tags)
                return [tag, *(gradients[i] for i in weighted)]

            return tf.identity_n(result.outputs), backward

        through_weights = [
            _weighted_output(engine, result, i, features[i].weights) for i in weighted
        ]
        return list(outputs(tf.convert_to_tensor(self.value), *through_weights))

    @property
    def shape(self) -> tuple[int, ...]:
        """A scalar's shape, except to `summary` and `count_params`, which multiply out those of weights.

        To them it has the values of its tables, without those that an earlier weight has counted.
        """
        if current_placeholder() or (weights := self._weights_being_counted()) is None:
            return ()
        context = self._context()
        earlier = tables_of(list(takewhile(lambda weight: weight is not self, weights)))
        tables = [table for table in self.tables if table not in earlier]
        return (sum(table.width * _rows_in_summary(context.engine, table) for table in tables),)

    def ref(self) -> NoReturn:
        """Refuses Horovod's `DistributedGradientTape`, which asks each weight for this."""
        raise DenseDemoError(CHANGED_GRADIENTS)

    def numpy(self) -> WeightWithRows:
        """Returns the weight with a copy of this process's rows attached."""
        return WeightWithRows.of(
            [Snapshot.take(self._context().engine.store, t) for t in self.tables]
        )

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        """Refuses to become a plain array, which has no room for rows. Keras's `.h5` format asks for one."""
        raise DenseDemoError(
            "a plain array has no room for an Embedding layer's rows, so read its weight with get_weights "
            "or its numpy method. For the same reason an .h5 model cannot hold sharded tables. Name the "
            "file .keras, or use densedemo.save."
        )

    def assign(self, value: object) -> tf.Variable:
        """Gives the tables the rows of another anchor, or of what `numpy` has returned."""
        if value is self or value is self.value:
            return self.value
        if isinstance(value, Anchor):
            value = value.numpy()
        if not (isinstance(value, WeightWithRows) and value.snapshots):
            raise DenseDemoError(
                f"these weights have lost the rows of {', '.join(t.name for t in self.tables)}, which "
                "survive only copying and pickling. Use densedemo.save_weights and load_weights, whose "
                "arrays you can change. To keep the rows, pass the layer's weight from get_weights."
            )
        restore_all(self._context().engine.store, self.tables, value.snapshots)
        return self.value


class _RefuseStockOptimizer(keras.constraints.Constraint):
    """Only a stock optimizer steps an anchor, and so calls this. It would leave the tables untrained."""

    def __call__(self, weight: Tensor) -> NoReturn:
        raise DenseDemoError(
            "a stock Keras optimizer cannot train sharded tables. Use densedemo.Optimizer, which "
            "takes a Keras optimizer for the dense weights as `dense`."
        )


def without_anchors(weights: Sequence[keras.Variable]) -> list[keras.Variable]:
    """Returns the dense weights among these."""
    return [weight for weight in weights if not isinstance(weight, Anchor)]


def tables_of(weights: Sequence[keras.Variable]) -> list[Table]:
    """Returns the distinct tables of the Embedding layers that some of these weights belong to."""
    by_name: dict[str, Table] = {}
    for anchor in (weight for weight in weights if isinstance(weight, Anchor)):
        for table in anchor.tables:
            if by_name.setdefault(table.name, table) is not table:
                raise DenseDemoError(
                    f"two tables are called {table.name!r}. Rename one, or use one Table object twice "
                    "to share its rows."
                )
    return list(by_name.values())


def _look_up_for_process(engine: Engine, requests: Sequence[AnyRequest[Table]]) -> list[Tensor]:
    """Answers a call from outside MirroredStrategy's replicas. The first asks, and the others only serve."""

    def ask() -> list[Tensor]:
        is_first = engine.comm.local_index() == 0
        asked = requests if is_first else [request.without_keys() for request in requests]
        return engine.lookup.forward(asked, False, tf.float32).outputs

    return engine.comm.run(ask)[0]


def _weighted_output(engine: Engine, result: LookupResult, i: int, weights: Tensor) -> Tensor:
    """Returns output `i` as a function of its weights, so that their gradient costs only if it is taken."""
    request = result.requests[i]
    assert isinstance(request, Request)

    @custom_gradient
    def output(_weights: Tensor) -> tuple[Tensor, Backward]:
        def backward(gradient: Tensor) -> Tensor:
            factors = None
            if request.combiner != "sum":
                factors = engine.dense_kernels.bag_factors(request)
            vectors = engine.lookup.unpooled(result, i)
            return pooling.weight_gradient(request, vectors, result.outputs[i], gradient, factors)

        return tf.identity(result.outputs[i]), backward

    return output(weights)


def _rows_in_summary(engine: Engine, table: Table) -> int:
    """Returns a table's rows. One process may print a summary alone, so it counts only its growing ones."""
    if table.rows or table not in engine.catalog.rules:
        return table.rows or 0
    return sum(primary_row_counts(engine.store, table))
