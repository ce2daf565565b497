"""Finds the keys that a model would look up for a batch, without any table."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from densedemo.embedding.anchor import tables_of
from densedemo.embedding.stand_in import answered_by
from densedemo.embedding.table import Table
from densedemo.kernels.requests import Request
from densedemo.layers.interaction import stock_ops_only
from densedemo.planning.replay import Asked, KeySample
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

    def keys_by_feature(self, x: Any) -> list[tuple[Table, np.ndarray]]:
        requests = [request for _, traced in self._lookups for request in traced]
        keys = [keys.numpy() for tensors in self._keys_asked(x) for keys, _ in tensors]
        return [(request.table, own) for request, own in zip(requests, keys, strict=True)]

    def sample(self, inputs: Sequence[Any], pools: bool = True) -> dict[Table, KeySample]:
        """Takes the `x` of some batches. TensorFlow prunes the dense layers, as nothing needs them."""
        asked: dict[Table, list[Asked]] = {table: [] for table in self.tables}
        for x in inputs:
            for (layer, traced), tensors in zip(self._lookups, self._keys_asked(x), strict=True):
                wire = min(tf.as_dtype(layer.compute_dtype).size, 4)
                by_table: dict[Table, list[Request[Table]]] = {}
                for request, (keys, splits) in zip(traced, tensors, strict=True):
                    bags = splits.numpy() if pools and request.owners_can_pool else None
                    by_table.setdefault(request.table, []).append(
                        Request(request.table, keys.numpy(), bags)
                    )
                for table, requests in by_table.items():
                    asked.setdefault(table, []).append(
                        Asked(*_joined(requests), wire, layer.trainable)
                    )
        return {table: KeySample(table, asked[table], len(inputs)) for table in self.tables}


def _joined(requests: Sequence[Request[Table]]) -> tuple[np.ndarray, np.ndarray | None]:
    """One table's keys, and the numbers of their bags."""
    keys = np.concatenate([request.keys for request in requests])
    if all(request.splits is None for request in requests):
        return keys, None
    sizes = np.concatenate(
        [np.ones_like(r.keys) if r.splits is None else np.diff(r.splits) for r in requests]
    )
    return keys, np.repeat(np.arange(len(sizes)), sizes)
