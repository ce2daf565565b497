"""Finds the keys that a model would look up for a batch, without any table."""

from typing import Any

import keras
import tensorflow as tf

from densedemo.arrays import Array
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.placeholder import answered_by
from densedemo.embedding.table import Table
from densedemo.kernels.requests import Request
from densedemo.layers.fusion import stock_ops_only
from densedemo.training.inputs import batches, feeding


class KeyProbe:
    """The model's forward pass on inputs like `x`, traced, and run only as far as its keys."""

    def __init__(self, model: keras.Model, x: Any) -> None:
        self.model, self.tables = model, tables_of(model.weights)
        self._lookups: list[tuple[Any, list[Request[Table]]]] = []  # each call's layer and requests

        def keys_asked(x: Any) -> Any:
            with keras.StatelessScope():  # so that no layer changes a weight
                model(feeding.inputs_for(model, x), training=False)
            return [[(r.keys, r.splits) for r in requests] for _, requests in self._lookups]

        with (
            answered_by(feeding.zeros_for, lambda *call: self._lookups.append(call)),
            stock_ops_only(),
        ):
            function = tf.function(keys_asked, autograph=False)
            self._keys_asked = function.get_concrete_function(batches.spec_of(x))

    def keys_by_feature(self, x: Any) -> list[tuple[Table, Array]]:
        requests = [request for _, traced in self._lookups for request in traced]
        keys = [keys.numpy() for tensors in self._keys_asked(x) for keys, _ in tensors]
        return [(request.table, own) for request, own in zip(requests, keys, strict=True)]
