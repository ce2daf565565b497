"""What a model's graph says of its keys and activations."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from densedemo.comm.base import outside_scopes
from densedemo.data.schema import Schema
from densedemo.embedding.anchor import tables_of, without_anchors
from densedemo.embedding.features import OUTPUT_NAME
from densedemo.embedding.request import Request
from densedemo.embedding.stand_in import answered_by
from densedemo.embedding.table import Table
from densedemo.layers.interaction import stock_ops_only
from densedemo.training.inputs import batches, feeding
from densedemo.training.inputs.reader import BatchSource, as_batch

T = TypeVar("T")
# Ops that allocate their result. Element-wise ops mostly write over their input.
_ALLOCATING = (
    "MatMul",
    "BatchMatMul",
    "Einsum",
    "Conv",
    "Concat",
    "Pack",
    "Gather",
    "Transpose",
    "Tile",
)


def without_weights(function: Callable[[], T]) -> T:
    """Calls a function in which new Keras weights have a shape, but take no memory.

    Keras keeps its count of layer names and its list of such weights by thread. Both end with the
    thread that the function runs in, and a model that is built later is as if it were the first.
    """

    def call() -> T:
        with keras.StatelessScope(initialize_variables=False):
            return function()

    return outside_scopes(call)


def input_bytes(schema: Schema, samples: int) -> int:
    """Three batches of int64 keys (in use, ready, being read), and a position for each key."""
    return samples * (schema.slots * schema.nnz * (3 * 8 + 4) + schema.floats * 3 * 4)


class ModelProbe:
    """The model's forward pass, traced but never run."""

    def __init__(self, model: keras.Model, reader: BatchSource) -> None:
        self.model, self.tables, self._schema = model, tables_of(model.weights), reader.schema
        self._requests: list[Request] = []

        def listen(request: Request) -> tf.Tensor:
            self._requests.append(request)
            return feeding.zeros_for(request)

        def keys_asked(x: Any) -> list[tf.Tensor]:
            model(feeding.inputs_for(model, x), training=False)
            return [request.keys for request in self._requests]

        specs = batches.spec_of(as_batch(reader.schema.no_samples())[0])
        with answered_by(listen), stock_ops_only():
            self._keys_asked = tf.function(keys_asked, autograph=False).get_concrete_function(specs)

    def keys(self, x: Any) -> dict[Table, np.ndarray]:
        """Each table's keys in a batch. TensorFlow prunes the dense layers, as nothing needs them."""
        asked = list(zip(self._requests, self._keys_asked(x), strict=True))
        parts = {t: [keys.numpy() for r, keys in asked if r.table is t] for t in self.tables}
        return {table: np.concatenate([np.zeros(0, np.int64), *parts[table]]) for table in parts}

    def activation_bytes(self, samples: int, training: bool = True) -> int:
        """The largest result or gradient, the inputs, and what the backward pass keeps."""
        sizes = [0]
        for op in self._keys_asked.graph.get_operations():
            looked_up = op.type == "Reshape" and op.name.split("/")[-1].startswith(OUTPUT_NAME)
            if (looked_up or op.type.startswith(_ALLOCATING)) and op.outputs[0].dtype.is_floating:
                shape = op.outputs[0].shape
                if shape.rank and shape[0] is None and shape[1:].is_fully_defined():
                    sizes.append(op.outputs[0].dtype.size * samples * math.prod(shape[1:]))
        return training * sum(sizes) + max(sizes) + input_bytes(self._schema, samples)

    def dense_floats(self, trainable: bool) -> int:
        weights = self.model.trainable_weights if trainable else self.model.weights
        return sum(math.prod(weight.shape) for weight in without_anchors(weights))
