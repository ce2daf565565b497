"""The one Keras weight of an Embedding layer, which stands for its tables.

Tables are not Keras weights: under a strategy, Keras would all-reduce their gradients. Instead the
layer's outputs are made to depend on its anchor. So the tape reaches the anchor, which records the
outputs' gradients, and the optimizer is handed the anchor with the other weights. Reading and
assigning the anchor reads and assigns the rows.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from densedemo.embedding import phases
from densedemo.embedding.engine import Engine
from densedemo.embedding.gradients import custom_gradient
from densedemo.embedding.lookup import recording
from densedemo.embedding.lookup.features import Feature, PackedFeatures
from densedemo.embedding.request import Lookup
from densedemo.embedding.snapshot import Snapshot, WeightWithRows, restore_all
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.kernels import pooling
from densedemo.runtime import stack


class Anchor(keras.Variable):
    def __init__(self, tables: Sequence[Table], engine: Callable[[], Engine]) -> None:
        super().__init__(keras.initializers.Zeros(), (), "float32", autocast=False, name="anchor")
        self.constraint = _RefuseStockOptimizer()
        self.tables, self._engine = tables, engine
        self.recorder = recording.Recorder()

    def look_up(
        self,
        engine: Engine,
        features: Sequence[Feature | PackedFeatures],
        training: bool,
        wire: tf.DType,
    ) -> list[tf.Tensor]:
        """The features' vectors, as functions of this anchor and of the weights of pooled keys."""
        requests = [feature.request for feature in features]
        if not engine.comm.in_worker():
            return engine.lookup_for_process(requests)
        # Training reads expiring keys as of the next step, which a frozen table never takes.
        is_frozen = not self.trainable and any(table.expire_after for table in self.tables)
        lookup = engine.lookup(requests, training and not is_frozen, wire)
        lookup = replace(lookup, outputs=phases.mark("dense_forward_backward", lookup.outputs))
        forward = recording.ForwardPass.of(engine, lookup, features[0].samples())
        weighted = [i for i, feature in enumerate(features) if feature.weights is not None]

        @custom_gradient
        def outputs(_anchor: tf.Tensor, *_: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
            def backward(*upstream: tf.Tensor) -> list[tf.Tensor]:
                gradients = [tf.convert_to_tensor(gradient) for gradient in upstream]
                return [self.recorder.add(forward, gradients), *(gradients[i] for i in weighted)]

            return tf.identity_n(lookup.outputs), backward

        through_weights = [
            _weighted_output(engine, lookup, i, features[i].weights) for i in weighted
        ]
        return list(outputs(tf.convert_to_tensor(self.value), *through_weights))

    @property
    def shape(self) -> tuple[int, ...]:
        """A scalar's, except to `summary` and `count_params`, which multiply out the shapes of weights."""
        frame = next(stack.callers("count_params", "weight_memory_size"), None)
        if not (frame and frame.f_globals.get("__name__", "").endswith(".utils.summary_utils")):
            return ()
        (weights,) = stack.arguments(frame)
        before = takewhile(lambda weight: weight is not self, weights)
        own = set(self.tables) - set(tables_of(list(before)))
        return (sum(table.width * self._rows_of(table) for table in own),)

    def _rows_of(self, table: Table) -> int:
        """One process may print a summary alone, so of a growing table it counts its own rows."""
        engine = self._engine()
        if table.rows or table not in engine.rules:
            return table.rows or 0
        return sum(n * engine.saves(table, i) for i, n in enumerate(engine.row_counts(table)))

    def ref(self) -> Any:
        """Horovod's `DistributedGradientTape` asks each weight for this, before it averages the gradients."""
        raise DenseDemoError(recording.CHANGED_GRADIENTS)

    def numpy(self) -> WeightWithRows:
        _refuse_h5()
        return WeightWithRows.of([Snapshot.take(self._engine(), table) for table in self.tables])

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        _refuse_h5()
        return np.asarray(WeightWithRows.of([]))

    def assign(self, value: Any) -> Any:
        if value is self or value is self.value:
            return self.value
        value = value.numpy() if isinstance(value, Anchor) else value
        names = ", ".join(table.name for table in self.tables)
        if snapshots := getattr(value, "snapshots", None):
            restore_all(self._engine(), self.tables, snapshots)
        elif WeightWithRows.has_lost_its_rows(value):
            raise DenseDemoError(
                f"these weights have lost the rows of {names}, which survive only copying and "
                "pickling. Use densedemo.save_weights and load_weights, whose arrays you can change."
            )
        else:
            warnings.warn(
                f"These weights have no rows for {names}, so the rows stay as they are. Those of "
                "get_weights, a .keras file or densedemo.save_weights have them.",
                stacklevel=2,
            )
        return self.value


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

    @custom_gradient
    def output(_: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def backward(gradient: tf.Tensor) -> tf.Tensor:
            factors = None if request.combiner == "sum" else engine.bag_factors(request)
            vectors = engine.unpooled(lookup, i)
            return pooling.weight_gradient(request, vectors, lookup.outputs[i], gradient, factors)

        return tf.identity(lookup.outputs[i]), backward

    return output(weights)


def _refuse_h5() -> None:
    """That format asks the weights for their values, and never the layer."""
    if any(stack.callers("save_model_to_hdf5")):
        raise DenseDemoError(
            "an .h5 model cannot hold sharded tables. Name the file .keras, or use densedemo.save."
        )
